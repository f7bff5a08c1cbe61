//! Sandboxes in containers.

use hotcell_e2e::{Answer, Directory, Run, Running, changes, text};

use crate::{BOTH, DAEMON, under};

#[test]
fn commands_files_terminals_diffs_and_resets_work() {
    for profile in BOTH {
        let repository = Directory::with(&[("a", "a\n")]);
        let id = DAEMON.sandbox(&repository, &under(profile, &[]));
        let exec = |options: &[&str], script: &str| DAEMON.exec(&id, options, script).run();
        let diff = || changes(&DAEMON.hotcell(&["sandbox", "diff", &id, "--json"]).ok().json());
        exec(&[], "echo b >> a; setsid sleep 777 > /dev/null 2>&1 &").ok();
        exec(&["--timeout", "2s"], "setsid sleep 888 & sleep 100").exits(124);
        assert_eq!(exec(&[], "pgrep -a -x sleep | cut -d' ' -f3").ok().out(), "777\n", "{profile}");
        assert_eq!(exec(&["--tty"], "test -t 0 && echo terminal").ok().out(), "terminal\r\n");
        DAEMON.api().send("PUT", &format!("sandboxes/{id}/files?path=sent"), "sent").ok();
        assert_eq!(diff(), ["modified a", "added sent"]);
        assert_eq!(exec(&[], "cat sent").ok().out(), "sent");

        let waiting = Running::until_ready(&mut DAEMON.exec(&id, &[], "echo ready; sleep 100"));
        DAEMON.hotcell(&["sandbox", "reset", &id]).ok();
        waiting.finish().refuses(&["the sandbox was reset"]);
        assert_eq!(exec(&[], "pgrep -x sleep; echo > last; ls").ok().out(), "a\nlast\n");
        DAEMON.hotcell(&["sandbox", "stop", &id]).ok();
        assert_eq!(diff(), ["added last"]);
    }
}

#[test]
fn diffs_are_taken_while_programs_start_without_pause() {
    let id = DAEMON.sandbox(&Directory::empty(), &under("container", &[]));
    DAEMON
        .exec(&id, &[], "for n in 1 2 3; do (while :; do /bin/true; done) > /dev/null 2>&1 & done")
        .run()
        .ok();
    for _ in 0..40 {
        DAEMON.hotcell(&["sandbox", "diff", &id]).ok();
    }
    DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn no_file_request_reaches_the_agents_socket() {
    for profile in BOTH {
        let id = DAEMON.sandbox(&Directory::empty(), &under(profile, &[]));
        let put =
            |query: &str| DAEMON.api().send("PUT", &format!("sandboxes/{id}/files?{query}"), "x");
        put("user=root&path=/etc/new").ok();
        put("user=root&path=/run/hotcell/new").problem(403, "file_denied", "");
        put("user=131071&path=/run/hotcell/new").problem(400, "invalid_request", "ids are below");
        DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
    }
}

#[test]
fn a_templates_service_runs_and_its_port_can_be_exposed_but_a_build_step_needs_a_microvm() {
    let service = "parent = 'base'\nstart = 'exec python3 -m http.server -d /etc 8000'\nready = { port = 8000 }";
    let files = Directory::with(&[
        ("web.toml", service),
        ("steps.toml", "parent = 'base'\n[[steps]]\nrun = 'true'"),
    ]);
    DAEMON
        .hotcell(&["template", "build", "--name", "steps", &files.at("steps.toml")])
        .refuses(&["microvm"]);
    DAEMON.hotcell(&["template", "build", "--name", "web", &files.at("web.toml")]).ok();
    for profile in BOTH {
        let id = DAEMON.sandbox(&files, &under(profile, &["--template", "web"]));
        let token =
            DAEMON.hotcell(&["sandbox", "expose", &id, "8000", "--json"]).ok().json()["token"]
                .clone();
        let request = DAEMON
            .api()
            .request("GET", "/debian_version")
            .header("host", format!("8000-{id}.localhost"));
        assert!(
            Answer::to(request.header("hotcell-token", text(&token)))
                .unwrap()
                .text()
                .starts_with("12.")
        );
        DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
    }
}

#[test]
fn docker_is_refused_before_its_template_is_made() {
    let options = under("container", &["--template", "docker"]);
    DAEMON.sh(&Directory::empty(), &options, "true").refuses(&["Docker needs a microVM"]);
}

#[test]
fn what_needs_a_snapshot_is_refused() {
    for profile in BOTH {
        let (empty, words) = (Directory::empty(), ["has no snapshots", "--profile microvm"]);
        let id = DAEMON.sandbox(&empty, &under(profile, &[]));
        for command in [&["fork", &id][..], &["checkpoint", &id, "one"]] {
            DAEMON.hotcell(&[&["sandbox"], command].concat()).refuses(&words);
        }
        DAEMON.exec(&id, &[], "true").run().ok();
        DAEMON.hotcell(&["sandbox", "rm", &id]).ok();
    }
}
