//! Reseeds the random generators of Python and Node.js in a clone. Both load a hook when they start.
//! On a signal, the hook reseeds, and then creates a file that is named after its process.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use hotcell_protocol::{Command, Reply};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::{Instant, sleep};

/// `/dev` is in memory, so the hooks become part of no image.
const DIR: &str = "/dev/hotcell";
const HOOKS: [(&str, &str); 2] = [
    ("sitecustomize.py", include_str!("sitecustomize.py")),
    ("reseed.cjs", include_str!("reseed.cjs")),
];
const RECEIPTS: &str = "/dev/hotcell/reseeded";
/// A process without a handler ignores this signal, and neither runtime has a use for it.
const SIGNAL: Signal = Signal::SIGURG;
const TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(5);

/// Makes the command and its descendants load the hooks.
pub fn add_hooks(command: &mut Command) -> io::Result<()> {
    fs::create_dir_all(RECEIPTS)?;
    fs::set_permissions(RECEIPTS, Permissions::from_mode(0o1777))?;
    HOOKS.into_iter().try_for_each(|(name, text)| fs::write(Path::new(DIR).join(name), text))?;
    let node = format!("--require={DIR}/reseed.cjs");
    for (name, ours, separator) in [("PYTHONPATH", DIR, b':'), ("NODE_OPTIONS", &node, b' ')] {
        let mut value = Vec::from(ours);
        let own = command.env.iter().rfind(|(own, _)| own == name.as_bytes());
        if let Some((_, own)) = own.filter(|(_, own)| !own.is_empty()) {
            value.push(separator);
            value.extend(own);
        }
        command.env.push((name.into(), value));
    }
    Ok(())
}

/// Signals every process that has loaded a hook, and waits for each one's answer.
pub async fn reseed() -> Reply {
    for receipt in fs::read_dir(RECEIPTS).into_iter().flatten().flatten() {
        let _ = fs::remove_file(receipt.path());
    }
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut awaited = Vec::from_iter(pids.filter(|&pid| has_hook(pid)));
    awaited.iter().for_each(|&pid| _ = kill(Pid::from_raw(pid), SIGNAL));
    let deadline = Instant::now() + TIMEOUT;
    while let Some(pid) = awaited.first() {
        if Instant::now() > deadline {
            return Reply::Refused(format!("process {pid} did not reseed its random generators"));
        }
        sleep(POLL).await;
        awaited.retain(|&pid| !Path::new(&format!("{RECEIPTS}/{pid}")).exists() && has_hook(pid));
    }
    Reply::Done
}

fn has_hook(pid: i32) -> bool {
    let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    let name = program.file_name().unwrap_or_default().as_encoded_bytes();
    let catches_signal = || {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let caught = status.lines().rev().find_map(|line| line.strip_prefix("SigCgt:"))?;
        Some(u64::from_str_radix(caught.trim(), 16).ok()? >> (SIGNAL as u8 - 1) & 1 == 1)
    };
    (name.starts_with(b"python") || name.starts_with(b"node")) && catches_signal() == Some(true)
}
