//! A container's `config.json`. Only the paths of the workspace and the caches in it come from a request.
//!
//! The builders of `oci-spec` fill unset fields with defaults of their own, among them ambient
//! capabilities. So the test below pins the whole document.

use std::path::Path;

use anyhow::Result;
use hotcell_protocol::build::VARIABLE;
use hotcell_protocol::container::{AGENT_FILE, IDS, LINK_DIR, UNDER_RUNC, UNDER_RUNSC};
use oci_spec::runtime::{
    Capabilities, Capability, Linux, LinuxBuilder, LinuxCapabilitiesBuilder,
    LinuxDeviceCgroupBuilder, LinuxIdMappingBuilder, LinuxNamespaceBuilder, LinuxNamespaceType,
    LinuxResourcesBuilder, Mount, MountBuilder, PosixRlimitBuilder, PosixRlimitType, Process,
    ProcessBuilder, RootBuilder, Spec, SpecBuilder,
};
use rustix::process::{Resource, getrlimit};

use super::OciRuntime;
use super::mounts::BindMount;
use super::staging::{DIR, ROOT};

/// The agent's capabilities in the container's user namespace. Commands get none, except in a build.
const CAPABILITIES: [Capability; 8] = [
    Capability::Chown,
    Capability::DacOverride,
    Capability::Fowner,
    Capability::Kill,
    Capability::Setgid,
    Capability::Setpcap,
    Capability::Setuid,
    Capability::SysPtrace,
];
const MASKED_IN_PROC: [&str; 9] = [
    "acpi",
    "asound",
    "interrupts",
    "kcore",
    "keys",
    "latency_stats",
    "sched_debug",
    "scsi",
    "timer_list",
];
const READ_ONLY_IN_PROC: [&str; 5] = ["bus", "fs", "irq", "sys", "sysrq-trigger"];

/// `first_id` is the host's id of the container's root, and `network` the path of its namespace.
pub fn build(
    runtime: OciRuntime,
    first_id: u32,
    cgroup: &str,
    network: &str,
    bind_mounts: &[BindMount],
    is_for_build: bool,
) -> Result<Spec> {
    let root = RootBuilder::default().path(Path::new(DIR).join(ROOT)).readonly(false).build()?;
    Ok(SpecBuilder::default()
        .version("1.0.2")
        .hostname("hotcell")
        .root(root)
        .mounts(mounts(runtime, bind_mounts)?)
        .process(agent_process(runtime, is_for_build)?)
        .linux(isolation(first_id, cgroup, network)?)
        .build()?)
}

fn mounts(runtime: OciRuntime, bind_mounts: &[BindMount]) -> Result<Vec<Mount>> {
    let mount = |kind: &str, source: &str, path: &str, options: &str| {
        let options = Vec::from_iter(options.split(',').map(String::from));
        MountBuilder::default().typ(kind).source(source).destination(path).options(options).build()
    };
    let filesystem = |kind, path, options| mount(kind, kind, path, options);
    let mut mounts = vec![
        filesystem("proc", "/proc", "nosuid,nodev,noexec")?,
        filesystem("tmpfs", "/dev", "nosuid,mode=755,size=65536k")?,
        filesystem(
            "devpts",
            "/dev/pts",
            "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5",
        )?,
        filesystem("tmpfs", "/dev/shm", "nosuid,nodev,mode=1777")?,
    ];
    // These are mounted below the root already. But gVisor assumes that nobody else reads its root,
    // and delays writes there, so it gets each as a mount of its own.
    for BindMount { name, path, is_read_only } in
        bind_mounts.iter().filter(|_| runtime == OciRuntime::Runsc)
    {
        let options = if *is_read_only { "rbind,ro" } else { "rbind,rw" };
        mounts.push(mount("bind", &format!("{DIR}/{name}"), path, options)?);
    }
    Ok(mounts)
}

fn agent_process(runtime: OciRuntime, is_for_build: bool) -> Result<Process> {
    // Packages bring setgid programs, whose bit the kernel would otherwise clear.
    let held = CAPABILITIES.into_iter().chain(is_for_build.then_some(Capability::Fsetid));
    let held: Capabilities = held.collect();
    let variables =
        ["HOME=/".into()].into_iter().chain(is_for_build.then(|| format!("{VARIABLE}=1")));
    let capabilities = LinuxCapabilitiesBuilder::default()
        .bounding(held.clone())
        .effective(held.clone())
        .permitted(held)
        .inheritable(Capabilities::new())
        .ambient(Capabilities::new());
    let limit =
        |kind, most: u64| PosixRlimitBuilder::default().typ(kind).soft(most).hard(most).build();
    let limits = [
        limit(PosixRlimitType::RlimitNofile, max_open_files())?,
        // The host's core dump handler would run as root on data that a guest wrote. Only a limit of
        // exactly 1 keeps the kernel from starting it.
        limit(PosixRlimitType::RlimitCore, 1)?,
    ];
    let mode = if runtime == OciRuntime::Runc { UNDER_RUNC } else { UNDER_RUNSC };
    Ok(ProcessBuilder::default()
        .args([format!("{LINK_DIR}/{AGENT_FILE}"), mode.into()])
        .cwd("/")
        .env(variables.collect::<Vec<String>>())
        .capabilities(capabilities.build()?)
        .no_new_privileges(true)
        .rlimits(limits)
        .build()?)
}

fn max_open_files() -> u64 {
    getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(65_536)
}

fn isolation(first_id: u32, cgroup: &str, network: &str) -> Result<Linux> {
    use LinuxNamespaceType::{Ipc, Mount, Network, Pid, User, Uts};
    let namespace = |kind| LinuxNamespaceBuilder::default().typ(kind);
    let namespaces = [User, Mount, Pid, Ipc, Uts].map(namespace).into_iter();
    let namespaces = namespaces.chain([namespace(Network).path(network)]).map(|it| it.build());
    let ids = LinuxIdMappingBuilder::default().host_id(first_id).size(IDS).build()?;
    let no_device = LinuxDeviceCgroupBuilder::default().allow(false).access("rwm").build()?;
    let in_proc = |name| format!("/proc/{name}");
    Ok(LinuxBuilder::default()
        .namespaces(namespaces.collect::<Result<Vec<_>, _>>()?)
        .uid_mappings([ids])
        .gid_mappings([ids])
        .cgroups_path(format!("/{cgroup}"))
        .resources(LinuxResourcesBuilder::default().devices([no_device]).build()?)
        .rootfs_propagation("rprivate")
        .masked_paths(MASKED_IN_PROC.map(in_proc))
        .readonly_paths(READ_ONLY_IN_PROC.map(in_proc))
        .build()?)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn no_default_of_the_library_grants_the_container_anything() {
        let spec = build(OciRuntime::Runc, 70_000, "a/guest", "/net", &[], false).unwrap();
        let mut spec = serde_json::to_value(spec).unwrap();
        for set in spec["process"]["capabilities"].as_object_mut().unwrap().values_mut() {
            set.as_array_mut().unwrap().sort_by_key(Value::to_string);
        }
        let mounts = spec["mounts"].as_array().unwrap().iter();
        spec["mounts"] = mounts.map(|mount| mount["destination"].clone()).collect();
        let ids = json!([{ "containerID": 0, "hostID": 70_000, "size": IDS }]);
        let expected = json!({
            "ociVersion": "1.0.2",
            "hostname": "hotcell",
            "annotations": {},
            "root": { "path": "/run/hotcell/root", "readonly": false },
            "mounts": ["/proc", "/dev", "/dev/pts", "/dev/shm"],
            "process": {
                "args": [format!("{LINK_DIR}/{AGENT_FILE}"), UNDER_RUNC],
                "cwd": "/",
                "env": ["HOME=/"],
                "terminal": false,
                "user": { "uid": 0, "gid": 0 },
                "capabilities": {
                    "bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES,
                    "inheritable": [], "ambient": [],
                },
                "noNewPrivileges": true,
                "rlimits": [
                    { "type": "RLIMIT_NOFILE", "soft": max_open_files(), "hard": max_open_files() },
                    { "type": "RLIMIT_CORE", "soft": 1, "hard": 1 },
                ],
            },
            "linux": {
                "namespaces": [
                    { "type": "user" }, { "type": "mount" }, { "type": "pid" }, { "type": "ipc" },
                    { "type": "uts" }, { "type": "network", "path": "/net" },
                ],
                "uidMappings": ids,
                "gidMappings": ids,
                "cgroupsPath": "/a/guest",
                "resources": { "devices": [{ "allow": false, "access": "rwm" }] },
                "rootfsPropagation": "rprivate",
                "maskedPaths": MASKED_IN_PROC.map(|name| format!("/proc/{name}")),
                "readonlyPaths": READ_ONLY_IN_PROC.map(|name| format!("/proc/{name}")),
            },
        });
        assert_eq!(spec, expected);
    }
}
