//! All three profiles, side by side on one daemon.

use hotcell_e2e::{Directory, conformance};

use crate::{DAEMON, run};

#[test]
fn all_three_give_the_same_outputs_and_digests_and_auto_reaches_a_microvm() {
    conformance::waive_signals(&DAEMON);
    conformance::check(&DAEMON, &["microvm", "gvisor", "container"]);
    let result = run(&Directory::empty(), &["--profile", "auto"], "true");
    assert_eq!(result["profile"], "microvm");
    assert_eq!(result["routing"]["reasons"][0], "external code needs microvm");
}
