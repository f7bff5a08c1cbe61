//! A tenant's warm guests.

use hotcell_e2e::released::ReleasedHome;
use hotcell_e2e::{Directory, eventually, text};

#[test]
fn warm_guests_take_only_the_memory_that_running_ones_leave() {
    // It has a tenant with a small template of its own, whose guests have 256 MiB.
    let home = ReleasedHome::unpack("warm-guests");
    let (daemon, api) = (&home.instance, home.instance.api().with_key(&home.key));
    let config = std::fs::read_to_string(daemon.home.join("config.toml")).unwrap();
    std::fs::write(daemon.home.join("config.toml"), config + "[host]\nmemory = '1 GiB'").unwrap();
    daemon.hotcell(&["up", "--profiles", "container"]).ok();
    let await_warm = |count: usize| {
        eventually(&format!("{count} guests are warm"), || {
            let pool = api.get("templates/tiny").ok()["pool"].take();
            (pool["ready"] == count && pool["target"] == count).then_some(())
        });
    };
    let digest = text(&api.get("templates/tiny").ok()["digest"]);
    home.hotcell(&["template", "tag", "tiny", &digest, "--pool", "6"]).ok();
    await_warm(4);
    daemon.hotcell(&["tenant", "set", "acme", "--memory", "800MiB"]).ok();
    await_warm(3);

    let empty = Directory::empty();
    let create = ["sandbox", "create", "--repo", &empty.at(""), "--trust", "internal"];
    let sandbox = home.hotcell(&[&create[..], &["--profile", "container"]].concat()).ok().out();
    await_warm(2);
    home.hotcell(&["sandbox", "rm", sandbox.trim()]).ok();
    await_warm(3);
    daemon.hotcell(&["tenant", "set", "acme", "--stored", "1KiB"]).ok();
    await_warm(0);
}
