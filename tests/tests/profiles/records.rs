//! A database that refuses a write.

use std::process::Command;

use hotcell_e2e::{Directory, Instance, Run, eventually};

use crate::under;

#[test]
fn a_record_that_cannot_be_saved_is_an_error_and_costs_no_reserve() {
    let daemon =
        Instance::start("unsaved", &Instance::small_config(0, "[host]\nprofiles = ['container']"));
    let ballast = daemon.home.join("data/ballast");
    eventually("the reserve is laid", || ballast.exists().then_some(()));
    daemon.hotcell(&["down"]).ok();
    let refuse = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute(
        \"create trigger refuse before insert on evidence begin select raise(abort, 'refused'); end\")";
    Command::new("python3")
        .args(["-c", refuse])
        .arg(daemon.home.join("data/records.db"))
        .run()
        .ok();
    daemon.hotcell(&["up"]).ok();

    let reserve = std::fs::File::open(&ballast).unwrap();
    let result = daemon.result(&Directory::empty(), &under("container", &[]), "touch new", 125);
    let message = result["error"]["message"].as_str().unwrap();
    assert!(message.contains("could not be saved") && message.contains("refused"), "{result}");
    assert!(result["result"].is_null());
    let task = daemon.api().get(&format!("tasks/{}", result["task"].as_str().unwrap())).ok();
    assert_eq!(task["error"], result["error"]);
    assert_eq!(std::os::unix::fs::MetadataExt::nlink(&reserve.metadata().unwrap()), 1);
}
