//! The `.deb`, under the real dpkg.

use hotcell_e2e::text;

use crate::machine::Machine;
use crate::{
    IN_A_CONTAINER, PACKAGES, SMALL_AND_OFFLINE, check_accessories, run_emulated,
    set_up_and_run_in_a_container, set_up_from_nothing_and_run,
};

const CONFFILE: &str = "/etc/hotcell/config.toml";
const RELOAD: &str = "--system daemon-reload";

fn install() -> String {
    format!("dpkg --install {}", PACKAGES.deb)
}

fn installed(name: &str) -> Machine {
    let (install, machine) = (install(), Machine::new(name));
    machine.hide_sources();
    assert!(machine.out(&install).contains("hotcell setup"));
    machine.move_home();
    machine
}

#[test]
fn it_installs_what_it_should_and_runs_emulated() {
    let machine = installed("emulated");
    assert_eq!(machine.systemctl_calls(), [RELOAD]);
    assert_eq!(machine.out("dpkg --verify hotcell"), "");
    check_accessories(&machine, "/usr");

    // With nothing on its PATH, `doctor` names the package of every program that Hotcell runs.
    let doctor =
        machine.sh("PATH=/none HOTCELL_ASSETS=/none /usr/bin/hotcell doctor").exits(1).out();
    let hints = doctor.split("apt-get install ").skip(1);
    let needed: Vec<_> = hints.map(|rest| rest.split(['`', '/']).next().unwrap()).collect();
    assert!(needed.contains(&"mmdebstrap"), "{doctor}");
    let declared = machine.out(
        "dpkg-query --show --showformat '${Depends}, ${Recommends}, ${Suggests}, ' hotcell
        dpkg-query --show --showformat '${Essential} ${Package}\n' | sed -n 's/^yes //p'",
    );
    for package in needed.into_iter().chain(["libc6"]) {
        assert!(
            declared.split([' ', ',', '\n']).any(|it| it == package),
            "{package} is undeclared"
        );
    }

    // This one is quick to make again, from a recipe in the program.
    machine.out("rm -rf /var/cache/hotcell/emulator-kernel");
    machine.sh("hotcell setup").ok().says("ready");
    machine.out(&format!("echo '{SMALL_AND_OFFLINE}' >> {CONFFILE}"));
    run_emulated(&machine);
}

#[test]
fn an_upgrade_keeps_guests_and_configuration_and_a_purge_keeps_data() {
    let machine = installed("upgraded");
    machine.out(&format!("echo '[tasks]\nmax_timeout = \"47m\"' >> {CONFFILE}"));
    let task = text(&set_up_and_run_in_a_container(&machine)["task"]);
    let check_configuration = || {
        let run = format!("hotcell run --repo ~/repository {IN_A_CONTAINER} --timeout 1h -- true");
        machine.sh(&run).refuses(&["47m"]);
    };
    check_configuration();
    let tasks_as_nobody = |groups: &str| {
        machine.sh(&format!("setpriv --reuid nobody --regid nogroup {groups} hotcell tasks"))
    };
    assert!(tasks_as_nobody("--groups hotcell").ok().out().contains(&task));
    tasks_as_nobody("--clear-groups").refuses(&["group"]);

    let sandbox =
        machine.out(&format!("hotcell sandbox create --repo ~/repository {IN_A_CONTAINER}"));
    machine.out(&format!("hotcell sandbox exec --background {sandbox} -- sleep 1h"));
    machine.systemctl_calls();
    machine.out(&format!(
        "dpkg-deb --raw-extract {} ~/newer
        sed -i 's/^Version: .*/&+1/' ~/newer/DEBIAN/control
        dpkg-deb -Znone --build ~/newer ~/newer.deb
        dpkg --install ~/newer.deb",
        PACKAGES.deb
    ));
    assert_eq!(machine.systemctl_calls(), [RELOAD, "try-restart hotcell.service"]);
    // As the unit does on that call, which the group `daemon` tests under a real systemd.
    machine.out("hotcell down --keep-running; hotcell up --profiles container");
    machine.out(&format!("hotcell sandbox exec {sandbox} -- sh -c 'pgrep sleep > still-running'"));
    check_configuration();

    machine.out("/usr/bin/systemctl --root / enable hotcell; dpkg --remove hotcell");
    assert_eq!(machine.systemctl_calls(), ["stop hotcell.service", RELOAD]);
    for gone in ["/usr/bin/hotcell", "/var/lib/hotcell/run/api.sock", "/var/lib/hotcell/jails"] {
        assert!(!machine.has(gone), "{gone}");
    }
    let purged = [
        "/etc/hotcell",
        "/etc/systemd/system/multi-user.target.wants/hotcell.service",
        "/var/cache/hotcell",
        "/var/lib/hotcell/config.toml",
    ];
    assert_eq!(purged.map(|path| machine.has(path)), [true; 4]);
    machine.out("cp -a /var/cache/hotcell/templates ~");
    machine.sh("dpkg --purge hotcell").ok().says("kept /var/lib/hotcell");
    assert_eq!(purged.map(|path| machine.has(path)), [false; 4]);

    machine.out(&install());
    machine.out("mkdir /var/cache/hotcell; ln -s ~/templates /var/cache/hotcell");
    machine.out("hotcell up --profiles container");
    assert!(machine.out(&format!("hotcell diff {task}")).ends_with("+new"));
    assert!(machine.out(&format!("hotcell diff {sandbox}")).contains("still-running"));
}

#[test]
fn an_unused_one_is_purged_whole_and_an_earlier_configuration_stays() {
    let (install, machine) = (install(), Machine::new("earlier"));
    machine.out(&format!("{install}; dpkg --purge hotcell"));
    assert!(!machine.has("/var/lib/hotcell"));

    machine.move_home();
    machine.out("echo '# mine' > /var/lib/hotcell/config.toml");
    machine.sh(&install).ok().says("goes on reading /var/lib/hotcell/config.toml");
    machine.out("dpkg --purge hotcell");
    assert_eq!(machine.out("cat /var/lib/hotcell/config.toml"), "# mine");
}

#[test]
fn it_sets_up_from_nothing() {
    set_up_from_nothing_and_run(&installed("from-nothing"));
}
