//! `RUN --mount`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use hotcell_api::{Mount, MountSource};
use hotcell_protocol::SECRETS_DIR;
use hotcell_protocol::build::Selection;

use crate::evaluate::{Evaluator, State};
use crate::shown;

/// Where a here-document with `#!` is while it runs.
const SCRIPT: &str = "/.hotcell-script";

/// The `KEY=VALUE` pairs of one `--mount`, less those that have been read.
struct Fields(BTreeMap<String, String>);

impl Fields {
    fn take(&mut self, names: &[&str]) -> Option<String> {
        names.iter().filter_map(|name| self.0.remove(*name)).last()
    }

    fn take_number(&mut self, name: &str, radix: u32) -> Result<Option<u32>> {
        let number = self.take(&[name]).map(|text| u32::from_str_radix(&text, radix)).transpose();
        number.with_context(|| format!("a mount's {name} must be a number"))
    }
}

impl Evaluator<'_> {
    /// A secret can give two mounts, a file and a variable. One that the build lacks gives none.
    pub fn mount(&mut self, state: &State, text: &str) -> Result<Vec<Mount>> {
        let pairs = text.split(',').map(|field| field.split_once('=').unwrap_or((field, "true")));
        let mut fields =
            Fields(pairs.map(|(key, it)| (key.trim().to_lowercase(), it.into())).collect());
        let kind = fields.take(&["type"]).unwrap_or("bind".into());
        let target = fields.take(&["target", "dst", "destination"]).map(|it| state.absolute(&it));
        let is_required = fields.take(&["required"]).is_some_and(|it| it != "false");
        let (uid, gid) = (fields.take_number("uid", 10)?, fields.take_number("gid", 10)?);
        let chown = uid.or(gid).map(|_| format!("{}:{}", uid.unwrap_or(0), gid.unwrap_or(0)));
        let mode = fields.take_number("mode", 8)?.map(|mode| (mode & 0o7777) as u16);
        // A step has its own copy of each mount, so these have no effect.
        fields.take(&["ro", "readonly", "rw", "readwrite", "sharing", "size"]);
        let mount = |source, target| Mount { source, target, chown: chown.clone(), mode };
        let needed = || target.clone().context("a mount needs a target");

        let mounts = match kind.as_str() {
            "bind" => {
                let paths = vec![fields.take(&["source", "src"]).unwrap_or("/".into())];
                let selection = Selection { paths, ..Selection::default() };
                let files = match fields.take(&["from"]) {
                    Some(name) => self.of_stage(state, &name, selection)?,
                    None => self.of_context(&self.context.find(&selection.paths)?, &selection)?,
                };
                vec![mount(MountSource::Files(files), needed()?)]
            }
            "cache" => vec![mount(
                MountSource::Cache(fields.take(&["id"]).unwrap_or(needed()?)),
                needed()?,
            )],
            "tmpfs" => vec![Mount { mode: Some(0o1777), ..mount(MountSource::Empty, needed()?) }],
            "secret" => {
                let of_target =
                    target.as_deref().and_then(|it| it.rsplit('/').next()).map(String::from);
                let id = fields
                    .take(&["id", "source", "src"])
                    .or(of_target)
                    .context("a secret needs an id")?;
                let variable = fields.take(&["env"]);
                let file = target.or(variable.is_none().then(|| format!("{SECRETS_DIR}/{id}")));
                let is_given = self.options.secrets.contains(&id);
                ensure!(
                    is_given || !is_required,
                    "it needs a secret; add --secret {}=@FILE",
                    shown(&id)
                );
                let file = file.map(|path| mount(MountSource::Secret(id.clone()), path));
                let variable = variable.map(|name| mount(MountSource::SecretVariable(id), name));
                file.into_iter().chain(variable).filter(|_| is_given).collect()
            }
            "ssh" => bail!("a build gets no SSH agent; clone by HTTPS, with --secret and --broker"),
            _ => bail!("a mount of the type \"{}\" is not supported", shown(&kind)),
        };
        match fields.0.keys().next() {
            Some(key) => bail!("the option \"{}\" of a {kind} mount is not supported", shown(key)),
            None => Ok(mounts),
        }
    }

    pub fn mount_script(&mut self, text: &str) -> Result<Mount> {
        let files = self.one_file("script", 0o755, text.len() as u64, &mut text.as_bytes())?;
        Ok(Mount {
            source: MountSource::Files(files),
            target: SCRIPT.into(),
            chown: None,
            mode: None,
        })
    }
}
