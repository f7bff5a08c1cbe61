//! What `vet` runs: the trees of the change and its base, or a package.

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result};
use hotcell_api::SandboxSpec;
use hotcell_protocol::{IgnoreFile, OuterIgnoreRules};
use hotcell_source::{Depth, GitOptions, Options, Source};

use crate::arguments::{PackageSpec, Vet};
use crate::commands::input::{Input, shell_command};
use crate::places;

/// The package's name is an argument, so that it is never shell code.
const INSTALL_NPM: &str = r#"exec npm install --prefix . --no-audit --no-fund -- "$0""#;
const INSTALL_PYPI: &str = r#"python3 -m venv --without-pip --system-site-packages .venv
exec .venv/bin/python -m pip install --ignore-installed -- "$0""#;
/// A package need not be importable, so these only print what fails.
const IMPORT_NPM: &str = r#"for (const name in require("./package.json").dependencies) import(name).catch(console.error)"#;
const IMPORT_PYPI: &str = r#"import importlib, pkgutil, sysconfig
for module in pkgutil.iter_modules([sysconfig.get_path("purelib")]):
    try: importlib.import_module(module.name)
    except BaseException as error: print(module.name, repr(error))"#;

pub struct Inputs {
    pub change: Input,
    pub base: Option<Input>,
    pub install: Option<Vec<String>>,
    pub command: Vec<String>,
}

impl Vet {
    pub(super) fn directory(&self) -> PathBuf {
        self.repo.clone().unwrap_or_else(|| ".".into())
    }

    /// Whether the code to judge is read from [`Self::directory`].
    pub(super) fn is_local(&self) -> bool {
        self.git.is_none() && self.tar.is_none() && self.package.is_none()
    }

    /// A checkout in CI has a `.git`, and code may behave differently without one.
    fn capture(&self, revision: Option<&String>) -> Result<Input> {
        let source = match (&self.git, &self.tar, revision.cloned()) {
            (Some(url), _, revision) => Source::Remote { url: url.clone(), revision },
            (_, Some(archive), _) => Source::Archive(archive.clone()),
            (_, _, Some(revision)) => Source::Revision { repository: self.directory(), revision },
            _ => Source::Directory(self.directory()),
        };
        let has_git = self.depth.is_some()
            || self.git.is_some()
            || (self.is_local() && self.directory().join(".git").exists());
        let git = GitOptions {
            depth: self.depth.unwrap_or(Depth::Commits(NonZero::<usize>::MIN)),
            author: None,
        };
        Input::capture(
            &source,
            &Options { cache_dir: places::client_cache(), git: has_git.then_some(git) },
        )
    }
}

impl Inputs {
    pub fn read(options: &Vet) -> Result<Self> {
        let command = options.steps.command.clone();
        if let Some(package) = &options.package {
            return Ok(Self::of_package(package, command));
        }
        let base = options.base.as_ref().map(|base| options.capture(Some(base)).context("--base"));
        Ok(Self {
            base: base.transpose()?,
            change: options.capture(options.rev.as_ref())?,
            install: options.steps.install.as_deref().map(shell_command),
            command,
        })
    }

    fn of_package(package: &PackageSpec, command: Vec<String>) -> Self {
        let (spec, script, import) = match package {
            PackageSpec::Npm(spec) => (spec, INSTALL_NPM, ["node", "-e", IMPORT_NPM]),
            PackageSpec::Pypi(spec) => {
                (spec, INSTALL_PYPI, [".venv/bin/python", "-c", IMPORT_PYPI])
            }
        };
        let ignored =
            IgnoreFile { directory: String::new(), patterns: "/node_modules\n/.venv\n".into() };
        let ignore_rules = OuterIgnoreRules { subdirectory: String::new(), files: vec![ignored] };
        Self {
            change: Input::of_spec(SandboxSpec { ignore_rules, ..SandboxSpec::default() }),
            base: None,
            install: Some([shell_command(script), vec![spec.clone()]].concat()),
            command: if command.is_empty() { import.map(String::from).into() } else { command },
        }
    }
}
