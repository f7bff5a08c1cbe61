//! The kernel's modules, which come in the initramfs so that they always fit the kernel. A few are
//! loaded at boot. The others, such as those of Docker's network, wait until a program needs them.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Once;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::system::finit_module;

/// The first argument with which the kernel calls its module loader.
pub const LOADER_ARGUMENT: &str = "-q";
const OPTIONAL: &str = "/run/hotcell/modules";
const MODULE_INIT_COMPRESSED_FILE: i32 = 4;

/// Loads the modules in `/modules`, which are named so that dependencies sort first. Returns the
/// directory of the optional ones, since no path leads there once the root has changed.
pub fn load_at_boot() -> Result<Option<File>> {
    let modules = fs::read_dir("/modules")?.map(|entry| entry.map(|entry| entry.path()));
    let mut modules = modules.collect::<Result<Vec<_>, _>>()?;
    modules.sort();
    for module in modules {
        finit_module(File::open(&module)?, c"", 0)
            .with_context(|| format!("cannot load {}", module.display()))?;
        fs::remove_file(module)?;
    }
    Ok(File::open("/optional-modules").ok())
}

pub fn keep_optional(directory: File) -> Result<()> {
    symlink(format!("/proc/1/fd/{}", directory.as_raw_fd()), OPTIONAL)?;
    let _open_for_good = directory.into_raw_fd();
    Ok(())
}

/// Lets the kernel load the optional modules. Any user can make it load one, and flaws in netfilter
/// are a common way to root. So this waits for a command that has root anyway, or has `sudo`.
pub fn allow_for(uid: u32) {
    static ALLOWED: Once = Once::new();
    if !ALLOWED.is_completed() && (uid == 0 || Path::new("/usr/bin/sudo").exists()) {
        ALLOWED.call_once(|| _ = fs::write("/proc/sys/kernel/modprobe", "/proc/1/exe"));
    }
}

/// Acts as `modprobe`. Each line of the index has a name, and then the files to load for it.
pub fn load(name: &str) -> Result<()> {
    let (index, name) = (fs::read_to_string(format!("{OPTIONAL}/index"))?, name.replace('-', "_"));
    let lines = index.lines().filter_map(|line| line.strip_prefix(&name)?.strip_prefix(' '));
    for file in lines.flat_map(str::split_whitespace) {
        let module = File::open(Path::new(OPTIONAL).join(file))?;
        match finit_module(module, c"", MODULE_INIT_COMPRESSED_FILE) {
            // The second is the answer of a driver for another kind of CPU.
            Err(Errno::EXIST | Errno::NODEV) => {}
            loaded => loaded?,
        }
    }
    Ok(())
}
