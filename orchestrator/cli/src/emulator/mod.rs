//! The emulated host: QEMU emulates a CPU with AMD-V, Linux's KVM runs on that, and the real jailer
//! and Firecracker run on that KVM. It is for trying and testing, and is no security boundary.

mod command;
mod disks;
mod qemu;

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Child;

use anyhow::{Context, Result, ensure};
use hotcell_engine::config::Config;
use hotcell_engine::home::{Home, create_dir};
use hotcell_runtime::assets::Assets;
use hotcell_runtime::host;
use hotcell_server::endpoint::{self, Endpoint};

pub use self::command::run_command;
use self::qemu::{Job, option};
use crate::setup::kernel::ensure_emulated_host;
use crate::setup::workshop::Workshop;

pub const QEMU: &str = "qemu-system-x86_64";
const PORT_INSIDE: u16 = 7070;

pub struct Parts {
    kernel: PathBuf,
    base_initramfs: PathBuf,
    root_disk: disks::Root,
}

/// Finds what every emulated host needs, and builds what is missing.
pub fn prepare(assets: &Assets) -> Result<Parts> {
    host::tool(QEMU).require()?;
    let root_disk = disks::ensure_root(assets)?;
    let kernel = ensure_emulated_host(&Workshop { assets, refresh: false })?.dir;
    Ok(Parts {
        kernel: kernel.join("vmlinuz"),
        base_initramfs: kernel.join("base.cpio"),
        root_disk,
    })
}

/// Starts an emulated host that runs the daemon of `home`, and ends when that does.
pub fn start_daemon(
    home: &Home,
    config: &Config,
    flags: &[String],
    parts: &Parts,
    log: &File,
) -> Result<Child> {
    ensure!(
        config.server.tls.is_none(),
        "an emulated daemon listens only on loopback, without TLS; remove server.tls"
    );
    let lock = home.lock()?;
    endpoint::withdraw(home)?;
    let dir = home.0.join("emulator");
    create_dir(&dir, 0o700)?;
    disks::ensure_data(&dir.join("home.ext4"))?;
    let wanted = config.server.listen.map_or(0, |address| address.port());
    let port = TcpListener::bind(("127.0.0.1", wanted))
        .context("cannot find a free port")?
        .local_addr()?
        .port();
    let job = Job {
        argv: [
            "hotcell",
            "serve",
            "--for-outer-owner",
            "--listen",
            &format!("0.0.0.0:{PORT_INSIDE}"),
        ]
        .into_iter()
        .chain(flags.iter().map(String::as_str))
        .map(Into::into)
        .collect(),
        directory: "/".into(),
        home_files: vec![
            ("run/key", endpoint::owner_key(home)?.into()),
            ("config.toml", fs::read(home.config_file()).unwrap_or_default()),
        ],
        data_disk: Some(dir.join("home.ext4")),
        forward: Some((port, PORT_INSIDE)),
        has_uplink: config.egress.enabled,
        ..Job::default()
    };
    let mut qemu = job.command(parts, &dir, |port| match port {
        "stdout" | "stderr" => option("file,append=on,path=", Path::new("/dev/stderr")),
        // A port on the null device counts as closed, and writing to it would wait.
        _ => "file,path=/dev/null".into(),
    })?;
    // As its stdin, QEMU holds the home's lock for exactly as long as it lives.
    qemu.stdin(lock).stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0);
    let child = qemu.spawn().context("cannot start QEMU")?;
    Endpoint { url: format!("http://127.0.0.1:{port}"), pid: child.id() }.publish(home)?;
    Ok(child)
}

/// What the kernel of a home's emulated host has printed.
pub fn console(home: &Home) -> Vec<u8> {
    fs::read(home.0.join("emulator/console.log")).unwrap_or_default()
}
