//! Requests for a sandbox that is on its way from one host to another.

use hotcell_e2e::fleet::{CONTAINER, Fleet};
use hotcell_e2e::{Directory, Run, eventually};

use crate::only;

#[test]
fn requests_through_any_host_wait_while_their_sandbox_resumes() {
    let fleet = Fleet::start("resumes", 3, "");
    only(&fleet, 0);
    // Only a sandbox that paused by itself is resumed by its next use.
    let options = [&CONTAINER[..], &["--pause-after-idle", "3s"]].concat();
    let id = fleet.hosts[0].sandbox(&Directory::with(&[("a.txt", "kept\n")]), &options);
    let listed = || fleet.hosts[0].api().get("sandboxes").ok()["sandboxes"][0].clone();
    for next in [1, 2, 0] {
        eventually("it pauses", || (listed()["state"] == "paused").then_some(()));
        only(&fleet, next);
        eventually("its host gives it up", || listed()["host"].is_null().then_some(()));
        std::thread::scope(|scope| {
            for host in fleet.hosts.iter().cycle().take(9) {
                let mut read = host.exec(&id, &[], "cat a.txt");
                scope.spawn(move || assert_eq!(read.run().ok().out(), "kept\n"));
            }
        });
        let shown = fleet.hosts[next].api().get(&format!("sandboxes/{id}")).ok();
        assert_eq!(fleet.index_of(&shown), next);
    }
}
