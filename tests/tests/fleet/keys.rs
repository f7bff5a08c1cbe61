//! Rotation, expelled hosts, and what NATS can and cannot bring back.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hotcell_e2e::fleet::{CONTAINER, Fleet, Nats, SHORT_TIMEOUT, s3, script};
use hotcell_e2e::{Api, Directory, Instance, Run, Running, Stopped, eventually, text};
use hotcell_fleet::PeerIdentity;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::only;

fn start(name: &str, hosts: usize) -> Fleet {
    let mut fleet = Fleet::new(name, 1);
    (0..hosts).for_each(|_| fleet.add(SHORT_TIMEOUT));
    fleet
}

/// Returns its id, and a way to each host with it.
fn new_key(fleet: &Fleet) -> (String, Vec<Api>) {
    let key = fleet.hosts[0].api().post("keys", json!({ "scope": "read" })).ok();
    (text(&key["id"]), fleet.hosts.iter().map(|it| it.api().with_key(&text(&key["key"]))).collect())
}

fn await_exit(host: &Instance, words: &str) {
    eventually("the daemon has ended", || {
        File::open(host.home.join("run/lock")).unwrap().try_lock_shared().ok()
    });
    assert!(host.log().contains(words), "{}", host.log());
}

fn rebuild(fleet: &Fleet, index: usize) {
    let host = &fleet.hosts[index];
    host.hotcell(&["down"]).ok();
    let files =
        host.files("data").into_iter().filter(|it| it.to_string_lossy().contains("records.db"));
    files.for_each(|file| fs::remove_file(file).unwrap());
    fleet.up(host).run().ok();
}

#[test]
fn work_goes_on_through_rotations_and_a_host_that_slept_catches_up() {
    let fleet = start("rotating", 3);
    let ([first, second, sleeper], files) =
        ([0, 1, 2].map(|it| &fleet.hosts[it]), Directory::empty());
    only(&fleet, 1);
    let old =
        second.sh(&files, &[&CONTAINER[..], &["--env", "A=1"]].concat(), "echo $A").ok().task();
    let sandbox = second.sandbox(&files, &CONTAINER);
    let file = &fleet.keys("fleets")[0];
    let original = s3("GET", file, "");
    let asleep = Stopped::new(sleeper.daemon_pid());

    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        // Both are relayed to the second host.
        let relayed = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                first.exec(&sandbox, &[], "true").run().ok();
                let task = text(&first.api().post("tasks", script("true")).ok()["task"]);
                assert_eq!(first.api().finished(&task)["exit_code"], 0);
            }
        });
        let rotations = [(first, "secrets"), (second, "receipts"), (second, "secrets")];
        let rotated = rotations.map(|(host, key)| host.hotcell(&["host", "rotate", key]));
        is_over.store(true, Relaxed);
        drop(asleep);
        rotated.into_iter().for_each(|it| _ = it.ok());
        relayed.join().unwrap();
    });
    let key = eventually("the sleeper serves again", || {
        Some(sleeper.api().post("keys", json!({ "scope": "read" }))).filter(|it| it.status != 503)
    });
    first.api().with_key(&text(&key.ok()["key"])).get("tasks").ok();
    sleeper.exec(&sandbox, &[], "true").run().ok();

    s3("PUT", file, &original);
    eventually("the newer keys are stored again", || {
        (s3("GET", file, "") != original).then_some(())
    });
    rebuild(&fleet, 0);
    first.hotcell(&["replay", &old]).ok();
    for task in [old, second.sh(&files, &CONTAINER, "true").ok().task()] {
        first.hotcell(&["receipt", &task, "-o", &files.at("receipt")]).ok();
        first.hotcell(&["verify", &files.at("receipt")]).ok();
    }
    assert!(fleet.hosts.iter().all(|host| !host.log().contains("is left out")));
}

#[test]
fn a_rotation_whose_host_was_lost_meanwhile_changes_nothing_more() {
    let mut fleet = start("rotators", 2);
    fleet.add("[fleet]\nhost_timeout = '5m'\n");
    let [early, late, sleeper] = [0, 1, 2].map(|it| &fleet.hosts[it]);
    let file = &fleet.keys("fleets")[0];
    let original = s3("GET", file, "");

    // The sleeper holds the first rotation up after its first step.
    let asleep = Stopped::new(sleeper.daemon_pid());
    let rotation = Running::start(&mut early.command(&["host", "rotate", "secrets"]));
    eventually("a new key is stored", || (s3("GET", file, "") != original).then_some(()));
    let stalled = Stopped::new(early.daemon_pid());
    drop(asleep);
    late.hotcell(&["host", "rotate", "secrets"]).ok();
    let rotated = s3("GET", file, "");
    drop(stalled);
    rotation.finish().refuses(&[]);
    assert!(s3("GET", file, "") == rotated);

    eventually("the next try passes", || {
        (early.hotcell(&["host", "rotate", "secrets"]).status == 0).then_some(())
    });
    new_key(&fleet).1.iter().for_each(|api| _ = api.get("tasks").ok());
}

#[test]
fn what_an_expelled_host_knew_opens_nothing() {
    let fleet = start("expelling", 2);
    let (staying, expelled, name) = (&fleet.hosts[0], &fleet.hosts[1], fleet.name_of(1));
    let listed = || staying.hotcell(&["host", "list", "--json"]).ok().json();
    let of = |is_this: bool| {
        listed().as_array().unwrap().iter().find(|it| it["is_this_host"] == is_this).cloned()
    };
    let (address, receipt_key) =
        (text(&of(true).unwrap()["address"]), text(&of(false).unwrap()["receipt_key"]));
    let knows_its_key = || staying.api().get("receipt-keys").text().contains(&receipt_key);
    let stolen: Value = serde_json::from_str(&s3("GET", &fleet.keys("fleets")[0], "")).unwrap();
    let stolen: [u8; 32] = serde_json::from_value(stolen["key"].clone()).unwrap();
    let seed = blake3::derive_key("hotcell peer identity", &stolen);
    let (thief, runtime) =
        (PeerIdentity::new(seed, &[seed]).unwrap(), tokio::runtime::Runtime::new().unwrap());
    let mut open = runtime.block_on(thief.connect(&address)).unwrap();
    let mut is_answered = || {
        runtime.block_on(async {
            let (sent, mut answer) =
                (open.write_all(b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\n").await, [0; 4096]);
            sent.is_ok() && open.read(&mut answer).await.is_ok_and(|length| length > 0)
        })
    };
    assert!(is_answered() && knows_its_key());
    let record = fleet.nats.record("tenants.default");

    staying.hotcell(&["host", "expel", &fleet.name_of(0)]).refuses(&["cannot expel itself"]);
    assert_eq!(
        staying.hotcell(&["host", "expel", &name, "--json"]).ok().json()["state"],
        "expelled"
    );
    await_exit(expelled, "was expelled");
    fleet.up(expelled).run().refuses(&["was expelled", "new home"]);
    assert!(
        !is_answered() && !knows_its_key() && runtime.block_on(thief.connect(&address)).is_err()
    );
    staying.sh(&Directory::empty(), &CONTAINER, "true").ok();
    fleet.nats.replay("tenants.default", &record);
    eventually("the record is refused", || {
        staying.log().contains("had been retired").then_some(())
    });
}

#[test]
fn a_revoked_key_stays_revoked_whatever_nats_brings_back() {
    let mut fleet = start("reviving", 2);
    let (id, replayed) = new_key(&fleet);
    let valid = fleet.nats.record(&format!("keys.{id}"));
    let (lost_id, lost) = new_key(&fleet);
    fleet.hosts[0].hotcell(&["key", "revoke", &id]).ok();
    fleet.nats.replay(&format!("keys.{id}"), &valid);
    let are_refused = |apis: &[Api]| apis.iter().all(|api| api.get("tasks").status == 401);
    assert!(are_refused(&replayed));
    rebuild(&fleet, 1);
    assert!(are_refused(&replayed) && !are_refused(&lost));

    // NATS goes back to a time before the second revocation, which one host has never heard of.
    fleet.hosts[1].hotcell(&["down"]).ok();
    fleet.nats.while_stopped("cp -a [0-9]*[0-9] saved");
    fleet.hosts[0].hotcell(&["key", "revoke", &lost_id]).ok();
    fleet.nats.while_stopped("for store in [0-9]*[0-9]; do rm -r $store; mv saved $store; done");
    await_exit(&fleet.hosts[0], "NATS has lost writes");
    fleet.hosts.iter().for_each(|host| _ = fleet.up(host).run().ok());
    assert!(are_refused(&replayed) && are_refused(&lost));
    assert!(new_key(&fleet).1.iter().all(|api| api.get("tasks").status == 200));
}

#[test]
fn an_account_that_demands_a_size_for_streams_gets_one() {
    let account = "accounts { A { jetstream { max_bytes_required: true }, users: [{ user: u }] } }\nno_auth_user: u";
    let mut fleet = Fleet {
        nats: Nats::start(1, account),
        hosts: Vec::new(),
        name: "sized".into(),
        address: "127.0.0.1".into(),
    };
    let without = hotcell_e2e::fleet::host("unsized", "");
    fleet.up(&without).run().refuses(&["fleet.stream_size"]);
    fleet.add("[fleet]\nstream_size = '64 MiB'");
    fleet.hosts[0].sh(&Directory::empty(), &CONTAINER, "true").ok();
}
