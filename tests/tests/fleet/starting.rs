//! What is wrong is named when the daemon starts.

use std::process::Command;

use hotcell_e2e::fleet::{CONTAINER, Fleet, Nats, host};
use hotcell_e2e::{Directory, Run};

#[test]
fn a_wrong_url_credential_bucket_or_version_is_named() {
    let mut fleet = Fleet::new("starting", 1);
    let (newcomer, urls) = (host("starting-newcomer", ""), fleet.nats.urls("127.0.0.1"));
    let up = |nats: &str, s3: &str| {
        newcomer.command(&["up", "--profiles", "container", "--nats", nats, "--s3", s3])
    };
    let bucket = "s3://cells/starting";
    newcomer.hotcell(&["up", "--nats", &urls]).refuses(&["needs S3 too"]);
    up("http://a:b@127.0.0.1", bucket).run().refuses(&["must be like nats://"]);
    let refusal = up("nats://user:hunter2@127.0.0.1:1", bucket)
        .run()
        .refuses(&["NATS at 127.0.0.1:1", "--nats"]);
    assert!(!(refusal.err() + &newcomer.log()).contains("hunter2"));
    up(&urls, "cells").run().refuses(&["must be like s3://"]);
    up(&urls, "s3://absent").run().refuses(&["s3://absent", "NoSuchBucket"]);
    for (name, value, words) in [
        ("AWS_SECRET_ACCESS_KEY", "wrong", "SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "two\nlines", "AWS_ACCESS_KEY_ID"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:1", "refused"),
        ("AWS_ENDPOINT_URL", "127.0.0.1", "AWS_ENDPOINT_URL must be like"),
    ] {
        up(&urls, bucket).env(name, value).run().refuses(&[words]);
    }
    let mut with_profile = up(&urls, bucket);
    with_profile.env_remove("AWS_ACCESS_KEY_ID").env("AWS_PROFILE", "work");
    with_profile.run().refuses(&["reads no AWS_PROFILE"]);

    fleet.add("");
    fleet.hosts[0].sh(&Directory::empty(), &CONTAINER, "true").ok();
    up(&urls, "s3://cells/another").run().refuses(&["not this fleet's"]);
    let empty = Nats::start(1, "");
    up(&empty.urls("127.0.0.1"), bucket).run().refuses(&["NATS knows no such fleet"]);
    let write = |key: &str, value: &str| {
        fleet.nats.request(&format!("$KV.hotcell-hosts.{key}"), value).unwrap()
    };
    write("hosts.newer", r#"{"protocol":1000,"version":"9.0.0","timeout_ms":30000}"#);
    up(&urls, bucket).run().refuses(&["the host newer runs Hotcell 9.0.0"]);
    write("fleet", r#"{"format":2}"#);
    up(&urls, bucket).run().refuses(&["format 2", "upgrade"]);
}

#[test]
fn nats_may_ask_for_a_password_and_a_certificate() {
    let dir = Directory::empty();
    let make = "make() { name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name -keyout $name.key -out $name.pem \"$@\"; }
        make ca
        make leaf -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false -addext subjectAltName=IP:127.0.0.1";
    Command::new("sh").args(["-ec", make]).current_dir(dir.path()).run().ok();
    let [ca, certificate, key] = ["ca.pem", "leaf.pem", "leaf.key"].map(|name| dir.at(name));
    let nats = Nats::start(
        1,
        &format!(
            "tls {{ cert_file: '{certificate}', key_file: '{key}', ca_file: '{ca}', verify: true }}\nauthorization {{ user: cell, password: 'p@ss' }}"
        ),
    );
    let trusting = format!(
        "nats_ca = '{ca}'\nnats_tls = {{ certificate = '{certificate}', private_key = '{key}' }}"
    );
    let start = |password: &str, more: &str| {
        let url = format!("tls://cell:{password}@127.0.0.1:{}", nats.ports[0]);
        let host =
            host("secured", &format!("[fleet]\nnats = '{url}'\ns3 = 's3://cells/secured'\n{more}"));
        (host.hotcell(&["up", "--profiles", "container"]), host)
    };
    start("p%40ss", "").0.refuses(&["certificate", "fleet.nats_ca"]);
    start("wrong", &trusting).0.refuses(&["check the credentials"]);
    start("p%40ss", &format!("{trusting}\nnats_credentials = '{ca}'"))
        .0
        .refuses(&["fleet.nats_credentials"]);
    let (started, host) = start("p%40ss", &trusting);
    started.ok();
    host.sh(&Directory::empty(), &CONTAINER, "true").ok();
}

#[test]
fn nats_may_ask_for_a_credentials_file() {
    let (dir, mut python) = (Directory::empty(), Command::new("python3"));
    python.args(["-c", include_str!("credentials.py")]).current_dir(dir.path());
    let mut fleet =
        Fleet { nats: Nats::start(1, &python.run().ok().out()), ..Fleet::new("credentials", 0) };
    fleet.up(&host("credentials-none", "")).run().refuses(&["fleet.nats_credentials"]);
    fleet.add(&format!("[fleet]\nnats_credentials = '{}'", dir.at("user.creds")));
    fleet.hosts[0].sh(&Directory::empty(), &CONTAINER, "true").ok();
}
