//! The tarball in the root directories of other systems, on this machine's kernel.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use hotcell_e2e::{Outcome, Run, changes};

use crate::machine::test_homes;
use crate::{CHECKOUT, IN_A_CONTAINER, PACKAGES, SMALL_AND_OFFLINE};

const TO_RUN: &str = "e2fsprogs,mount,qemu-system-x86,runc";
const TO_SET_UP: &str = "ca-certificates,curl,fakeroot,kmod,mmdebstrap,xz-utils,zstd";

struct Root(PathBuf);

impl Root {
    fn of_debian_13(variant: &str, packages: &str) -> Self {
        let root = test_homes().join(variant);
        let options = [format!("--variant={variant}"), format!("--include={packages}")];
        Command::new("mmdebstrap").args(options).arg("trixie").arg(&root).run().ok();
        let mut tar = Command::new("tar");
        tar.args(["--strip-components", "1", "-xf", &PACKAGES.tarball]);
        tar.current_dir(root.join("usr/local")).run().ok();
        Self(root)
    }

    /// A home's cgroup is named after its path, so this one must not be the machine's.
    fn sh(&self, script: &str) -> Outcome {
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", &format!("{CHECKOUT}/tests/tests/package/in-root.sh")]);
        let proxies = env::vars().filter(|(name, _)| name.to_lowercase().ends_with("_proxy"));
        unshare.env_clear().envs(proxies).env("HOME", "/root").env("HOTCELL_HOME", &self.0);
        unshare.env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin").arg(&self.0).arg(script).run()
    }

    fn runs_first_tasks(&self) {
        let prepare = format!("echo '{SMALL_AND_OFFLINE}' > $HOTCELL_HOME/config.toml");
        self.sh(&format!("mkdir -p $HOTCELL_HOME ~/repo; echo old > ~/repo/file; {prepare}")).ok();
        for (up, run) in [("--emulate", ""), ("--profiles container", IN_A_CONTAINER)] {
            let task = self.sh(&format!(
                "trap 'hotcell down' EXIT; hotcell up {up} >&2
                hotcell run --json --repo ~/repo {run} -- sed -i s/old/new/ file"
            ));
            assert_eq!(changes(&task.ok().json()), ["modified file"]);
        }
    }
}

#[test]
fn debian_13_sets_up_and_so_does_a_root_without_apt_from_its_export() {
    let debian = Root::of_debian_13("apt", &format!("{TO_RUN},{TO_SET_UP}"));
    // Firecracker's release cannot be reached everywhere, and a mirror may have a private authority.
    let lend = r#"mkdir var/cache/hotcell
        cp -a "${HOTCELL_ASSETS:-/var/cache/hotcell}/firecracker" var/cache/hotcell
        cp /etc/ssl/certs/ca-certificates.crt etc/ssl/certs"#;
    Command::new("sh").args(["-ec", lend]).current_dir(&debian.0).run().ok();
    debian.sh("hotcell setup --export /assets.tar.zst").ok().says("building the base template");
    debian.runs_first_tasks();

    let bare = Root::of_debian_13("essential", TO_RUN);
    fs::rename(debian.0.join("assets.tar.zst"), bare.0.join("assets.tar.zst")).unwrap();
    bare.sh("! command -v apt-get").ok();
    bare.sh("hotcell setup --from /assets.tar.zst").ok().says("self-test");
    bare.runs_first_tasks();
}
