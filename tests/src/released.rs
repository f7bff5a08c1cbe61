//! Homes that released versions wrote. `tests/homes/make` says what each archive holds.

use std::fs;
use std::process::Command;

use crate::{Directory, Instance, Outcome, Run};

const FIRST_RELEASE: &[u8] = include_bytes!("../homes/0.1.0.tar.xz");

pub struct ReleasedHome {
    /// The instance that uses this home. Its daemon has not been started.
    pub instance: Instance,
    pub unpacked: Directory,
    /// An administrator's key of the tenant `acme`.
    pub key: String,
}

impl ReleasedHome {
    pub fn unpack(name: &str) -> Self {
        let (instance, unpacked) = (Instance::new(name, ""), Directory::empty());
        unpacked.write("archive", FIRST_RELEASE);
        // `tar -m` drops the archived times, with which GC would remove the caches as unused.
        let unpack = r#"tar -xJmf archive && cp -a home/. "$0""#;
        let mut shell = Command::new("sh");
        shell.args(["-c", unpack]).arg(&instance.home).current_dir(unpacked.path()).run().ok();
        Self { instance, key: unpacked.read("key").trim().into(), unpacked }
    }

    /// Runs the CLI as the tenant `acme`.
    pub fn hotcell(&self, arguments: &[&str]) -> Outcome {
        self.instance.command(arguments).env("HOTCELL_KEY", &self.key).run()
    }

    /// Returns the arguments of each command that the released CLI ran, and what it printed.
    pub fn answers(&self) -> Vec<(Vec<String>, String)> {
        let files = fs::read_dir(self.unpacked.at("answers")).unwrap().map(|it| it.unwrap().path());
        let mut files: Vec<_> = files.filter(|it| it.extension().unwrap() == "args").collect();
        files.sort();
        let read = |file: std::path::PathBuf| {
            let arguments = fs::read_to_string(&file).unwrap().lines().map(Into::into).collect();
            (arguments, fs::read_to_string(file.with_extension("out")).unwrap())
        };
        files.into_iter().map(read).collect()
    }

    /// The id of the sandbox that is "paused", or of the one that has "ended".
    pub fn sandbox(&self, state: &str) -> String {
        let (label, api) = (format!("state={state}"), self.instance.api().with_key(&self.key));
        crate::text(&api.get(&format!("sandboxes?label={label}")).ok()["sandboxes"][0]["sandbox"])
    }
}
