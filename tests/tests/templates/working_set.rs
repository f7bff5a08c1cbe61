//! The files that a snapshot has in its memory.

use hotcell_e2e::{Directory, Instance, Run};

/// Without the larger programs, their probes end at once.
const RECIPE: &str = r#"
    name = "warm"
    pool = 0
    [[steps]]
    run = "cd /usr/bin; rm node gcc git python3; yes | head -c 2M | tee /opt/warm > /opt/cold"
"#;
/// Prints how many whole MiB each command reads from the drives.
const READS: &str = r#"sectors() { awk '{ all += $3 } END { print all }' /sys/block/vd?/stat; }
    for command in 'cat /opt/warm' 'cat /opt/cold' 'cat /bin/bash'; do
        before=$(sectors); $command > /dev/null; echo $((($(sectors) - before) / 2048))
    done; test ! -e /tmp/left"#;

#[test]
fn no_clone_reads_again_what_the_warm_up_and_the_probes_have_read() {
    let config = Instance::small_config(0, "").replace("working_set = 0", "working_set = '32 MiB'");
    let (daemon, directory) = (Instance::start("working-set", &config), Directory::empty());
    let build = |warm_up: &str| {
        directory.write("template.toml", format!("warm_up = '{warm_up}'{RECIPE}"));
        daemon.command(&["template", "build", &directory.at("template.toml")]).run()
    };
    build("cat /opt/warm > /tmp/left && ! touch /var/tmp/left").ok();
    let run = daemon.sh(&Directory::empty(), &["--template", "warm"], READS);
    assert_eq!(run.ok().out(), "0\n2\n0\n");
    build("echo last words; exit 3").refuses(&["warm_up", "exited with 3", "last words"]);
}
