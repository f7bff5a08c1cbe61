//! Signatures, and the check of images and snapshots.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use hotcell_e2e::{Directory, Instance, Run, text};
use serde_json::json;

#[test]
fn only_what_is_signed_and_whole_feeds_a_pool() {
    let instance = Instance::start_small("trust", 0, "");
    let directory = Directory::with(&[(
        "t.toml",
        "name = 'signed'\npool = 0\nsteps = [{ run = 'echo vouched > /file' }]",
    )]);
    directory.sh("for key in good other; do openssl genpkey -algorithm ed25519 -out $key; done");
    let digest = text(
        &instance.hotcell(&["template", "build", "--json", &directory.at("t.toml")]).ok().json()["digest"],
    );
    let sign = |key| instance.hotcell(&["template", "sign", "signed", "--key", &directory.at(key)]);
    sign("other").ok();
    sign("t.toml").refuses(&["Ed25519"]);

    // OpenSSL is the judge of what the key is, and of what a signature covers.
    let openssl = |script| {
        Command::new("sh").args(["-c", script]).current_dir(directory.path()).run().ok().out()
    };
    let public_key = format!(
        "ed25519:{}",
        openssl("openssl pkey -in good -pubout -outform DER | tail -c 32 | base64 -w0")
    );
    let restart = || {
        instance.hotcell(&["down"]).ok();
        let trust = format!("[trust]\nrequire_signatures = true\nkeys = ['{public_key}']");
        fs::write(instance.home.join("config.toml"), Instance::small_config(0, &trust)).unwrap();
        instance.hotcell(&["up"]).ok();
    };
    restart();
    let run = || instance.sh(&Directory::empty(), &["--template", "signed"], "cat /file");
    run().refuses(&["trust.keys", "template sign"]);
    instance.api().post("templates", json!({ "parent": "signed" })).problem(
        403,
        "untrusted",
        "signed",
    );
    let signature_of = |message: String| {
        directory.write("message", message);
        json!({ "public_key": public_key, "signature_base64": openssl("openssl pkeyutl -sign -inkey good -rawin -in message | base64 -w0") })
    };
    let submit =
        |message| instance.api().post("templates/signed/signatures", signature_of(message));
    submit("something else".into()).problem(400, "invalid_request", "signature");
    submit(format!("hotcell template {digest}\n")).ok();
    assert_eq!(run().ok().out(), "vouched\n");
    assert_eq!(sign("good").ok().out().trim(), public_key);

    let damage = |directory: &str, name: &str| {
        let paths = instance.files(directory).into_iter().filter(|path| path.ends_with(name));
        // Not the snapshot that this home shares with those of other tests.
        let own = paths.max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap();
        File::options().write(true).open(own).unwrap().write_all_at(b"damage", 70_000).unwrap();
    };
    damage("cache/snapshots", "memory");
    restart();
    assert_eq!(run().ok().out(), "vouched\n");
    assert!(instance.log().contains("building a snapshot again"));
    damage("data", "steps.ext4");
    restart();
    run().refuses(&["steps.ext4 is damaged", "build or import it again"]);
    instance.hotcell(&["template", "build", &directory.at("t.toml")]).ok();
    assert_eq!(run().ok().out(), "vouched\n");
}
