//! The command line and initramfs of one emulated host.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hotcell_runtime::host::{memory_bytes, run_tool, version_numbers};
use hotcell_runtime::initramfs::Archive;

use super::{HostImages, QEMU};
use crate::setup::asset_builder::tool;

const INIT: &str = include_str!("../../../../rootfs/emulated-host/init");
const PATH: &str = "/opt/hotcell/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
/// The directories of this machine that programs need. The user's home is deliberately not shared.
const SYSTEM_SHARES: [&str; 2] = ["/usr", "/etc/alternatives"];
/// Those after the first line turn off checks and defences that only cost time under emulation.
const BOOT_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 \
    mitigations=off init_on_alloc=0 randomize_kstack_offset=off hardened_usercopy=off nowatchdog psi=0 \
    cryptomgr.notests no_timer_check lsm=landlock,yama kvm.enable_pmu=0";
const PORTS: [&str; 4] = ["stdin", "stdout", "stderr", "status"];

/// The command that an emulated host runs, with the files, disks and ports that it gets.
#[derive(Default)]
pub struct Job {
    pub argv: Vec<OsString>,
    pub directory: PathBuf,
    /// Absolute paths of this machine, which appear read-only at the same paths inside.
    pub shares: Vec<PathBuf>,
    /// Files to put into the home inside, by their relative paths.
    pub home_files: Vec<(&'static str, Vec<u8>)>,
    /// A disk to mount as that home.
    pub data_disk: Option<PathBuf>,
    pub variables: Vec<(OsString, OsString)>,
    /// Pairs of a loopback port on this machine and the port inside that it forwards to.
    pub forwards: Vec<(u16, u16)>,
    /// Whether the emulated host shares this machine's network access and trusted certificates.
    pub has_uplink: bool,
}

impl Job {
    /// `chardev` gives QEMU's character device for each of [`PORTS`]. Temporary files go to `dir`,
    /// which also becomes QEMU's working directory.
    pub fn command(
        &self,
        parts: &HostImages,
        dir: &Path,
        chardev: impl Fn(&str) -> OsString,
    ) -> Result<Command> {
        let system = SYSTEM_SHARES.into_iter().chain(self.has_uplink.then_some("/etc/ssl/certs"));
        let system = system.map(PathBuf::from).filter(|path| path.is_dir());
        let mut shares: Vec<_> = system.chain(self.shares.iter().cloned()).collect();
        shares.sort();
        shares.dedup_by(|inner, outer| inner.starts_with(outer));
        fs::write(dir.join("initramfs"), self.initramfs(parts, &shares)?)
            .with_context(|| format!("cannot write to {}", dir.display()))?;

        let mut qemu = tool(QEMU)?;
        qemu.current_dir(dir).env("TMPDIR", dir);
        // With a second CPU, the emulated host's kernel crashes under nested guests.
        qemu.args([
            "-accel",
            "tcg,tb-size=1024",
            "-machine",
            "q35",
            "-smp",
            "1",
            "-cpu",
            cpu_model()?,
        ]);
        qemu.args(["-m", &format!("{}M", (memory_bytes() >> 21).clamp(2048, 6144))]);
        qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "file:console.log"]);
        qemu.arg("-kernel").arg(&parts.kernel).args(["-initrd", "initramfs"]);
        qemu.args(["-append", BOOT_ARGUMENTS]);
        qemu.arg("-drive").arg(option(
            "if=virtio,format=raw,snapshot=on,cache=unsafe,file=",
            &parts.root_disk.path,
        ));
        if let Some(disk) = &self.data_disk {
            qemu.arg("-drive").arg(option("if=virtio,format=raw,discard=unmap,file=", disk));
        }
        for (index, share) in shares.iter().enumerate() {
            let settings = format!(
                "local,mount_tag=s{index},security_model=none,readonly=on,multidevs=remap,path="
            );
            qemu.arg("-virtfs").arg(option(&settings, share));
        }
        let forward =
            |(here, inside): &(u16, u16)| format!(",hostfwd=tcp:127.0.0.1:{here}-:{inside}");
        let forwards: String = self.forwards.iter().map(forward).collect();
        let restrict = if self.has_uplink { "off" } else { "on" };
        qemu.args(["-netdev", &format!("user,id=net,restrict={restrict}{forwards}")]);
        qemu.args([
            "-device",
            "virtio-net-pci,netdev=net,romfile=",
            "-device",
            "virtio-serial-pci",
        ]);
        // `init` keeps reading this device, which gives an interrupt every 250 ms without relying
        // on a timer inside.
        qemu.args(["-device", "virtio-rng-pci,max-bytes=32,period=250"]);
        for port in PORTS {
            let mut device = chardev(port);
            device.push(format!(",id={port}"));
            qemu.arg("-chardev").arg(device);
            qemu.args(["-device", &format!("virtserialport,chardev={port},name={port}")]);
        }
        Ok(qemu)
    }

    fn initramfs(&self, parts: &HostImages, shares: &[PathBuf]) -> Result<Vec<u8>> {
        let mut archive = Archive::default();
        archive.file("init", INIT.as_bytes())?;
        ["job", "job/bin"].into_iter().try_for_each(|directory| archive.directory(directory))?;
        archive.file("job/bin/hotcell", &fs::read("/proc/self/exe")?)?;
        archive.file("job/verified", parts.root_disk.verified_digests.as_bytes())?;

        let mut mounts = Vec::new();
        if self.data_disk.is_some() {
            mounts.extend(
                b"mount -t ext4 -o noatime,noinit_itable,discard /dev/vdb /new/var/lib/hotcell\n",
            );
        }
        for (index, (path, content)) in self.home_files.iter().enumerate() {
            archive.file(&format!("home{index}"), content)?;
            mounts.extend(format!("home_file /home{index} {path}\n").bytes());
        }
        for (index, share) in shares.iter().enumerate() {
            mounts.extend(
                [format!("share s{index} ").as_bytes(), &quoted(share.as_os_str()), b"\n"].concat(),
            );
        }
        archive.file("job/mounts", &mounts)?;

        let mut run =
            [b"cd ".as_slice(), &quoted(self.directory.as_os_str()), b" || exit 125\n"].concat();
        run.extend(format!("exec /usr/bin/env -i PATH={PATH} HOME=/root LANG=C.UTF-8").bytes());
        let variables =
            self.variables.iter().map(|(name, value)| [name.as_os_str(), value].join("=".as_ref()));
        for word in &variables.chain(self.argv.iter().cloned()).collect::<Vec<_>>() {
            run.push(b' ');
            run.extend(quoted(word));
        }
        archive.file("job/run", &run)?;
        Ok([fs::read(&parts.base_initramfs)?, archive.finish()?].concat())
    }
}

/// Chooses a CPU model with AMD-V. Before QEMU 10, `cmpxchg16b` corrupts the flags of nested
/// guests, so it is turned off there.
fn cpu_model() -> Result<&'static str> {
    let printed = String::from_utf8(run_tool(tool(QEMU)?.arg("--version"))?)?;
    let version = version_numbers(printed.split_whitespace().nth(3).unwrap_or_default());
    Ok(if version >= vec![10] {
        "EPYC,+svm,+npt,check=off"
    } else {
        "EPYC,+svm,+npt,check=off,-cx16"
    })
}

/// Appends a path to a QEMU option, doubling its commas so that QEMU does not split there.
pub fn option(settings: &str, path: &Path) -> OsString {
    let parts: Vec<_> = path.as_os_str().as_bytes().split(|&byte| byte == b',').collect();
    OsString::from_vec([settings.as_bytes(), &parts.join(b",,".as_slice())].concat())
}

/// Quotes any bytes as one shell word.
fn quoted(word: &OsStr) -> Vec<u8> {
    let parts: Vec<_> = word.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"'".as_slice(), &parts.join(br"'\''".as_slice()), b"'"].concat()
}
