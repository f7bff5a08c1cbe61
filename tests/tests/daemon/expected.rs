//! Pooled VMs that have a repository mounted before its claim.

use std::fs;
use std::path::PathBuf;

use hotcell_e2e::{Directory, Instance, Run, changes, eventually, text};

const MARK: &str = "only in the repository that is in demand";

/// The jails of the pooled VMs that have the repository with the mark.
fn expecting(instance: &Instance) -> Vec<PathBuf> {
    instance.await_quiet();
    let has_mark = |jail: &PathBuf| {
        let drive = fs::read(jail.join("repository.img")).unwrap();
        String::from_utf8_lossy(&drive).contains(MARK)
    };
    instance.vms().into_iter().map(|vm| vm.jail).filter(has_mark).collect()
}

#[test]
fn a_vm_that_has_a_repository_serves_every_claim_of_it_and_no_other() {
    let instance = Instance::start_small("expected", 2, "");
    let repository = Directory::with(&[("file", MARK)]);
    repository.sh("git init -q; git add .; git -c user.name=a -c user.email=a@a.test commit -qm a");
    instance.sh(&repository, &[], "true").ok();
    assert_eq!(expecting(&instance), [] as [PathBuf; 0]);
    instance.sh(&repository, &[], "true").ok();

    let script = "echo .[!.]* *; (echo more >> file) 2> /dev/null || echo refused";
    for (options, output, changed) in [
        (&[][..], ".[!.]* file\n", 1),
        (&["--read-only"], ".[!.]* file\nrefused\n", 0),
        (&["--disk", "100MiB"], ".[!.]* file\n", 1),
        (&["--with-git"], ".git file\n", 1),
    ] {
        let [jail] = expecting(&instance).try_into().unwrap();
        let result = instance.result(&repository, options, script, 0);
        assert_eq!(
            (text(&result["stdout"]).as_str(), changes(&result)),
            (output, vec!["modified file".into(); changed])
        );
        assert!(!expecting(&instance).contains(&jail), "{options:?} got another VM");
    }

    let waiting = expecting(&instance);
    let other = instance.result(&Directory::empty(), &["--user", "root"], "ls -A; echo > new", 0);
    assert_eq!((&other["start"], &other["stdout"]), (&"pool".into(), &"".into()));
    assert_eq!(changes(&other), ["added new"]);
    assert_eq!(expecting(&instance), waiting);
}

#[test]
fn it_goes_with_its_tenant() {
    let instance = Instance::start_small("expected-gone", 2, "");
    let key = instance.hotcell(&["key", "create", "--tenant", "leaving"]).ok().out();
    let repository = Directory::with(&[("file", MARK)]);
    for _ in 0..2 {
        instance.await_quiet();
        instance.script(&repository, &[], "true").env("HOTCELL_KEY", key.trim()).run().ok();
    }
    let [jail] = expecting(&instance).try_into().unwrap();
    instance.hotcell(&["tenant", "delete", "leaving"]).ok();
    eventually("the VM is gone", || (!jail.exists()).then_some(()));
    assert_eq!(expecting(&instance), [] as [PathBuf; 0]);
}
