//! The tarball, and `cargo install`.

use hotcell_e2e::Run;

use crate::machine::Machine;
use crate::{
    CHECKOUT, PACKAGES, check_accessories, set_up_and_run_in_a_container,
    set_up_from_nothing_and_run, with_cargo,
};

fn unpacked(name: &str) -> Machine {
    let (packages, machine) = (&*PACKAGES, Machine::new(name));
    machine.hide_sources();
    machine.move_home();
    machine.out(&format!("tar -C /usr/local --strip-components 1 -xf {}", packages.tarball));
    machine
}

#[test]
fn the_tarball_has_the_files_of_the_deb_and_runs() {
    let machine = unpacked("tarball");
    check_accessories(&machine, "/usr/local");
    set_up_and_run_in_a_container(&machine);

    let differing = machine.out(&format!(
        "dpkg-deb --extract {} ~/deb; cd ~/deb/usr
        find * -type f | sort | while read -r file; do cmp -s $file /usr/local/$file || echo $file; done",
        PACKAGES.deb
    ));
    let only_for_debian = [
        "lib/systemd/system/hotcell.service",
        "share/doc/hotcell/changelog.gz",
        "share/doc/hotcell/copyright",
        "share/zsh/vendor-completions/_hotcell",
    ];
    assert_eq!(differing, only_for_debian.join("\n"));
}

#[test]
fn exported_assets_set_up_a_machine_without_debians_tools_and_the_doctor_proves_it() {
    let machine = unpacked("exported");
    machine.out("hotcell setup --profiles container --export ~/assets.tar.zst");
    machine.out("mkdir ~/assets; mount --bind ~/assets /var/cache/hotcell; rm /usr/bin/{apt*,curl,fakeroot,mmdebstrap}");
    machine.sh("hotcell setup --profiles container").refuses(&["not on the PATH"]);
    machine.out("unshare --net hotcell setup --profiles container --from ~/assets.tar.zst");

    machine.out("cd; hotcell doctor --full --profiles container");
    let report = machine.sh("cat ~/hotcell-doctor.json");
    assert_eq!(report.json()["checks"].as_array().unwrap().len(), 5);
    assert!(report.json()["healthy"] == true && !report.out().contains('/'), "{}", report.out());
    assert!(!machine.has("/var/cache/hotcell/trial"));
}

#[test]
fn the_tarball_sets_up_from_nothing() {
    set_up_from_nothing_and_run(&unpacked("tarball-from-nothing"));
}

/// It installs what is committed.
#[test]
fn cargo_installs_it_from_git() {
    let machine = Machine::new("cargo");
    let mut install = machine.command(
        r#"mkdir ~/upper ~/work
        mount -t overlay -o "lowerdir=$CARGO_HOME,upperdir=$HOME/upper,workdir=$HOME/work" overlay "$CARGO_HOME"
        git config --global safe.directory '*'
        git clone --quiet "$0" ~/clone
        cargo install --locked --git "file://$HOME/clone" --root /usr/local --target-dir ~/target hotcell
        rm -r ~/clone ~/target "$CARGO_HOME/git""#,
    );
    // Cargo's own variables say how it reaches its registry.
    install.envs(std::env::vars().filter(|(name, _)| name.starts_with("CARGO_")));
    with_cargo(install.arg(CHECKOUT)).run().ok();
    machine.hide_sources();
    machine.move_home();
    set_up_from_nothing_and_run(&machine);
}
