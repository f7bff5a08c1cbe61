//! Registries, and what becomes of credentials.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use hotcell_image::{Digest, FetchOptions, fetch};
use serde_json::{Value, json};

use crate::support::layout::{Layout, assert_is_sample};
use crate::support::servers::{Mock, Registry, Request, serve};
use crate::support::{refused, run_again};

/// `me:hunter2`
const LOGIN: &str = "bWU6aHVudGVyMg==";
const CERTIFICATE: &str = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem \
    -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";

fn log_in(layout: &Layout, host: &str, login: Value) {
    fs::write(layout.path("config.json"), json!({"auths": {host: login}}).to_string()).unwrap();
}

fn is_logged_in(request: &Request) -> bool {
    request.authorization == Some(format!("Basic {LOGIN}"))
}

fn basic_auth(layout: &Layout) -> Value {
    layout.sh("htpasswd -Bbc htpasswd me hunter2");
    json!({"htpasswd": {"realm": "test", "path": layout.path("htpasswd")}})
}

fn challenge(what: &str) -> (String, Vec<u8>) {
    (format!("401 Unauthorized\r\nWWW-Authenticate: {what}"), Vec::new())
}

#[test]
fn an_open_registry_serves_tags_digests_and_indexes() {
    let layout = Layout::sample();
    layout.add_platforms();
    let registry = Registry::holding(&layout, &["v1", "multi", "arm", "foreign"]);
    registry.push(&layout, "--format v2s2", "v1", "docker");
    registry.push(&layout, "--format v2s2 --all", "multi", "list");
    for tag in ["v1", "multi", "docker", "list"] {
        assert_is_sample(layout.fetch(&registry.name(tag)).unwrap());
    }
    let digest = layout.descriptor("v1")["digest"].clone();
    for pinned in [&digest, &layout.descriptor("multi")["digest"]] {
        let name = format!("{}@{}", registry.name("arm"), pinned.as_str().unwrap());
        assert_eq!(json!(layout.fetch(&name).unwrap().digest), digest);
    }
    refused(layout.fetch(&registry.name("arm")), "--platform linux/amd64");
    refused(layout.fetch(&registry.name("foreign")), "is for linux/arm64");
    refused(layout.fetch(&registry.name("v2")), "has no `v2` in team/app");

    let hex = layout.manifest()["layers"][1]["digest"].as_str().unwrap()[7..].to_owned();
    layout.sh(&format!("printf x | dd conv=notrunc of=$(find storage -path '*/{hex}/data')"));
    refused(layout.fetch(&registry.name("v1")), &format!("not sha256:{hex}"));
}

#[test]
fn basic_authentication_uses_the_credential_file() {
    let layout = Layout::sample();
    drop(Registry::holding(&layout, &["v1"]));
    let registry = Registry::start(&layout, json!({"auth": basic_auth(&layout)}));
    let (name, host) = (&registry.name("v1"), &registry.host);
    refused(layout.fetch(name), "without credentials; check the name, or run `docker login`");
    layout.sh(&format!(
        "skopeo login --tls-verify=false --authfile config.json -u me -p hunter2 {host}"
    ));
    assert_is_sample(layout.fetch(name).unwrap());
    log_in(
        &layout,
        &format!("http://{host}/v2/"),
        json!({"username": "me", "password": "hunter2"}),
    );
    assert_is_sample(layout.fetch(name).unwrap());

    for (config, words) in [
        (
            json!({"auths": {host: {"username": "me", "password": "hunter3"}}}),
            "with your credentials",
        ),
        (json!({"auths": {host: {"auth": "hunter\n"}}}), "with your credentials"),
        (json!({"auths": {host: "hunter2"}}), "config.json: it is malformed in line 1"),
        (
            json!({"auths": {host: {}}, "credsStore": "absent"}),
            "install `docker-credential-absent`",
        ),
    ] {
        fs::write(layout.path("config.json"), config.to_string()).unwrap();
        assert!(!refused(layout.fetch(name), words).contains("hunter"));
    }
}

#[test]
fn tls_is_verified_and_docker_config_names_the_credentials() {
    if let Ok(name) = env::var("IMAGE") {
        return assert_is_sample(
            fetch(&name.parse().unwrap(), &FetchOptions::from_environment(), drop).unwrap(),
        );
    }
    let layout = Layout::sample();
    drop(Registry::holding(&layout, &["v1"]));
    layout.sh(CERTIFICATE);
    let tls = json!({"certificate": layout.path("cert.pem"), "key": layout.path("key.pem")});
    let registry =
        Registry::start(&layout, json!({"auth": basic_auth(&layout), "http": {"tls": tls}}));
    log_in(&layout, &registry.host, json!({"auth": LOGIN}));
    refused(layout.fetch(&registry.name("v1")), "certificate");
    let proxy = Mock::start(|_| ("502 Bad Gateway".into(), Vec::new()));
    run_again(
        Command::new("env")
            .env("IMAGE", registry.name("v1"))
            .env("DOCKER_CONFIG", layout.path(""))
            .env("SSL_CERT_FILE", layout.path("cert.pem"))
            .env("ALL_PROXY", format!("http://{}", proxy.host)),
    );
}

#[test]
fn token_authentication_trades_credentials_for_a_token() {
    let layout = Layout::sample();
    drop(Registry::holding(&layout, &["v1"]));
    layout.sh(&format!("{CERTIFICATE} && openssl x509 -in cert.pem -outform der -out cert.der"));
    let certificate = STANDARD.encode(fs::read(layout.path("cert.der")).unwrap());
    let claims = json!({"iss": "test", "aud": "test", "exp": 1u64 << 33,
        "access": [{"type": "repository", "name": "team/app", "actions": ["pull"]}]});
    let parts = [json!({"typ": "JWT", "alg": "RS256", "x5c": [certificate]}), claims];
    let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    layout.sh(&format!("printf %s {signed} | openssl dgst -sha256 -sign key.pem -out signature"));
    let signature = URL_SAFE_NO_PAD.encode(fs::read(layout.path("signature")).unwrap());
    let token = format!("{signed}.{signature}");
    let service = Mock::start(move |request| match &request.authorization {
        None => ("200 OK".into(), json!({"access_token": token}).to_string().into()),
        _ if is_logged_in(request) => ("200 OK".into(), json!({"token": token}).to_string().into()),
        Some(echo) => ("401 Unauthorized".into(), echo.clone().into()),
    });
    let auth = json!({"token": {"realm": format!("http://{}/token", service.host),
        "service": "test", "issuer": "test", "rootcertbundle": layout.path("cert.pem")}});
    let registry = Registry::start(&layout, json!({"auth": auth}));

    assert_is_sample(layout.fetch(&registry.name("v1")).unwrap());
    log_in(&layout, &registry.host, json!({"auth": LOGIN}));
    assert_is_sample(layout.fetch(&registry.name("v1")).unwrap());
    let requests = service.requests();
    assert_eq!(Vec::from_iter(requests.iter().map(is_logged_in)), [false, true]);
    assert_eq!(requests[1].path, "/token?service=test&scope=repository%3Ateam%2Fapp%3Apull");

    log_in(&layout, &registry.host, json!({"auth": "c2VjcmV0"}));
    assert!(!refused(layout.fetch(&registry.name("v1")), "with your").contains("c2VjcmV0"));
}

#[test]
fn credential_helpers_and_podmans_file_log_in() {
    if let Ok(name) = env::var("IMAGE") {
        let image = fetch(&name.parse().unwrap(), &FetchOptions::from_environment(), drop);
        return match env::var("REFUSAL") {
            Ok(words) => assert!(!refused(image, &words).contains("hunter")),
            Err(_) => assert_is_sample(image.unwrap()),
        };
    }
    let layout = Layout::sample();
    drop(Registry::holding(&layout, &["v1"]));
    let registry = Registry::start(&layout, json!({"auth": basic_auth(&layout)}));
    let host = &registry.host;
    layout.sh(&format!(
        r#"mkdir bin run .docker; cd bin; printf '#!/bin/sh\n' | tee docker-credential-good > docker-credential-bad
        echo 'test "$1 $(cat)" = "get {host}" && jq -n "{{Username: \"me\", Secret: \"hunter2\"}}"' >> docker-credential-good
        echo 'echo hunter2; exit 1' >> docker-credential-bad; chmod +x *"#
    ));
    let as_user = || {
        let mut command = Command::new("env");
        let path = format!("PATH={}:/usr/bin:/bin", layout.path("bin").display());
        command.env_clear().env("HOME", layout.path("")).env("XDG_RUNTIME_DIR", layout.path("run"));
        command.arg(path).env("IMAGE", registry.name("v1"));
        command
    };
    let configure = |config: Value| {
        fs::write(layout.path(".docker/config.json"), config.to_string()).unwrap();
    };
    configure(json!({"credsStore": "good"}));
    run_again(&mut as_user());
    configure(json!({"credsStore": "bad", "credHelpers": {host: "good"}}));
    run_again(&mut as_user());
    configure(json!({"credsStore": "bad", "credHelpers": {"other.test": "good"}}));
    run_again(as_user().env("REFUSAL", "`docker-credential-bad` gave none"));

    layout.sh(&format!(
        "XDG_RUNTIME_DIR=$PWD/run skopeo login --tls-verify=false -u me -p hunter2 {host}/team"
    ));
    run_again(&mut as_user());
    run_again(as_user().env("DOCKER_CONFIG", "/nowhere").env("REFUSAL", "without credentials"));
}

#[test]
fn an_identity_token_is_traded_by_a_post_that_follows_no_redirect() {
    let layout = Layout::sample();
    let elsewhere = Mock::start(|_| ("200 OK".into(), Vec::new()));
    let redirect = format!("307 Moved\r\nLocation: http://{}/", elsewhere.host);
    let service = Mock::start(move |request| match request.body.rsplit('=').next() {
        Some("a%26b") => ("200 OK".into(), br#"{"access_token": "short"}"#.to_vec()),
        Some("moved") => (redirect.clone(), Vec::new()),
        _ => ("400 Bad Request".into(), request.body.clone().into()),
    });
    let (realm, serve) = (format!("Bearer realm=\"http://{}/\"", service.host), serve(&layout));
    let registry = Mock::start(move |request| match request.authorization.as_deref() {
        Some("Bearer short") => serve(request),
        _ => challenge(&realm),
    });
    let fetch_with = |token: &str| {
        log_in(&layout, &registry.host, json!({"auth": LOGIN, "identitytoken": token}));
        layout.fetch(&format!("{}/app", registry.host))
    };
    assert_is_sample(fetch_with("a&b").unwrap());
    assert_eq!(
        service.requests()[0].body,
        "scope=repository%3Aapp%3Apull&grant_type=refresh_token&client_id=hotcell&refresh_token=a%26b"
    );
    assert!(!refused(fetch_with("hunter2"), "run `docker login` again").contains("hunter"));
    refused(fetch_with("moved"), "answered 307");
    assert!(elsewhere.requests().is_empty());
}

#[test]
fn an_expired_token_is_renewed() {
    let layout = Layout::sample();
    let (issued, used) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let service = Mock::start(move |_| {
        let token = issued.fetch_add(1, Ordering::SeqCst).to_string();
        ("200 OK".into(), json!({"token": token}).to_string().into())
    });
    let (realm, serve) = (format!("Bearer realm=\"http://{}/\"", service.host), serve(&layout));
    let registry = Mock::start(move |request| {
        if request.authorization != Some(format!("Bearer {}", used.load(Ordering::SeqCst))) {
            return challenge(&realm);
        }
        used.fetch_add(1, Ordering::SeqCst);
        serve(request)
    });
    assert_is_sample(layout.fetch(&format!("{}/app", registry.host)).unwrap());
    assert_eq!(service.requests().len(), 5);
}

#[test]
fn credentials_do_not_follow_a_redirect() {
    let layout = Layout::sample();
    let redirect_to = |target: &Mock| {
        let host = target.host.clone();
        let registry = Mock::start(move |request| match is_logged_in(request) {
            true => {
                (format!("307 Moved\r\nLocation: http://{host}/signed{}", request.path), vec![])
            }
            false => challenge("Basic"),
        });
        log_in(&layout, &registry.host, json!({"auth": LOGIN}));
        layout.fetch(&format!("{}/app", registry.host))
    };
    let storage = Mock::start(serve(&layout));
    assert_is_sample(redirect_to(&storage).unwrap());
    assert_eq!(
        Vec::from_iter(storage.requests().into_iter().map(|it| it.authorization)),
        [const { None }; 5]
    );

    // Nor can the other host ask for them.
    let service = Mock::start(|_| ("200 OK".into(), Vec::new()));
    let realm = format!("Bearer realm=\"http://{}/\"", service.host);
    let manifest = serve(&layout);
    let asks = Mock::start(move |request| match request.path.contains("manifests") {
        true => manifest(request),
        false => challenge(&realm),
    });
    refused(redirect_to(&asks), "refuses access");
    assert!(service.requests().is_empty() && !asks.requests().iter().any(is_logged_in));

    let broken = Mock::start(|_| ("500 Oops".into(), Vec::new()));
    assert!(!refused(redirect_to(&broken), "answered 500").contains("signed"));
}

#[test]
fn a_registry_that_misbehaves_gets_a_clear_error() {
    let layout = Layout::sample();
    for (status, body, words) in [
        ("302 Found\r\nLocation: /again", vec![], "redirects too often"),
        ("429 Slow", vec![], "log in, or try again later"),
        ("401 No\r\nWWW-Authenticate: Negotiate", vec![], "neither basic nor token"),
        ("200 OK", vec![b' '; 9 << 20], "the manifest passes the limit"),
        ("200 OK", b"<html>".to_vec(), "the manifest is malformed"),
        ("200 OK", br#"{"fsLayers": []}"#.to_vec(), "schema 1"),
        ("200 OK\r\nContent-Length: 9", vec![], "cannot read the manifest"),
    ] {
        let registry = Mock::start(move |_| (status.into(), body.clone()));
        refused(layout.fetch(&format!("{}/app", registry.host)), words);
    }
    let registry = Mock::start(serve(&layout));
    let liar =
        Mock::start(move |_| (format!("302 Found\r\nLocation: http://{}/", registry.host), vec![]));
    let name = format!("{}/app@{}", liar.host, Digest::sha256(b"other"));
    refused(layout.fetch(&name), "the manifest has the digest");
}
