//! `sandbox expose`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;

use hotcell_e2e::{Answer, Directory, Run, Running, noise, text};
use rustix::process::Signal;

use crate::{daemon, sandbox};

#[test]
fn http_websocket_and_tcp_reach_a_loopback_listener() {
    let id = daemon()
        .sandbox(&Directory::with(&[("echo.pl", include_str!("echo.pl"))]), &["--resume-on-use"]);
    let _server = Running::until_ready(&mut daemon().exec(&id, &[], "exec perl echo.pl"));
    let host = format!("8000-{id}.localhost");
    let get = |host: &str, target: &str, headers: &[(&str, &str)]| {
        let request = daemon().api().request("GET", target).header("host", host);
        Answer::to(
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)),
        )
        .unwrap()
    };
    get(&host, "/v1/status", &[]).problem(401, "unauthenticated", "token");
    let exposure = sandbox(daemon(), &["expose", &id, "8000"]);
    let token = text(&exposure["token"]);
    assert_eq!(exposure["url"], format!("http://{host}/?hotcell_token={token}"));
    for (host, token) in [(host.clone(), "wrong"), (format!("8001-{id}.localhost"), &token)] {
        get(&host, "/", &[("hotcell-token", token)]).problem(401, "unauthenticated", "token");
    }

    let by_link =
        get(&host, &format!("/path?a=1&hotcell_token={token}"), &[("authorization", "the app's")]);
    assert!(
        by_link.text().starts_with("GET /path?a=1 HTTP/1.1")
            && by_link.text().contains("the app's"),
        "{by_link:?}"
    );
    let cookies: Vec<_> = by_link
        .headers
        .get_all("set-cookie")
        .iter()
        .map(|cookie| cookie.to_str().unwrap())
        .collect();
    assert_eq!(
        cookies,
        [
            "a=b; Path=/".to_owned(),
            format!("hotcell_token={token}; Path=/; HttpOnly; SameSite=Lax")
        ]
    );
    let navigation =
        get(&host, &format!("/a?hotcell_token={token}"), &[("sec-fetch-mode", "navigate")]);
    assert!(navigation.status == 303 && navigation.headers["location"] == "/a", "{navigation:?}");
    let foreign =
        [("cookie", &*format!("hotcell_token={token}")), ("origin", "http://80-other.localhost")];
    get(&host, "/", &foreign).problem(401, "unauthenticated", "token");
    sandbox(daemon(), &["pause", &id]);
    let by_cookie = get(&host, "/", &[("cookie", &format!("hotcell_token={token}; a=b"))]);
    assert!(by_cookie.text().contains("cookie: a=b\r\n"), "{by_cookie:?}");
    assert!([by_link, by_cookie].iter().all(|answer| !answer.text().contains(&token)));

    let mut socket =
        BufReader::new(UnixStream::connect(daemon().home.join("run/api.sock")).unwrap());
    write!(socket.get_mut(), "GET / HTTP/1.1\r\nhost: {host}\r\nhotcell-token: {token}\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n").unwrap();
    let head: Vec<_> =
        socket.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], "HTTP/1.1 101 Switching Protocols");
    let mut frame = *b"\x81\x02hi";
    socket.get_mut().write_all(&frame).unwrap();
    socket.read_exact(&mut frame).unwrap();
    assert_eq!(&frame, b"\x81\x02hi");
    daemon().hotcell(&["sandbox", "expose", &id, "8000", "--close"]).ok();
    assert_eq!(socket.read(&mut frame).unwrap(), 0);
    get(&host, "/", &[("hotcell-token", &token)]).problem(401, "unauthenticated", "token");
    for port in ["8000", "9"] {
        assert!(sandbox(daemon(), &["expose", &id, port, "--public"])["token"].is_null());
    }
    assert_eq!(get(&host, "/", &[]).status, 200);
    get(&format!("9-{id}.localhost"), "/", &[]).problem(502, "port_closed", "port 9");

    // Plain TCP, in both directions at once, and half closed.
    let mut forwarder =
        Running::start(&mut daemon().command(&["sandbox", "expose", &id, "8000", "--listen", "0"]));
    let (mut stream, sent, mut echoed) =
        (TcpStream::connect(forwarder.line()).unwrap(), noise(1, 2 << 20), Vec::new());
    let mut writer = stream.try_clone().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            writer.write_all(&sent).and_then(|()| writer.shutdown(Shutdown::Write)).unwrap()
        });
        stream.read_to_end(&mut echoed).unwrap();
    });
    assert!(echoed == sent);
    forwarder.signal(Signal::TERM);
    forwarder.finish();

    // None of this has given the guest a way out.
    let mut connect = daemon().exec(&id, &[], "bash -c ': <> /dev/tcp/198.18.0.1/80'");
    connect.run().exits(1).says("Connection refused");
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}
