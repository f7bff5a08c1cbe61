//! All three profiles, side by side on one daemon.

use hotcell_e2e::{Directory, changes, conformance};

use crate::{DAEMON, run};

#[test]
fn a_microvm_gives_a_containers_outputs_and_digests_and_auto_reaches_each_profile() {
    conformance::waive_signals(&DAEMON);
    // Emulated, gVisor is very slow. The group `profiles` compares it with a container.
    conformance::check(&DAEMON, &["microvm", "container"]);
    let gvisor = run(&Directory::empty(), &["--trust", "semi", "--profile", "auto"], "echo a > a");
    assert_eq!((&gvisor["profile"], changes(&gvisor)), (&"gvisor".into(), vec!["added a".into()]));
    let result = run(&Directory::empty(), &["--profile", "auto"], "true");
    assert_eq!(result["profile"], "microvm");
    assert_eq!(result["routing"]["reasons"][0], "external code needs microvm");
}
