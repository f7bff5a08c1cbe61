use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hotcell_e2e::{Directory, Instance, Run, eventually, signal};
use rustix::process::Signal;

/// MD5, because vector instructions are slow to emulate.
fn hashes(files: &[PathBuf]) -> String {
    Command::new("md5sum").args(files).run().ok().out()
}

/// Returns where the task's VM came from.
#[track_caller]
fn assert_clock_is_right(instance: &Instance) -> String {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    let before = now();
    let result = instance.result(&Directory::empty(), &[], "date +%s.%N", 0);
    let guest: f64 = result["stdout"].as_str().unwrap().trim().parse().unwrap();
    assert!(
        before - 1.0 < guest && guest < now() + 1.0,
        "{guest} is not between {before} and {}",
        now()
    );
    result["start"].as_str().unwrap().to_owned()
}

#[test]
fn twenty_clones_leave_their_snapshot_as_it_was() {
    let instance = Instance::start("clones", &Instance::small_config(0, ""));
    assert_eq!(instance.files("cache/snapshots"), [] as [PathBuf; 0]);
    let repository = Directory::empty();
    instance.sh(&repository, &[], "true").ok();
    let mut shared = instance.files("cache/snapshots");
    assert_eq!(shared.len(), 4);
    shared.extend(
        instance.files("cache/images").into_iter().filter(|path| path.ends_with("root.ext4")),
    );
    let before = hashes(&shared);

    std::thread::scope(|scope| {
        for clone in 0..20 {
            let (instance, repository) = (&instance, &repository);
            scope.spawn(move || {
                let script = format!(
                    "echo {clone} | tee /marker-{clone} > marker-{clone}; sync; echo 3 > /proc/sys/vm/drop_caches
                    cat /marker-* marker-* /sys/fs/ext4/vd[ab]/errors_count"
                );
                let run = instance.sh(repository, &["--user", "root"], &script).ok();
                assert_eq!(run.out(), format!("{clone}\n{clone}\n0\n0\n"));
            });
        }
    });
    assert_eq!(hashes(&shared), before);
    // By now the snapshot is old.
    assert_eq!(assert_clock_is_right(&instance), "restore");
}

#[test]
fn the_pool_heals_and_follows_its_inputs() {
    let instance = Instance::start_small("heals", 1, "");
    std::thread::sleep(Duration::from_secs(15));
    assert_eq!(assert_clock_is_right(&instance), "pool");

    // A dead VM is replaced, whether or not a task comes first.
    for task_comes_first in [false, true] {
        instance.await_quiet();
        let [victim] = instance.vms().try_into().unwrap();
        signal(victim.pid, Signal::KILL);
        if task_comes_first {
            instance.sh(&Directory::empty(), &[], "true").ok();
        }
        eventually("the dead VM is removed", || (!victim.jail.exists()).then_some(()));
    }
    instance.await_quiet();

    let restart = || {
        instance.hotcell(&["down"]).ok();
        instance.hotcell(&["up"]).ok();
        let files = instance.files("cache/snapshots");
        (files.clone(), fs::metadata(&files[0]).unwrap().modified().unwrap())
    };
    let (first_files, built_at) = restart();
    assert_eq!(restart(), (first_files.clone(), built_at));

    fs::write(first_files.iter().find(|path| path.ends_with("state")).unwrap(), "damaged").unwrap();
    assert_ne!(restart().1, built_at);
    assert_eq!(instance.status()["pool"]["ready"], 1);

    fs::write(
        instance.home.join("config.toml"),
        Instance::small_config(1, "").replace("256", "320"),
    )
    .unwrap();
    let (files, _) = restart();
    assert!(files.len() == 4 && files != first_files, "{files:?}");
    let kibibytes = instance
        .sh(&Directory::empty(), &[], "awk '/MemTotal/ { print $2 }' /proc/meminfo")
        .ok()
        .out();
    assert!(kibibytes.trim().parse::<u32>().unwrap() > 256 << 10);
}

#[test]
fn a_broken_template_backs_off_and_shows_its_console() {
    let doctor = Instance::new("assets", "").hotcell(&["doctor", "--json"]).json();
    let (real, assets) = (Path::new(doctor["assets"].as_str().unwrap()), Directory::empty());
    for name in ["firecracker", "guest-kernel"] {
        symlink(real.join(name), assets.at(name)).unwrap();
    }
    assets.write("templates/base/root.ext4", vec![1; 1 << 20]);
    let digest = hotcell_runtime::seal::Sealed::of(assets.at("templates/base/root.ext4").into())
        .unwrap()
        .digest;
    let stamp = serde_json::json!({ "format": 1, "recipe": "", "id": "broken", "version": "", "digests": { "root.ext4": digest } });
    assets.write("templates/base/asset.json", stamp.to_string());
    let mut instance = Instance::new("broken", &Instance::small_config(1, ""));
    instance.assets = Some(assets.path().into());

    let console = "cannot mount /dev/vda";
    instance.hotcell(&["up"]).refuses(&["\"base\" does not start", console]);
    instance.sh(&Directory::empty(), &[], "true").refuses(&[console, "hotcell doctor"]);
    assert!(instance.hotcell(&["doctor"]).exits(1).out().contains(console));
    eventually("the pause has doubled", || {
        instance.status()["templates"][0]["error"].as_str()?.contains("rests for 4s").then_some(())
    });
}

#[test]
fn the_pool_follows_demand_and_drives_have_their_rate_limits() {
    let config = "[host]\npool_idle = '20s'\n[drives]\nbytes_per_second = '100 MiB'\noperations_per_second = 5000";
    let instance = Instance::start(
        "demand",
        &Instance::small_config(1, config).replace("max_pool = 1", "max_pool = 3"),
    );
    let api = instance.api();
    let target = || instance.status()["pool"]["target"].as_u64().unwrap();
    assert_eq!(target(), 1);
    let sandboxes = std::thread::scope(|scope| {
        let creations = [(); 5].map(|()| scope.spawn(|| api.sandbox()));
        // Not afterwards: on a slow host it may have shrunk again by then.
        eventually("the pool has grown", || (target() == 3).then_some(()));
        creations.map(|creation| creation.join().unwrap())
    });

    // Firecracker's own word, after the drives were swapped in.
    let is_serving = |vm: &hotcell_e2e::Vm| {
        fs::read_to_string(vm.cgroup().join("cpu.weight")).is_ok_and(|weight| weight == "100\n")
    };
    let vm = instance.vms().into_iter().find(is_serving).unwrap();
    let directory = fs::File::open(vm.jail.join("root")).unwrap();
    let socket = format!("/proc/self/fd/{}/api.sock", std::os::fd::AsRawFd::as_raw_fd(&directory));
    let machine = hotcell_e2e::Api::new(socket.as_ref()).get("/vm/config").ok();
    for drive in machine["drives"].as_array().unwrap() {
        let per_second = |bucket: &str| {
            let bucket = &drive["rate_limiter"][bucket];
            bucket["size"].as_u64().unwrap() * 1000 / bucket["refill_time"].as_u64().unwrap()
        };
        assert_eq!([per_second("bandwidth"), per_second("ops")], [100 << 20, 5000], "{drive}");
    }

    sandboxes.iter().for_each(|sandbox| _ = api.send("DELETE", sandbox, "").ok());
    eventually("the pool has shrunk", || {
        (target() == 1 && instance.vms().len() == 1).then_some(())
    });
}
