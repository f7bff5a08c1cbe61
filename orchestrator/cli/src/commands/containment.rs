//! Reads policy files and secrets on the client. The daemon never sees a path or a variable's name.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hotcell_api::{Acceptance, Broker, NetworkSpec, Rule, SandboxSpec, SecretValue, to_base64};
use hotcell_home::config::read_toml;
use serde::Deserialize;

use crate::arguments::{Containment, Rules, Secrets};

const FORMAT_VERSION: u32 = 1;
/// This exceeds every limit of the daemon's, yet stops the read of an endless device such as
/// `/dev/zero`.
pub const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PolicyFile {
    version: Option<u32>,
    allow: Vec<toml::Spanned<String>>,
    allow_upload: Vec<toml::Spanned<String>>,
    broker: Vec<toml::Spanned<Broker>>,
    accept: Vec<toml::Spanned<Acceptance>>,
}

/// A policy file. Only `vet` treats `allow_upload` differently from `allow`, and only it has findings
/// to accept.
#[derive(Debug, Default)]
pub struct Policy {
    pub network: NetworkSpec,
    pub allow_upload: Vec<Rule>,
    pub accept: Vec<Acceptance>,
}

impl Containment {
    pub fn spec(&self) -> Result<SandboxSpec> {
        let mut network = self.rules.read()?;
        network.brokers.extend(self.broker.iter().cloned());
        let (trust, project) = (self.trust, self.project.clone());
        Ok(SandboxSpec {
            network,
            secrets: self.secrets.read()?,
            trust,
            profile: self.profile,
            project,
            ..Default::default()
        })
    }
}

impl Rules {
    pub fn read(&self) -> Result<NetworkSpec> {
        let Policy { mut network, allow_upload, .. } = match &self.policy {
            Some(path) => parse_policy(read_small(path)?)
                .with_context(|| format!("correct {}", path.display()))?,
            None => Policy::default(),
        };
        network.allow.extend(allow_upload.into_iter().chain(self.allow.iter().cloned()));
        Ok(network)
    }
}

pub fn parse_policy(bytes: Vec<u8>) -> Result<Policy> {
    let PolicyFile { version, allow, allow_upload, broker, accept } = read_toml(bytes.clone())?;
    ensure!(
        version.is_none_or(|version| version == FORMAT_VERSION),
        "this Hotcell reads only version = {FORMAT_VERSION}"
    );
    let at = |place: usize, problem: String| {
        anyhow::anyhow!(
            "line {}: {problem}",
            bytes.iter().take(place).filter(|byte| **byte == b'\n').count() + 1
        )
    };
    let rules = |texts: Vec<toml::Spanned<String>>| {
        let parse = |text: &toml::Spanned<String>| {
            text.get_ref().parse::<Rule>().map_err(|problem| at(text.span().start, problem))
        };
        texts.iter().map(parse).collect::<Result<Vec<_>>>()
    };
    let accept = accept.into_iter().map(|one| {
        hotcell_findings::check_acceptance(one.get_ref())
            .map_err(|problem| at(one.span().start, problem))?;
        Ok(one.into_inner())
    });
    let brokers = broker.iter().map(|one| {
        one.get_ref()
            .rule()
            .map(|_| one.get_ref().clone())
            .map_err(|problem| at(one.span().start, problem))
    });
    Ok(Policy {
        network: NetworkSpec { allow: rules(allow)?, brokers: brokers.collect::<Result<_>>()? },
        allow_upload: rules(allow_upload)?,
        accept: accept.collect::<Result<_>>()?,
    })
}

impl Secrets {
    pub fn read(&self) -> Result<BTreeMap<String, SecretValue>> {
        let mut secrets = BTreeMap::new();
        for given in &self.secret {
            let given = from_dockers_form(given).unwrap_or(given.clone());
            let (name, source) = given.split_once('=').unwrap_or_default();
            let bytes = match (source.strip_prefix('@'), source.strip_prefix("env:")) {
                (Some(path), _) => read_small(Path::new(path))?,
                (_, Some(variable)) => std::env::var_os(variable)
                    .with_context(|| {
                        format!("the secret {name}: no such variable is set here; export it")
                    })?
                    .into_vec(),
                _ => bail!(
                    "write --secret NAME=@FILE or NAME=env:VAR; a value on the command line would be visible to every process"
                ),
            };
            let value = SecretValue { value: None, value_base64: Some(to_base64(&bytes)) };
            ensure!(
                secrets.insert(name.to_owned(), value).is_none(),
                "the secret {name} is given twice; leave one out"
            );
        }
        Ok(secrets)
    }
}

/// Rewrites `id=NAME,src=FILE` or `id=NAME,env=VAR`, as `docker build` takes them.
fn from_dockers_form(text: &str) -> Option<String> {
    let fields: BTreeMap<_, _> =
        text.split(',').map(|it| it.split_once('=')).collect::<Option<_>>()?;
    let (name, file) = (fields.get("id")?, fields.get("src").or(fields.get("source")));
    file.map(|file| format!("{name}=@{file}"))
        .or(fields.get("env").map(|it| format!("{name}=env:{it}")))
}

pub fn read_small(path: &Path) -> Result<Vec<u8>> {
    read_up_to(path, MAX_FILE_BYTES)
}

pub fn read_up_to(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= limit,
        "{} is past the limit of {}; is it the right file?",
        path.display(),
        bytesize::ByteSize(limit)
    );
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example_parses_and_a_mistake_names_its_line() {
        let example = parse_policy(include_bytes!("../../../../examples/policy.toml").into())
            .unwrap()
            .network;
        assert_eq!((example.allow.len(), example.brokers.len()), (3, 1));
        let of_vet = parse_policy(include_bytes!("../../../../examples/vet/policy.toml").into());
        assert_eq!(of_vet.unwrap().accept.len(), 2);
        for (text, expected) in [
            ("allow = [\n'a.example',\n'a b',\n]", "line 3: \"a b\" is no rule"),
            ("\nalow = []", "line 2: unknown field `alow`"),
            ("\n[[accept]]\nrule = 'git'\nreason = 'a'", "line 2: there is no rule \"git\""),
            ("[[accept]]\nrule = 'persistence.git'\nreason = 'a'", "line 1: give either an id"),
            (
                "[[accept]]\nrule = 'persistence.git'\nsubject = '*'",
                "line 1: missing field `reason`",
            ),
            ("[[accept]]\nid = '12'\nreason = 'a'", "line 1: \"12\" is no finding's id"),
            ("[[accept]]\nrule = 'evidence.incomplete'\nreason = 'a'", "line 1: missing evidence"),
            (
                "\n[[broker]]\nsecret = 'A'\nhost = '*.example'",
                "line 2: a secret is brokered to one host",
            ),
            (
                "[[broker]]\nsecret = 'A'\nhost = 'a.example'\nmethod = []",
                "line 4: unknown field `method`",
            ),
        ] {
            let message = parse_policy(text.into()).unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
