//! `hotcell emulate`: one command in an emulated host that is thrown away afterwards.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hotcell_home::endpoint::short_socket_path;
use hotcell_runtime::host::last_lines;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::prepare;
use super::qemu::Job;
use crate::places;
use crate::screen::{Access, TerminalFilter};

const POLL: Duration = Duration::from_millis(50);

/// Passes stdin, stdout, stderr and the exit status through.
pub fn run_command(shares: &[PathBuf], argv: &[OsString]) -> Result<u8> {
    let directory = std::env::current_dir()?;
    let shares =
        shares.iter().chain([&directory]).map(|share| shareable(share)).collect::<Result<_>>()?;
    let parts = prepare(&places::assets()?)?;
    let signal = Arc::new(AtomicUsize::new(0));
    for number in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
    }
    let dir = tempfile::Builder::new().prefix("hotcell-emulate-").tempdir()?;
    let at = |name: &str| dir.path().join(name);
    forward_stdin(&at("stdin"), at("status"))?;
    // Output goes through files, because data waiting in a socket for a slow reader would be lost
    // when the machine powers off.
    let [stdout, stderr] =
        ["stdout", "stderr"].map(|name| File::create(at(name)).and_then(|_| File::open(at(name))));
    let (stdout, stderr) = (stdout?, stderr?);
    let job = Job { argv: argv.to_vec(), directory, shares, ..Job::default() };
    let mut qemu = job.command(&parts, dir.path(), |port| {
        format!("{},path={port}", if port == "stdin" { "socket" } else { "file" }).into()
    })?;
    let qemu_log = File::create(at("qemu.log"))?;
    qemu.stdin(Stdio::null()).stdout(qemu_log.try_clone()?).stderr(qemu_log);
    let mut qemu = qemu.spawn().context("cannot start QEMU")?;

    let has_ended = Arc::new(AtomicBool::new(false));
    let copiers = [
        follow(stdout, TerminalFilter::new(io::stdout(), Access::Lines), &has_ended),
        follow(stderr, TerminalFilter::new(io::stderr(), Access::Lines), &has_ended),
    ];
    while !has_ended.load(Ordering::SeqCst) || !copiers.iter().all(thread::JoinHandle::is_finished)
    {
        has_ended.store(qemu.try_wait()?.is_some(), Ordering::SeqCst);
        if let signal @ 1.. = signal.load(Ordering::SeqCst) {
            qemu.kill()?;
            qemu.wait()?;
            return Ok(128 + signal as u8);
        }
        thread::sleep(POLL);
    }
    let reported = fs::read_to_string(at("status")).unwrap_or_default();
    if let Some(status) = reported.lines().nth(1).and_then(|line| line.parse().ok()) {
        return Ok(status);
    }
    let logs = ["qemu.log", "console.log"].map(|log| fs::read(at(log)).unwrap_or_default());
    bail!("the emulated host ended before the command did:\n{}", last_lines(&logs.concat(), 25))
}

/// Forwards stdin once the first line appears in `status`. Input would be lost if it arrived before
/// the emulated host has opened the port.
fn forward_stdin(socket: &Path, status: PathBuf) -> io::Result<()> {
    let (_directory, short_path) = short_socket_path(socket)?;
    let listener = UnixListener::bind(short_path)?;
    thread::spawn(move || {
        let (mut port, _) = listener.accept()?;
        while !status.metadata().is_ok_and(|file| file.len() > 0) {
            thread::sleep(POLL);
        }
        io::copy(&mut io::stdin(), &mut port).and(port.shutdown(Shutdown::Write))?;
        // QEMU drops unread data when a socket hangs up, so this waits for QEMU to close first.
        io::copy(&mut port, &mut io::sink())
    });
    Ok(())
}

/// Copies a growing file to `target` until QEMU has exited or a write fails.
fn follow(
    mut file: File,
    mut target: impl Write + Send + 'static,
    has_ended: &Arc<AtomicBool>,
) -> thread::JoinHandle<io::Result<()>> {
    let has_ended = has_ended.clone();
    thread::spawn(move || {
        loop {
            let is_last_round = has_ended.load(Ordering::SeqCst);
            io::copy(&mut file, &mut target)?;
            target.flush()?;
            if is_last_round {
                return Ok(());
            }
            thread::sleep(POLL);
        }
    })
}

/// Checks that a directory can be shared. A share covers the same path in the emulated host, so it
/// must not cover anything that the host needs.
fn shareable(directory: &Path) -> Result<PathBuf> {
    let shown = directory.display();
    let path = directory.canonicalize().ok().filter(|path| path.is_dir());
    let path = path.with_context(|| format!("{shown} is no directory, so it cannot be shared"))?;
    let hides = ["/etc/passwd", "/opt/hotcell", "/var/cache/hotcell", "/var/lib/hotcell"];
    let is_hidden = ["/dev", "/proc", "/run", "/sys"].iter().any(|own| path.starts_with(own));
    ensure!(
        !is_hidden && !hides.iter().any(|own| Path::new(own).starts_with(&path)),
        "the emulated host needs its own {shown}; run it from, or share, another directory"
    );
    Ok(path)
}
