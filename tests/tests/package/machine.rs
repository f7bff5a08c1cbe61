//! This machine in a mount namespace, where packages can be installed without changing it.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hotcell_e2e::{Outcome, Run, Running};

use crate::CHECKOUT;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

pub struct Machine {
    holder: Option<Running>,
    scratch: PathBuf,
}

impl Machine {
    pub fn new(name: &str) -> Self {
        let scratch = test_homes().join(name);
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", &format!("{CHECKOUT}/tests/tests/package/isolate.sh")]);
        let holder = Running::until_ready(unshare.arg(&scratch).stdin(Stdio::piped()));
        Self { holder: Some(holder), scratch }
    }

    /// A script as root, with none of the tests' variables but those for reaching mirrors.
    pub fn command(&self, script: &str) -> Command {
        let holder = self.holder.as_ref().unwrap().child.id().to_string();
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--mount", "--target", &holder, "bash", "-euo", "pipefail", "-c", script]);
        let proxies = env::vars().filter(|(name, _)| name.to_lowercase().ends_with("_proxy"));
        nsenter.env_clear().envs(proxies).env("PATH", PATH).env("HOME", &self.scratch);
        nsenter.stdin(Stdio::null());
        nsenter
    }

    pub fn sh(&self, script: &str) -> Outcome {
        self.command(script).run()
    }

    /// The stdout of a script that must succeed.
    #[track_caller]
    pub fn out(&self, script: &str) -> String {
        self.sh(script).ok().out().trim_end().to_owned()
    }

    pub fn has(&self, path: &str) -> bool {
        self.sh(&format!("[ -e {path} ] || [ -L {path} ]")).status == 0
    }

    /// Hides the checkout, the target directory and the `hotcell` of the other tests.
    pub fn hide_sources(&self) {
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
        // The target directory may lie in the checkout, so it goes first.
        for directory in [target, &fs::canonicalize(CHECKOUT).unwrap(), &test_homes().join("bin")] {
            self.command(r#"mount -t tmpfs -o ro hidden "$0""#).arg(directory).run().ok();
        }
    }

    /// A home's cgroup is named after its real path, and `down` ends all that is in there. So this
    /// must come before any daemon, or that of the real /var/lib/hotcell would lose its guests.
    pub fn move_home(&self) {
        self.out(
            "mkdir -p /var/lib/hotcell; mv /var/lib/hotcell ~/home; ln -s ~/home /var/lib/hotcell",
        );
    }

    /// What systemd was asked since the last time.
    pub fn systemctl_calls(&self) -> Vec<String> {
        let calls =
            self.out("touch /run/systemctl.log; cat /run/systemctl.log; rm /run/systemctl.log");
        calls.lines().map(String::from).collect()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("daemon.log:\n{}", self.sh("tail -c 4000 ~/home/daemon.log").out());
        }
        let mut holder = self.holder.take().unwrap();
        drop(holder.child.stdin.take());
        holder.finish();
    }
}

pub fn test_homes() -> PathBuf {
    env::var_os("HOTCELL_TEST_HOMES").expect("these tests run from scripts/test").into()
}
