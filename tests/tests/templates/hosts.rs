//! Paused sandboxes on a host that is not like the one that paused them.

use std::fs;
use std::process::Command;

use hotcell_e2e::released::ReleasedHome;
use hotcell_e2e::{Directory, Instance, Run};

use crate::{COUNT, COUNTER, sandbox, sh};

#[test]
fn a_host_without_userfaultfd_resumes_from_a_whole_memory_file() {
    let instance = Instance::start_small("no-userfaultfd", 0, "");
    let id = instance.sandbox(&Directory::empty(), &[]);
    assert_eq!(sh(&instance, &id, &format!("{COUNTER} {COUNT}")), "1\n");
    sandbox(&instance, &["pause", &id]);
    let has_layers =
        || instance.files("data").iter().any(|it| it.to_string_lossy().contains("/memory-"));
    assert!(has_layers());
    instance.hotcell(&["down"]).ok();

    // As before Linux 6.1, the jailer finds no such device, and so Firecracker gets none.
    let hide = r#"grep -v userfaultfd /proc/misc > "$HOTCELL_HOME/misc"
        mount --bind "$HOTCELL_HOME/misc" /proc/misc && hotcell up"#;
    let mut up = Command::new("unshare");
    up.args(["--mount", "sh", "-ec", hide]).env("HOTCELL_HOME", &instance.home).run().ok();
    sandbox(&instance, &["resume", &id]);
    assert_eq!(sh(&instance, &id, COUNT), "2\n");
    assert!(instance.vms().iter().all(|vm| !vm.jail.join("root/dev/userfaultfd").exists()));
    sandbox(&instance, &["pause", &id]);
    assert!(!has_layers());
    sandbox(&instance, &["resume", &id]);
    assert_eq!(sh(&instance, &id, COUNT), "3\n");
}

#[test]
fn a_sandbox_that_the_first_release_paused_comes_back_with_its_files() {
    let home = ReleasedHome::unpack("released");
    // The archive has no memory, and this machine may be just like the one that wrote it.
    for about in home.instance.files("data").iter().filter(|it| it.ends_with("checkpoint.json")) {
        let of_another_host = fs::read_to_string(about).unwrap().replace("host\":\"", "host\":\"x");
        fs::write(about, of_another_host).unwrap();
    }
    home.instance.hotcell(&["up"]).ok();
    let id = home.sandbox("paused");
    home.hotcell(&["sandbox", "resume", &id]).ok();
    for file in ["in-checkpoint", "in-pause"] {
        let read = home.hotcell(&["sandbox", "exec", &id, "--", "/bin/copy", file, "-"]);
        assert_eq!(read.ok().out(), "from the image\n");
    }
    home.hotcell(&["sandbox", "rm", &id]).ok();
}
