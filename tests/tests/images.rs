//! `template import`, from a real registry to a running guest. It runs on the machine itself; the
//! tests of `orchestrator/image` have the corners of the formats.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};

use hotcell_e2e::{Directory, Instance, Run, changes, eventually};
use serde_json::json;

struct Registry(Child);

impl Drop for Registry {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// It has no shell and no C library: one static program, under its own name alone.
const MAKE_IMAGES: &str = r#"
    set -e
    mkdir -p lower/bin lower/etc lower/gone upper/gone climb
    cp "$(command -v busybox)" lower/bin/; touch lower/gone/file upper/gone/.wh.file
    echo app:x:1000:77::/home/app:/none > lower/etc/passwd; echo staff:x:50: > lower/etc/group
    umoci init --layout oci; umoci new --image oci:v1
    for layer in lower upper; do tar -C $layer --owner 0 --group 0 -cf layer.tar .; umoci raw add-layer --image oci:v1 layer.tar; done
    umoci config --image oci:v1 --architecture amd64 --config.env PATH=/bin --config.env A=image --config.user app:staff --config.workingdir /srv
    umoci config --image oci:v1 --tag arm --architecture arm64
    tar -C climb -P -cf layer.tar ../upper; umoci raw add-layer --image oci:v1 --tag climbs layer.tar
    truncate -s 600M climb/zeros; tar -C climb -cf layer.tar zeros; umoci raw add-layer --image oci:v1 --tag bomb layer.tar
    skopeo --insecure-policy copy oci:oci:v1 docker-archive:saved.tar:app:v1
"#;

#[test]
fn an_image_comes_from_every_source_and_a_bad_one_changes_nothing() {
    let config = "[host]\nprofiles = ['container']\n[quotas]\nstored = '500 MiB'";
    let instance = Instance::start("sources", &Instance::offline_config(0, config));
    let work = Directory::empty();
    work.sh(MAKE_IMAGES);
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    work.write(
        "registry.yml",
        json!({ "version": "0.1", "storage": { "inmemory": {} }, "http": { "addr": address } })
            .to_string(),
    );
    let log = File::create(work.at("registry.log")).unwrap();
    let _registry = Registry(
        Command::new("docker-registry")
            .args(["serve", &work.at("registry.yml")])
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap(),
    );
    eventually("the registry listens", || TcpStream::connect(&address).ok());
    work.sh(&format!("skopeo --insecure-policy copy --dest-tls-verify=false --dest-compress-format zstd oci:oci:v1 docker://{address}/app:v1"));

    let import = |source: &str| {
        instance
            .command(&["template", "import", "--json", "app", source])
            .current_dir(work.path())
            .run()
    };
    let imported = import(&format!("{address}/app:v1")).ok().json();
    assert_eq!(imported["settings"]["image_directory"], "/srv");
    for source in ["oci:oci:v1", "docker-archive:saved.tar"] {
        assert_eq!(import(source).ok().json()["digest"], imported["digest"]);
    }
    // The first mirror lacks the image, and the registry itself is never asked.
    let mirrors = format!("localhost:1={address}/absent,localhost:1={address}");
    let mirrored = ["template", "import", "--json", "app", "localhost:1/app:v1"];
    let mirrored = instance.command(&mirrored).env("HOTCELL_REGISTRY_MIRRORS", mirrors).run();
    assert_eq!(mirrored.ok().says("skipping the mirror").json()["digest"], imported["digest"]);
    import("oci:oci:arm").refuses(&["arm64"]);
    import("oci:oci:climbs").refuses(&["layer 3", "../upper"]);
    import("oci:oci:bomb").refuses(&["layer 3", "limit"]);
    for blob in fs::read_dir(work.at("oci/blobs/sha256"))
        .unwrap()
        .map(|blob| blob.unwrap().path())
        .filter(|blob| blob.metadata().unwrap().len() > 100_000)
    {
        fs::write(&blob, fs::read(&blob).unwrap().iter().map(|byte| byte ^ 1).collect::<Vec<_>>())
            .unwrap();
    }
    import("oci:oci:v1").refuses(&["digest"]);
    assert_eq!(
        instance.hotcell(&["template", "list", "--json"]).ok().json().as_array().unwrap().len(),
        3
    );
    assert_runs(&instance, &["--profile", "container", "--trust", "internal"]);
}

fn assert_runs(instance: &Instance, options: &[&str]) {
    let repository = Directory::with(&[("file", "")]);
    let start = ["run", "--json", "--repo", &repository.at(""), "--template", "app"];
    let run = |argv: &[&str]| instance.hotcell(&[&start, options, &["--"], argv].concat());
    run(&["sh"]).exits(127);
    let result = run(&[
        "busybox",
        "sh",
        "-c",
        "echo $A $PWD $(busybox id) $(busybox ls /gone); echo new > /workspace/file",
    ])
    .ok()
    .json();
    assert_eq!(
        (&result["stdout"], changes(&result)),
        (
            &json!("image /workspace uid=1000(app) gid=50(staff) groups=50(staff)\n"),
            vec!["modified file".into()]
        )
    );
}

#[test]
fn an_image_without_a_shell_runs_and_its_pause_outlives_the_machine() {
    let (work, instance) =
        (Directory::empty(), Instance::new("images", &Instance::offline_config(0, "")));
    work.sh(MAKE_IMAGES);
    instance.hotcell(&["up", "--emulate"]).ok();
    let import = ["template", "import", "--pool", "0", "app", "oci:oci:v1"];
    instance.command(&import).current_dir(work.path()).run().ok();
    assert_runs(&instance, &[]);

    let id = instance.sandbox(&Directory::empty(), &["--template", "app"]);
    let exec = |options: &[&str], script| {
        instance.hotcell(
            &[&["sandbox", "exec", &id], options, &["--", "busybox", "sh", "-c", script]].concat(),
        )
    };
    let command = exec(
        &["-d"],
        "word=remembered; until [ -e /tmp/go ]; do busybox sleep 1; done; echo $word",
    )
    .ok()
    .out();
    instance.hotcell(&["sandbox", "pause", &id]).ok();
    instance.kill_daemon();
    instance.hotcell(&["up", "--emulate"]).ok();
    instance.hotcell(&["sandbox", "resume", &id]).ok();
    exec(&[], ": > /tmp/go").ok();
    assert_eq!(
        instance.hotcell(&["sandbox", "attach", &id, command.trim()]).ok().out(),
        "remembered\n"
    );
    instance
        .hotcell(&[
            "run",
            "--repo",
            &Directory::empty().at(""),
            "--template",
            "app",
            "--",
            "busybox",
            "true",
        ])
        .ok();
}
