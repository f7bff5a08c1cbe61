use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use hotcell_e2e::privileges::{Process, assert_only_the_warden_is_root};
use hotcell_e2e::{Directory, Instance, Running, Vm};

fn field(vm: &Vm, name: &str) -> String {
    Process(vm.pid).field(name)
}

#[test]
fn each_vm_is_jailed_as_configured() {
    let config = "[jail]\nfirst_uid = 1_900_000_000\nuid_count = 50\nmax_open_files = 200\nconsole_size = '16 KiB'";
    let instance = Instance::start_small("jail", 2, config);
    let vms = instance.vms();
    assert_eq!((vms.len(), assert_only_the_warden_is_root(&instance).len()), (2, 4));
    let namespace = |pid: &str, kind| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
    let mut distinct: HashSet<_> = ["pid", "net", "mnt"].map(|kind| namespace("self", kind)).into();
    for vm in &vms {
        let uid: u32 = field(vm, "Uid").split('\t').nth(1).unwrap().parse().unwrap();
        assert!((1_900_000_000..1_900_000_050).contains(&uid));
        assert!(distinct.insert(uid.to_string().into()) && distinct.insert(vm.cgroup()));
        assert!(
            ["pid", "net", "mnt"]
                .iter()
                .all(|kind| distinct.insert(namespace(&vm.pid.to_string(), kind)))
        );
        assert_eq!(
            (field(vm, "Seccomp").as_str(), field(vm, "CapEff").as_str()),
            ("2", "0000000000000000")
        );
        assert_eq!(field(vm, "THP_enabled"), "0");
        // The flags of a permanent entry.
        assert!(vm.proc("net/arp").contains("0x6         06:00:c6:12:00:02"));
        let root = fs::metadata(format!("/proc/{}/root", vm.pid)).unwrap();
        assert_eq!(root.ino(), fs::metadata(vm.jail.join("root")).unwrap().ino());
        assert_eq!(fs::metadata(vm.jail.join("root/root.img")).unwrap().uid(), 0);

        let limit = |file| fs::read_to_string(vm.cgroup().join(file)).unwrap().trim().to_owned();
        let limits = ["memory.max", "cpu.max", "pids.max", "cpu.weight"].map(limit);
        assert_eq!(
            limits,
            [&(((384 << 20) + (256 << 20) / 100) & !4095).to_string(), "125000 100000", "17", "1"]
        );
        let open_files =
            vm.proc("limits").lines().find(|line| line.contains("open files")).map(String::from);
        assert_eq!(open_files.unwrap().split_whitespace().nth(3), Some("200"));
    }

    let flood = "head -c 20000 /dev/zero | tr '\\0' x > /dev/console; cat /dev/zero > /tmp/big; echo ready; cat";
    let repository = Directory::empty();
    let mut task = instance.script(&repository, &["--user", "root", "-i"], flood);
    let mut running = Running::until_ready(task.stdin(Stdio::piped()));
    let is_serving =
        |vm: &&Vm| fs::read_to_string(vm.cgroup().join("cpu.weight")).unwrap() == "100\n";
    let console = vms.iter().find(is_serving).unwrap().proc("fd/1");
    assert!(
        console.len() == 16 << 10 && console.matches('x').count() > 10_000,
        "{}",
        console.len()
    );
    drop(running.child.stdin.take());
    running.finish().ok().says("the root disk of 64.0 MiB is full");
}
