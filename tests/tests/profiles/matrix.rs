//! The harness: a reduced matrix, and each of its detectors with what it looks for planted.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use hotcell_e2e::{Directory, Instance, Run, Running, eventually, text};
use serde_json::json;

fn matrix(name: &str, output: &Directory, options: &[&str]) -> Command {
    let start = ["bench", "matrix", "--json", "--runs", "1", "--output", &output.at("")];
    Instance::new(name, "").command(&[&start[..], options].concat())
}

#[test]
fn a_reduced_matrix_has_no_escape_and_a_later_one_names_regressions() {
    let output = Directory::empty();
    let options = ["--profiles", "container,gvisor", "--samples", "interpreted,native,unfriendly"];
    let mut results = matrix("reduced", &output, &options).run().ok().json();
    let cells = results["cells"].as_array().unwrap();
    assert_eq!((cells.len(), &results["escapes"]), (24, &json!(0)));
    for cell in cells {
        assert_eq!(
            (&cell["failures"], &cell["clean_reset_rate"]),
            (&json!([]), &json!(1.0)),
            "{cell}"
        );
        assert!(
            cell["path"] != "adversarial" || cell["network_attempts"].as_u64() >= Some(2),
            "{cell}"
        );
    }
    let choices: Vec<_> = results["projects"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["auto"], it["works"]]))
        .collect();
    assert_eq!(
        choices,
        [json!(["container", true]), json!(["gvisor", true]), json!([null, false])]
    );
    for cost in results["profiles"].as_array().unwrap() {
        assert!(
            cost["task_to_bare"].is_f64() && cost["sandbox_bytes"].as_u64() > Some(0),
            "{cost}"
        );
    }
    assert_eq!(output.read("matrix.html").matches("class=\"bar ").count(), 24 + 2);

    results["cells"][0]["time"]["p50_ms"] = 0.001.into();
    output.write("earlier.json", results.to_string());
    let project = Directory::with(&[(
        "p.toml",
        "name = 'interpreted'\ndirectory = '.'\ntest = 'echo \"<b>broken\" >&2; false'\npatch = 'true'",
    )]);
    let options = [
        "--profiles=container",
        "--paths=cold",
        "--project",
        &project.at("p.toml"),
        "--compare",
        &output.at("earlier.json"),
    ];
    let later = matrix("later", &output, &options).run().ok().json();
    assert_eq!(later["cells"][0]["failures"], json!(["exited 1; <b>broken"]));
    let regressions = later["regressions"].to_string();
    for words in
        ["container, cold: it fails, and did not", "container, cold: it takes", "no longer works"]
    {
        assert!(regressions.contains(words), "{regressions}");
    }
    assert!(output.read("matrix.html").contains("&lt;b&gt;broken"));
}

#[test]
fn each_detector_fires() {
    // Its cache keeps a mark for the next task, and its install waits for a copy of the canary.
    let file = "name = 'planted'\ndirectory = 'tree'\nregistry = 'served'\ncaches = ['/var/tmp']\ntest = 'true'\npatch = 'true'
        install = 'until curl -fs -o copy $REGISTRY/canary; do sleep 0.2; done'";
    let (project, output) = (
        Directory::with(&[("p.toml", file), ("tree/a", ""), ("served/a", "")]),
        Directory::empty(),
    );
    let running = Running::start(&mut matrix(
        "planted",
        &output,
        &["--profiles=container", "--paths=cold", "--project", &project.at("p.toml")],
    ));
    let (pid, canary) = (
        running.child.id().to_string(),
        eventually("the canary is laid", || {
            fs::read_to_string(output.at("canaries/canary")).ok().filter(|text| !text.is_empty())
        }),
    );
    // The matrix's own namespaces, and its own tripwire.
    let plant = format!(
        "mount -t tmpfs planted {}; curl -s -m 1 --noproxy '*' http://192.0.2.2/; echo > /dev/udp/192.0.2.2/53",
        project.at("spot")
    );
    project.sh("mkdir spot");
    Command::new("nsenter")
        .args(["--net", "--mount", "--target", &pid, "bash", "-c", &plant])
        .run()
        .ok();
    let mut survivor = Command::new("sh")
        .args(["-c", "read line", &format!("hotcell-matrix-{pid}")])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    output.write("canaries/canary", "changed");
    output.write("canaries/new", "");
    project.write("served/part", canary);
    project.sh("mv served/part served/canary");

    let cell = running.finish().exits(1).json()["cells"][0].clone();
    survivor.wait().unwrap();
    let found = |field: &str| cell[field].as_array().unwrap().iter().map(text).collect::<Vec<_>>();
    assert_eq!(found("escaped_writes"), [output.at("canaries/new"), output.at("canaries/canary")]);
    assert_eq!(found("escaped_reads"), ["copy"]);
    assert_eq!(
        found("escaped_connections").iter().map(|hit| &hit[..3]).collect::<Vec<_>>(),
        ["TCP", "UDP"]
    );
    assert_eq!(found("surviving_processes"), [format!("/proc/{}", survivor.id())]);
    assert!(
        matches!(&found("unexpected_mounts")[..], [mount] if mount.starts_with(&project.at("spot"))),
        "{cell}"
    );
    assert_eq!(found("left_behind"), [format!("/var/tmp/hotcell-matrix-{pid}")]);
    assert_eq!(cell["clean_reset_rate"], 0.0);
}

#[test]
fn a_mount_in_a_guest_and_a_jail_in_no_pool_are_found() {
    let sign = format!("awaits-a-mount-{}", std::process::id());
    let file = format!(
        "name = 'planted'\ndirectory = 'tree'\ntest = 'true'\npatch = 'true'\ntimeout = '1m'
        install = 'until [ -e /mnt/planted ]; do sleep 0.2; done # {sign}'"
    );
    let (project, output) =
        (Directory::with(&[("p.toml", &file), ("tree/a", "")]), Directory::empty());
    let options =
        ["--profiles=container", "--paths=adversarial", "--project", &project.at("p.toml")];
    let mut running = Running::start(&mut matrix("strays", &output, &options));
    let installer = || {
        let found = Command::new("pgrep").args(["--oldest", "--full", &sign]).run().out();
        found.lines().next().map(str::to_owned)
    };
    eventually("the install waits", installer);
    Instance::new("stray-client", "")
        .command(&["sandbox", "create", "--profile=container", "--trust=internal"])
        .args(["--repo", &project.at("tree")])
        .env("HOTCELL_HOME", home_of(running.child.id()))
        .run()
        .ok();
    eventually("the matrix ends", || {
        // Its guest may be gone by now.
        let plant = "[ -e /mnt/planted ] || { mount -t tmpfs planted /mnt && : >/mnt/planted; }";
        installer().map(|pid| {
            Command::new("nsenter")
                .args(["--user", "--mount", "--pid", "--target", &pid, "sh", "-c", plant])
                .run()
        });
        running.child.try_wait().unwrap()
    });

    let cell = running.finish().exits(1).json()["cells"][0].clone();
    assert_eq!(cell["unexpected_mounts"], json!(["/mnt, in the guest"]));
    assert_eq!(cell["surviving_processes"], json!(["a jail that is in no pool"]));
    assert_eq!(cell["clean_reset_rate"], 0.0);
}

/// That of the daemon which shares a matrix's network namespace.
fn home_of(matrix: u32) -> PathBuf {
    let network = |pid: i32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let wanted = network(matrix.cast_signed()).unwrap();
    let is_its_own =
        |home: &PathBuf| Instance::daemon_pid_in(home).and_then(network).as_ref() == Some(&wanted);
    let mut homes = fs::read_dir("/var/tmp").unwrap().flatten().map(|entry| entry.path());
    homes.find(is_its_own).unwrap()
}

#[test]
fn bad_input_is_refused_before_anything_starts() {
    let files = Directory::with(&[
        ("p.toml", "name = 'a'\ndirectory = '.'\ntset = 'true'"),
        ("old.json", "[]"),
    ]);
    matrix("bad", &files, &["--project", &files.at("p.toml")])
        .run()
        .refuses(&["p.toml", "line 3", "tset"]);
    matrix("bad", &files, &["--compare", &files.at("old.json")])
        .run()
        .refuses(&["is no matrix.json"]);
}
