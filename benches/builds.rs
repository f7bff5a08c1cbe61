//! Compares builds and imports with buildah's, on the same files. `benches/on-own-daemon` starts it.
//!
//! Usage: `builds [ROUNDS]`, as root in namespaces of its own, under `tests/run`.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use hotcell_e2e::internet::Internet;
use hotcell_e2e::{Directory, Instance, Run, noise};
use serde_json::json;

const IMAGES: u64 = 20;
const DOCKERFILE: &str = "FROM web.test/debian
RUN python3 -m venv /venv
COPY native /native
RUN gcc -O2 -shared -fPIC -o /venv/lib/native.so /native/*.c
COPY app /app";
/// Archives the root of the built-in `base`, to be the base image of both tools.
const ARCHIVE_BASE: &str =
    r#"mkdir root; debugfs -R 'rdump / root' "$0" 2> /dev/null; tar -C root -cf layer.tar ."#;

fn main() -> Result<()> {
    let rounds =
        std::env::args().nth(1).map_or(Ok(3), |it| it.parse()).context("usage: builds [ROUNDS]")?;
    let (internet, daemon) = (Internet::around_this_process(), Instance::small("builds", 0, ""));
    internet.up(&daemon);
    let (work, images) = (Directory::empty(), daemon.files("cache/images"));
    let root =
        images.iter().find(|path| path.ends_with("root.ext4")).context("there is no base")?;
    Command::new("sh").args(["-ec", ARCHIVE_BASE]).arg(root).current_dir(work.path()).run().ok();
    let base = std::fs::read(work.at("layer.tar"))?;
    internet.web.publish_image("debian", &[&base], json!({}));
    work.write("policy.json", r#"{"default": [{"type": "insecureAcceptAnything"}]}"#);
    let buildah = |storage: &str, command: &str, arguments: &[&str]| {
        let mut buildah = Command::new("buildah");
        buildah.args([
            "--storage-driver",
            "overlay",
            "--root",
            &work.at(storage),
            "--runroot",
            &work.at("run"),
        ]);
        buildah.args([command, "--signature-policy", &work.at("policy.json")]).args(arguments);
        buildah.env("BUILDAH_ISOLATION", "chroot").env_remove("SSL_CERT_FILE").run().ok();
    };
    let hotcell = |tenant: &hotcell_e2e::Api, arguments: &[&str]| {
        let mut hotcell = daemon.command(&[&["template"], arguments, &["--pool", "0"]].concat());
        hotcell
            .envs(tenant.key.iter().map(|key| ("HOTCELL_KEY", key)))
            .env_remove("SSL_CERT_FILE")
            .run()
            .ok();
    };

    let context = Directory::with(&[("Dockerfile", DOCKERFILE)]);
    for file in 0..20 {
        let functions = (0..20).map(|it| format!("long f{file}_{it}(long n) {{ long s = 0; while (n--) s += n % {it}1; return s; }}\n"));
        context.write(format!("native/{file}.c"), String::from_iter(functions));
    }
    let mut seconds = [const { Vec::new() }; 4];
    for round in 0..rounds {
        // A new tenant and a new storage have nothing cached.
        let (name, path) = (format!("round-{round}"), context.at(""));
        let tenant = daemon.tenant(&name, "admin");
        std::fs::remove_dir_all(daemon.home.join("client")).ok();
        for (version, times) in seconds.chunks_mut(2).enumerate() {
            context.write("app/main.py", format!("print({round}, {version})"));
            times[0].push(time(|| hotcell(&tenant, &["build", "--name", "app", &path])));
            times[1].push(time(|| buildah(&name, "bud", &["--layers", &path])));
        }
    }

    let (tenant, mut bytes) = (daemon.tenant("many", "admin"), Vec::new());
    let of_tenant = |path: &std::path::PathBuf| path.to_string_lossy().contains("/many.");
    for number in 1..=IMAGES {
        let top = Directory::empty();
        top.write("root/opt/own", noise(number, base.len() / 100));
        top.sh("tar -C root -cf layer.tar opt");
        let name = format!("image-{number}");
        internet.web.publish_image(
            &name,
            &[&base, &std::fs::read(top.at("layer.tar"))?],
            json!({}),
        );
        hotcell(&tenant, &["import", &name, &format!("web.test/{name}")]);
        buildah("many", "pull", &[&format!("web.test/{name}")]);
        std::fs::remove_dir_all(internet.web.files.at(&format!("v2/{name}")))?;
        if number == 1 || number == IMAGES {
            let file =
                daemon.files("data/tenants").into_iter().find(of_tenant).context("no files")?;
            let own = file
                .ancestors()
                .filter(|path| of_tenant(&path.into()))
                .last()
                .context("no tenant")?;
            bytes.push([&own.join("templates"), own, &work.path().join("many")].map(disk_bytes));
        }
    }

    let [first, first_of_buildah, again, again_of_buildah] = seconds.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    });
    let growth = |index: usize| json!({ "one_mib": bytes[0][index] / 1048576.0, "ratio": bytes[1][index] / bytes[0][index] });
    let report = json!({
        "first_s": first, "rebuild_s": again, "rebuild_to_first": again / first,
        "buildah": { "first_s": first_of_buildah, "rebuild_s": again_of_buildah, "disk": growth(2) },
        "templates_disk": growth(0), "disk_with_uploads": growth(1),
    });
    println!("{report:#}");
    Ok(())
}

fn time(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// `du` counts a file with several links once.
fn disk_bytes(directory: &Path) -> f64 {
    let listed = Command::new("du").args(["-sB1"]).arg(directory).run().ok().out();
    listed.split('\t').next().and_then(|bytes| bytes.parse().ok()).unwrap_or(f64::NAN)
}
