//! The API over TCP.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use hotcell_e2e::{Directory, Instance, Run, eventually};
use serde_json::{Value, json};

#[test]
fn tcp_has_tls_and_no_route_without_a_key() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let instance = Instance::new("tls", "[server]\nlisten = '0.0.0.0:7070'");
    instance.hotcell(&["up"]).refuses(&["in the clear", "server.tls"]);
    let server = format!(
        "[log]\nlevel = 'debug'\n[server]\nlisten = '127.0.0.1:{port}'\ntls = {{ certificate = 'cert.pem', private_key = 'key.pem' }}"
    );
    fs::write(instance.home.join("config.toml"), Instance::small_config(0, &server)).unwrap();
    instance.hotcell(&["up"]).refuses(&["server.tls", "cert.pem"]);
    let make = "req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1";
    Command::new("openssl").args(make.split(' ')).current_dir(&instance.home).run().ok();
    instance.up();

    let (url, certificate) = (format!("https://127.0.0.1:{port}"), instance.home.join("cert.pem"));
    let paths = instance.api().get("openapi.json").ok()["paths"].take();
    for method in ["get", "post", "put", "patch", "delete"] {
        let paths =
            paths.as_object().unwrap().iter().filter(|(_, item)| item.get(method).is_some());
        let urls: Vec<_> =
            paths.map(|(path, _)| format!("{url}{}", path.replace(['{', '}'], ""))).collect();
        let mut curl = Command::new("curl");
        let answers = curl
            .args(["--silent", "--request", &method.to_uppercase(), "--cacert"])
            .arg(&certificate)
            .args(&urls)
            .run()
            .ok()
            .out();
        assert_eq!(
            answers.matches(r#""status":401,"code":"unauthenticated""#).count(),
            urls.len(),
            "{answers}"
        );
    }

    let api = instance.tenant("remote", "admin");
    let key = api.key.as_deref().unwrap();
    let repository = Directory::empty();
    let mut run = instance.script(&repository, &[], "echo over tls");
    assert_eq!(
        run.env("HOTCELL_URL", &url)
            .env("HOTCELL_KEY", key)
            .env("HOTCELL_CA", &certificate)
            .run()
            .ok()
            .out(),
        "over tls\n"
    );
    instance
        .command(&["tasks"])
        .env("HOTCELL_URL", &url)
        .env("HOTCELL_KEY", key)
        .run()
        .refuses(&["HOTCELL_CA"]);

    // Wherever a client puts its key, the log does not get it.
    for route in [key.to_owned(), format!("tasks/{key}?key={key}")] {
        assert_eq!(api.get(&route).status, 404);
    }
    api.post("keys", json!({ "description": key })).ok();
    api.post("tasks", json!({ "command": { "argv": [key], "user": key } })).ok();
    instance.await_quiet();
    let log = instance.log();
    let lines: Vec<Value> =
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert!(
        lines.iter().any(|line| line["route"] == "/v1/tasks/{task}" && line["tenant"] == "remote"),
        "{log}"
    );
    assert!(!log.contains(&key[4..]));

    // A renewal writes one file, and then the other.
    let renewed = Directory::with(&[("old.pem", &fs::read_to_string(&certificate).unwrap())]);
    Command::new("openssl").args(make.split(' ')).current_dir(renewed.at("")).run().ok();
    let trusts = |file| {
        Command::new("curl").args(["--silent", "--cacert", &renewed.at(file), &url]).run().status
            == 0
    };
    fs::copy(renewed.at("cert.pem"), &certificate).unwrap();
    eventually("it has seen half a renewal", || {
        instance.log().contains("are no pair").then_some(())
    });
    assert!(trusts("old.pem") && !trusts("cert.pem"));
    fs::copy(renewed.at("key.pem"), instance.home.join("key.pem")).unwrap();
    eventually("it uses the new certificate", || trusts("cert.pem").then_some(()));

    let deploy = [
        "service",
        "deploy",
        "web",
        "--template",
        "base",
        "--port",
        "8000",
        "--public",
        "--",
        "python3",
        "-m",
        "http.server",
    ];
    assert_eq!(
        instance.hotcell(&deploy).ok().out(),
        format!("https://web--default.localhost:{port}/\n")
    );
}
