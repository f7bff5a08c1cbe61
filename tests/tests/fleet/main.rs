//! Fleets of daemons, on real NATS servers and Ceph's S3, in a network namespace of their own.

mod faults;
mod keys;
mod microvms;
mod platform;
mod quotas;
mod resumes;
mod services;
mod serving;
mod starting;
mod storage;
mod swaps;
mod unreadable;

use std::process::Command;

use hotcell_e2e::fleet::Fleet;
use hotcell_e2e::{Directory, Run};

/// Leaves only one host to take new work.
fn only(fleet: &Fleet, open: usize) {
    for index in 0..fleet.hosts.len() {
        let undo: &[_] = if index == open { &["--undo"] } else { &[] };
        fleet.hosts[index].hotcell(&[&["host", "drain"], undo].concat()).ok();
    }
}

/// Returns the directory that holds a small image, and its name for `template import`.
fn busybox_image() -> (Directory, String) {
    let dir = Directory::with(&[
        ("root/bin/bash", "#!/bin/sh\nexec sh \"$@\"\n"),
        ("root/home/user/.keep", ""),
    ]);
    let make = r#"
        cp "$(command -v busybox)" root/bin/ && chmod +x root/bin/bash
        for name in $(busybox --list); do [ -e root/bin/$name ] || ln -s busybox root/bin/$name; done
        umoci init --layout oci && umoci new --image oci:small && umoci insert --image oci:small root /"#;
    Command::new("sh").args(["-ec", make]).current_dir(dir.path()).run().ok();
    let name = format!("oci:{}:small", dir.at("oci"));
    (dir, name)
}
