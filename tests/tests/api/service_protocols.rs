//! What passes the front door of a service, as curl and Node.js see it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::process::Command;

use hotcell_e2e::service::{Visitor, request};
use hotcell_e2e::{Answer, Instance, Run, profile};
use serde_json::json;

use crate::daemon;

/// As gRPC does, it answers each message at once, and ends with trailers.
const HTTP2_SERVER: &str = "require('http2').createServer().on('stream', (stream, headers) => {
    stream.respond({ 'x-te': headers.te, 'x-authority': headers[':authority'] }, { waitForTrailers: true });
    stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-status': '0' })).pipe(stream);
}).listen(8000)";

#[test]
fn a_deploy_of_higher_trust_shuts_out_whoever_had_access() {
    let key = json!({ "tenant": "rising", "scope": "admin", "trust": "internal" });
    let key = daemon().api().post("keys", key).ok();
    let api = daemon().tenant("rising", "admin").with_key(key["key"].as_str().unwrap());
    let mut wanted = request("v1", json!({}));
    (wanted["sandbox"]["trust"], wanted["sandbox"]["read_only"]) = ("semi".into(), true.into());
    let earlier = Visitor::deploy(&api, "web", &wanted);
    wanted["public"] = true.into();
    Visitor::deploy(&api, "web", &wanted);
    (wanted["public"], wanted["sandbox"]["trust"]) = (json!(null), "internal".into());
    Visitor::deploy(&api, "web", &wanted).get("/").ok();
    earlier.get("/").problem(401, "unauthenticated", "token");
    daemon().hotcell(&["tenant", "delete", "rising"]).ok();
}

#[test]
fn a_private_service_needs_its_token_and_never_sees_it() {
    let api = daemon().tenant("private", "admin");
    let mut wanted = request("v1", json!({}));
    let visitor = Visitor::deploy(&api, "web", &wanted);
    let get = |host: &str, target: &str| {
        Answer::to(api.request("GET", target).header("host", host)).unwrap()
    };
    let (refused, absent) =
        (get(&visitor.host, "/v1/status"), get("other--private.localhost", "/"));
    refused.problem(401, "unauthenticated", "token");
    assert_eq!(refused.body, absent.body);

    let by_link = get(&visitor.host, &format!("/a?b=1&hotcell_token={}", visitor.token));
    assert!(by_link.ok()["target"] == "/a?b=1" && !by_link.text().contains(&visitor.token));
    let cookies =
        Vec::from_iter(by_link.headers.get_all("set-cookie").iter().map(|it| it.to_str().unwrap()));
    assert!(cookies[0] == "a=b" && cookies[1].contains(&visitor.token), "{cookies:?}");
    assert_eq!(visitor.get("/v1/tasks?a=1&&b").ok()["target"], "/v1/tasks?a=1&&b");

    let mut socket =
        BufReader::new(UnixStream::connect(daemon().home.join("run/api.sock")).unwrap());
    let Visitor { host, token, .. } = &visitor;
    write!(socket.get_mut(), "GET / HTTP/1.1\r\nhost: {host}\r\nhotcell-token: {token}\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n").unwrap();
    let head =
        Vec::from_iter(socket.by_ref().lines().map(Result::unwrap).take_while(|it| !it.is_empty()));
    assert_eq!(head[0], "HTTP/1.1 101 Switching Protocols");

    wanted["public"] = true.into();
    Visitor::deploy(&api, "web", &wanted);
    api.post("services/web/rollback", json!({})).ok();
    get(host, "/").ok();
    (wanted["public"], wanted["new_token"]) = (false.into(), true.into());
    Visitor::deploy(&api, "web", &wanted).get("/").ok();
    visitor.get("/").problem(401, "unauthenticated", "token");

    // The WebSocket has kept its instance through three deploys, and ends with the service.
    let mut frame = *b"\x81\x02hi";
    socket.get_mut().write_all(&frame).unwrap();
    socket.read_exact(&mut frame).unwrap();
    assert_eq!(&frame, b"\x81\x02hi");
    api.send("DELETE", "services/web", "").ok();
    assert_eq!(socket.read(&mut frame).unwrap(), 0);
    daemon().hotcell(&["tenant", "delete", "private"]).ok();
}

#[test]
fn http2_reaches_either_kind_of_service_with_headers_that_no_client_can_forge() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let server = format!(
        "[server]\nlisten = '127.0.0.1:{port}'\nsandbox_domain = 'cells.test'\ntls = {{ certificate = 'cert.pem', private_key = 'key.pem' }}"
    );
    let instance = Instance::small("front-door", 0, &server);
    let make = "req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key.pem -out cert.pem -addext subjectAltName=DNS:*.cells.test";
    Command::new("openssl").args(make.split(' ')).current_dir(&instance.home).run().ok();
    instance.up();
    let curl = |host: &str, options: &[&str]| {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--noproxy",
            "*",
            "--cacert",
            "cert.pem",
            "--connect-to",
            &format!("::127.0.0.1:{port}"),
        ]);
        curl.args(options)
            .arg(format!("https://{host}:{port}/"))
            .current_dir(&instance.home)
            .run()
            .ok()
    };
    let (api, mut web) = (instance.api(), request("v1", json!({})));
    web["public"] = true.into();
    let host = Visitor::deploy(&api, "web", &web).host;

    let forged = [
        "Forwarded: for=6.6.6.6",
        "X-Forwarded-For: 6.6.6.6",
        "X_Forwarded_Host: 6.6.6.6",
        "X-Real-IP: 6.6.6.6",
        "Cookie: a=1",
        "Cookie: b=2",
    ];
    let options = Vec::from_iter(forged.iter().flat_map(|it| ["--header", it]).chain([
        "--data",
        "sent",
        "--write-out",
        "%{stderr}%{http_version}",
    ]));
    let answer = curl(&host, &options);
    assert!(
        answer.err() == "2" && !answer.out().contains("6.6.6.6"),
        "{}{}",
        answer.out(),
        answer.err()
    );
    let (seen, authority) = (answer.json(), format!("{host}:{port}"));
    let headers = ["forwarded", "x-forwarded-for", "x-forwarded-proto", "host", "cookie"]
        .map(|it| &seen["headers"][it]);
    let forwarded = format!("for=127.0.0.1;host=\"{authority}\";proto=https");
    assert_eq!(
        json!([headers, seen["body"]]),
        json!([[forwarded, "127.0.0.1", "https", authority, "a=1; b=2"], "sent"])
    );
    let status = ["--output", "/dev/null", "--write-out", "%{http_version} %{http_code}"];
    assert_eq!(curl(&host, &[&status[..], &["--http1.1"]].concat()).out(), "1.1 200");
    assert_eq!(curl("api.cells.test", &status).out(), "1.1 307");
    assert_eq!(
        curl(&host, &[&status[..], &["--header", "Host: api.cells.test"]].concat()).out(),
        "2 421"
    );

    let grpc = json!({ "command": ["node", "-e", HTTP2_SERVER], "port": 8000, "http2": true, "public": true, "ready_timeout_ms": 300_000 });
    let host = Visitor::deploy(&api, "grpc", &profile::in_request(grpc)).host;
    let answer = curl(&host, &["--include", "--header", "TE: trailers", "--data", "message"]).out();
    for part in [
        "HTTP/2 200",
        "x-te: trailers",
        &format!("x-authority: {host}:{port}"),
        "message",
        "grpc-status: 0",
    ] {
        assert!(answer.contains(part), "{part}: {answer}");
    }
}
