//! `COPY` and `ADD`.

use std::fs::File;
use std::io::{BufWriter, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hotcell_api::{Extract, Step, StepFiles};
use hotcell_copy::{Chmod, Match};
use hotcell_protocol::build::Selection;
use hotcell_tar::{Attributes, NewEntry, Writer};

use crate::evaluate::{Evaluator, State};
use crate::expand::Expander;
use crate::instruction::{Flag, Source};
use crate::{add, shown};

#[derive(Default)]
struct CopyOptions {
    from: Option<String>,
    chown: Option<String>,
    chmod: Option<String>,
    checksum: Option<String>,
    unpack: Option<bool>,
    selection: Selection,
}

impl Evaluator<'_> {
    pub fn copy(
        &mut self,
        state: &mut State,
        is_add: bool,
        flags: &[Flag],
        sources: &[Source],
        destination: &str,
    ) -> Result<()> {
        let (variables, options) = (state.variables(), self.copy_options(state, is_add, flags)?);
        let destination = self.expand(&variables, destination)?;
        let is_directory = matches!(destination.rsplit('/').next(), Some("" | "." | ".."));
        let to = format!(
            "{}{}",
            state.absolute(&destination).trim_end_matches('/'),
            if is_directory { "/" } else { "" }
        );
        let (mut all, mut paths) = (Vec::new(), Vec::new());
        for source in sources {
            match source {
                Source::Path(path) => match self.expand(&variables, path)? {
                    url if add::is_remote(&url) => {
                        ensure!(is_add, "COPY takes no URL; use ADD");
                        all.push(self.download(&url, &options)?);
                    }
                    path => paths.push(path),
                },
                Source::HereDocument(document) => {
                    let expander = Expander { variables: &variables, escape: '\\' };
                    let text = if document.is_expanded {
                        expander.document(&document.text)?
                    } else {
                        document.text.clone()
                    };
                    all.push(self.one_file(
                        &document.name,
                        0o644,
                        text.len() as u64,
                        &mut text.as_bytes(),
                    )?);
                }
            }
        }
        let selection = Selection { paths, ..options.selection };
        match &options.from {
            _ if selection.paths.is_empty() => {}
            Some(name) => all.push(self.of_stage(state, name, selection)?),
            None if is_add && options.unpack != Some(false) => {
                all.extend(self.unpacking(&selection)?)
            }
            None => all.push(self.of_context(&self.context.find(&selection.paths)?, &selection)?),
        }
        state.steps.extend(all.into_iter().map(|files| {
            let (to, chown, chmod) = (to.clone(), options.chown.clone(), options.chmod.clone());
            Step {
                extract: Some(Extract { files, from: String::new(), to, chown, chmod }),
                ..Step::default()
            }
        }));
        Ok(())
    }

    pub fn of_stage(
        &mut self,
        state: &State,
        name: &str,
        selection: Selection,
    ) -> Result<StepFiles> {
        let Selection { paths, exclude, parents } = selection;
        Ok(StepFiles::Stage {
            stage: self.source_stage(name, state.position)?,
            paths,
            exclude,
            parents,
        })
    }

    pub fn of_context(&mut self, found: &[Match], selection: &Selection) -> Result<StepFiles> {
        let archive = tempfile::tempfile()?;
        self.context.pack(found, selection, BufWriter::new(&archive))?;
        self.store(archive)
    }

    pub fn one_file(
        &mut self,
        name: &str,
        mode: u16,
        size: u64,
        content: &mut dyn Read,
    ) -> Result<StepFiles> {
        let archive = tempfile::tempfile()?;
        let mut writer = Writer::new(BufWriter::new(&archive));
        writer.append(
            name.as_bytes(),
            NewEntry::File { size, content },
            &Attributes::with_mode(mode),
        )?;
        writer.finish()?;
        self.store(archive)
    }

    fn store(&mut self, archive: File) -> Result<StepFiles> {
        self.resources.store_archive(archive).map(StepFiles::Archive)
    }

    fn copy_options(&self, state: &State, is_add: bool, flags: &[Flag]) -> Result<CopyOptions> {
        let (mut options, variables) = (CopyOptions::default(), state.variables());
        for (name, value) in flags {
            let value = value.as_deref().map(|value| self.expand(&variables, value)).transpose()?;
            let is_on = value.as_deref() != Some("false");
            match (name.as_str(), is_add) {
                ("from", false) => options.from = value,
                ("chown", _) => options.chown = value.filter(|value| !value.is_empty()),
                ("chmod", _) => options.chmod = value.filter(|value| !value.is_empty()),
                ("exclude", _) => options.selection.exclude.extend(value),
                ("parents", false) => options.selection.parents = is_on,
                ("checksum", true) => options.checksum = value,
                ("unpack", true) => options.unpack = Some(is_on),
                // It only tells Docker how to cache the layer.
                ("link", _) => {}
                _ => bail!("the option --{} is not supported here", shown(name)),
            }
        }
        let chmod = options.chmod.as_deref().map(str::parse::<Chmod>).transpose();
        chmod.map(|_| options).map_err(|advice| anyhow!("--chmod: {advice}"))
    }

    /// Like `of_context`, but each tar archive among the files gives its contents.
    fn unpacking(&mut self, selection: &Selection) -> Result<Vec<StepFiles>> {
        let (mut all, mut plain) = (Vec::new(), Vec::new());
        for found in self.context.find(&selection.paths)? {
            let path = self.context.root.join(&found.resolved);
            let unpacked = if path.is_file() { add::unpack(&File::open(path)?) } else { Ok(None) };
            match unpacked.with_context(|| {
                format!("cannot unpack {}", shown(&found.named.to_string_lossy()))
            })? {
                Some(archive) => all.push(self.store(archive)?),
                None => plain.push(found),
            }
        }
        if !plain.is_empty() {
            all.push(self.of_context(&plain, selection)?);
        }
        Ok(all)
    }

    fn download(&mut self, url: &str, options: &CopyOptions) -> Result<StepFiles> {
        let name = add::file_name(url)?;
        let mut file = self.resources.download(url)?;
        options.checksum.iter().try_for_each(|digest| add::verify(&file, digest))?;
        if options.unpack == Some(true)
            && let Some(archive) = add::unpack(&file)?
        {
            return self.store(archive);
        }
        std::io::Seek::rewind(&mut file)?;
        self.one_file(name, 0o600, file.metadata()?.len(), &mut file)
    }
}
