//! A daemon that cannot run microVMs says why.

use std::os::unix::process::CommandExt;

use hotcell_e2e::{Directory, Instance, Run};

const NOBODY: u32 = 65_534;

#[test]
fn a_daemon_that_cannot_start_leaves_nothing_behind() {
    let instance = Instance::new("refused", "[tasks]\ntimeuot = '1s'");
    instance.hotcell(&["up"]).refuses(&["config.toml", "line 2", "timeuot", "timeout"]);
    std::fs::write(instance.home.join("config.toml"), "").unwrap();
    instance
        .command(&["up"])
        .uid(NOBODY)
        .gid(NOBODY)
        .run()
        .refuses(&["must start as root", "sudo"]);

    std::os::unix::fs::chown(&instance.home, Some(NOBODY), None).unwrap();
    instance.command(&["up"]).env_remove("SUDO_UID").run().refuses(&["others than root can write"]);
    std::os::unix::fs::chown(&instance.home, Some(0), None).unwrap();

    let only_hotcell = Directory::empty();
    only_hotcell.sh("ln -s \"$(command -v hotcell)\" .");
    instance
        .command(&["up"])
        .env("PATH", only_hotcell.path())
        .run()
        .refuses(&["mke2fs", "install e2fsprogs"]);
    instance
        .command(&["up"])
        .env("HOTCELL_ASSETS", only_hotcell.path())
        .run()
        .refuses(&["hotcell setup"]);
    instance.hotcell(&["run", "true"]).refuses(&["no daemon", "hotcell up"]);
    assert_eq!(instance.files(""), [instance.home.join("config.toml")]);
}
