//! The emulated host: QEMU emulates a CPU with AMD-V, Linux's KVM runs on that, and the real jailer
//! and Firecracker run on that KVM. It is for trying and testing, and is not a security boundary.

mod command;
mod disks;
mod qemu;

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Child;

use anyhow::{Context, Result, ensure};
use hotcell_home::config::{self, Config};
use hotcell_home::endpoint::{self, Endpoint};
use hotcell_home::{Home, create_dir};
use hotcell_runtime::assets::Assets;
use hotcell_runtime::host;

pub use self::command::run_command;
use self::qemu::{Job, option};
use crate::arguments::Fleet;
use crate::setup::asset_builder::AssetBuilder;
use crate::setup::kernel::ensure_emulated_host;

pub const QEMU: &str = "qemu-system-x86_64";
const PORT_INSIDE: u16 = 7070;
pub const PEER_PORT_INSIDE: u16 = 7071;

pub struct HostImages {
    kernel: PathBuf,
    base_initramfs: PathBuf,
    root_disk: disks::Root,
}

/// Finds what every emulated host needs, and builds what is missing.
pub fn prepare(assets: &Assets) -> Result<HostImages> {
    host::tool(QEMU).require()?;
    let root_disk = disks::ensure_root(assets)?;
    let kernel = ensure_emulated_host(&AssetBuilder { assets, refresh: false })?.dir;
    Ok(HostImages {
        kernel: kernel.join("vmlinuz"),
        base_initramfs: kernel.join("base.cpio"),
        root_disk,
    })
}

/// Starts an emulated host that runs the daemon of `home`, and powers off when the daemon exits.
pub fn start_daemon(
    home: &Home,
    config: &Config,
    (flags, fleet): (&[String], &Fleet),
    parts: &HostImages,
    log: &File,
) -> Result<Child> {
    ensure!(
        config.server.tls.is_none(),
        "an emulated daemon listens only on loopback, without TLS; remove server.tls"
    );
    let config::Fleet { nats_credentials, nats_ca, nats_tls, advertise, .. } = &config.fleet;
    ensure!(
        nats_credentials.is_none()
            && nats_ca.is_none()
            && nats_tls.is_none()
            && advertise.is_none(),
        "an emulated daemon sees no file of this machine, and only its loopback; remove fleet.advertise and fleet.nats_*"
    );
    let lock = home.lock()?;
    endpoint::withdraw(home)?;
    let dir = home.0.join("emulator");
    create_dir(&dir, 0o700)?;
    disks::ensure_data(&dir.join("home.ext4"))?;
    let port = free_port(config.server.listen)?;
    let peer_port = config.fleet.services()?.map(|_| free_port(config.fleet.listen)).transpose()?;
    let peer_flag = peer_port.map(|port| format!("--outer-peer-port={port}"));
    let for_s3 = std::env::vars_os()
        .filter(|(name, _)| peer_port.is_some() && name.as_bytes().starts_with(b"AWS_"));
    let job = Job {
        argv: [
            "hotcell",
            "serve",
            "--for-outer-owner",
            "--listen",
            &format!("0.0.0.0:{PORT_INSIDE}"),
        ]
        .into_iter()
        .chain(flags.iter().chain(&peer_flag).map(String::as_str))
        .map(Into::into)
        .collect(),
        directory: "/".into(),
        home_files: vec![
            ("run/key", endpoint::owner_key(home)?.into()),
            ("config.toml", fs::read(home.config_file()).unwrap_or_default()),
        ],
        data_disk: Some(dir.join("home.ext4")),
        variables: for_s3
            .chain(fleet.variables().map(|(name, url)| (name.into(), url.into())))
            .collect(),
        forwards: [(port, PORT_INSIDE)]
            .into_iter()
            .chain(peer_port.zip(Some(PEER_PORT_INSIDE)))
            .collect(),
        has_uplink: config.egress.enabled || peer_port.is_some(),
        ..Job::default()
    };
    let mut qemu = job.command(parts, &dir, |port| match port {
        "stdout" | "stderr" => option("file,append=on,path=", Path::new("/dev/stderr")),
        // With QEMU's `null` device the port would count as closed, and writes to it would block.
        _ => "file,path=/dev/null".into(),
    })?;
    // The home's lock is passed as stdin, so QEMU holds it for exactly as long as it runs.
    qemu.stdin(lock).stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0);
    let child = qemu.spawn().context("cannot start QEMU")?;
    Endpoint { url: format!("http://127.0.0.1:{port}"), pid: child.id(), tcp_url: None }
        .publish(home)?;
    Ok(child)
}

/// Finds a free loopback port: that of `wanted` if it is given, and otherwise any.
fn free_port(wanted: Option<SocketAddr>) -> Result<u16> {
    let listener = TcpListener::bind(("127.0.0.1", wanted.map_or(0, |address| address.port())));
    Ok(listener.context("cannot find a free port")?.local_addr()?.port())
}

/// Returns the console output of a home's emulated host.
pub fn console(home: &Home) -> Vec<u8> {
    fs::read(home.0.join("emulator/console.log")).unwrap_or_default()
}
