//! The HTTP API, with curl as the client.

use std::process::Command;

use hotcell_e2e::{Directory, Run, changes, digest, profile};
use serde_json::{Value, json};

use crate::daemon;

/// The status and the body.
fn request(route: &str, options: &[&str]) -> (u16, String) {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--write-out", "%{http_code}", "--unix-socket"]);
    curl.arg(daemon().home.join("run/api.sock")).args(options);
    let mut body = curl.arg(format!("http://localhost/v1/{route}")).run().out();
    (body.split_off(body.len() - 3).parse().unwrap(), body)
}

#[track_caller]
fn answer(status: u16, route: &str, options: &[&str]) -> Value {
    let (found, body) = request(route, options);
    assert_eq!(found, status, "{body}");
    serde_json::from_str(&body).unwrap()
}

#[test]
fn a_task_runs_without_a_client_attached() {
    let task =
        profile::in_request(json!({ "command": { "argv": ["tee", "file"], "stdin": true } }))
            .to_string();
    let id = answer(202, "tasks", &["--data", &task])["task"].as_str().unwrap().to_owned();
    assert_eq!(request(&format!("tasks/{id}/stdin?end=true"), &["--data", "text"]).0, 204);
    let finished = answer(200, &format!("tasks/{id}?wait_ms=300000"), &[]);
    assert_eq!(changes(&finished), ["added file"]);
    for route in [format!("tasks/{id}/logs/stdout"), format!("blobs/{}", digest("text"))] {
        assert_eq!(request(&route, &[]), (200, "text".into()));
    }
    assert_eq!(answer(409, &format!("tasks/{id}/stdin"), &["--data", "late"])["code"], "conflict");
}

#[test]
fn bad_requests_get_a_problem_that_names_the_fault() {
    let scratch = Directory::empty();
    scratch.write("large", vec![b' '; 5 << 20]);
    let large = format!("@{}", scratch.at("large"));
    let task_of =
        |argv: &[&str]| profile::in_request(json!({ "command": { "argv": argv } })).to_string();
    for (route, body, status, named) in [
        ("tasks", "{", 400, "EOF"),
        ("tasks", &task_of(&[]), 400, "argv"),
        ("tasks", &task_of(&["a\0"]), 400, "NUL"),
        ("tasks", r#"{"command": {"argv": ["a"]}, "sandbox": {"bse": 1}}"#, 400, "sandbox.bse"),
        ("sandboxes", r#"{"sandbox": []}"#, 400, "body.sandbox must be an object"),
        ("tasks", &large, 413, "limit of 4194304 bytes"),
        ("objects", "hcpack1\n\x01", 400, "cut short"),
        ("objects/missing", r#"{"digests": ["x"]}"#, 400, "digests[0]"),
        ("status", "", 405, "method"),
        ("nothing", "", 404, "route"),
    ] {
        let problem = answer(status, route, &["--data-binary", body]);
        assert!(problem["detail"].as_str().unwrap().contains(named), "{problem}");
        assert!(problem["status"] == status && problem["code"].is_string(), "{problem}");
    }
}
