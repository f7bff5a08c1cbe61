use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::Run;

/// A tmpfs mounted over a daemon's home, which a test can fill without harming anything else.
pub struct SmallDisk(PathBuf);

impl SmallDisk {
    /// Mounts the disk, keeping the home's configuration. The template's image and snapshot will
    /// take half of the space.
    pub fn under(home: &Path) -> Self {
        let config = fs::read(home.join("config.toml")).unwrap();
        mount("tmpfs", home, "tmpfs", MountFlags::empty(), c"size=1800m,mode=755").unwrap();
        fs::write(home.join("config.toml"), config).unwrap();
        Self(home.to_owned())
    }

    /// Fills the disk completely. Call it again to fill space that has been freed since.
    pub fn fill(&self) {
        // Otherwise the filler could take the room of a reserve that the daemon deletes meanwhile.
        let _reserve = File::open(self.0.join("data/ballast"));
        let mut filler =
            File::options().create(true).append(true).open(self.0.join("filler")).unwrap();
        let free = statvfs(&self.0).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
        let _ = fallocate(
            &filler,
            FallocateFlags::empty(),
            filler.metadata().unwrap().len(),
            free.saturating_sub(8 << 20),
        );
        while filler.write_all(&[0; 64 << 10]).is_ok() {}
    }

    /// The room that deleted files still take, as a drive does until its loop device is detached.
    pub fn unlinked_bytes(&self) -> i64 {
        let listed = Command::new("du").arg("-sB1").arg(&self.0).run().out();
        let linked: i64 = listed.split('\t').next().unwrap().parse().unwrap();
        let disk = statvfs(&self.0).unwrap();
        ((disk.f_blocks - disk.f_bfree) * disk.f_frsize) as i64 - linked
    }

    pub fn free(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        // Once the disk is gone, nothing can find the daemon whose home it holds.
        let mut down = Command::new("hotcell");
        down.args(["down", "--timeout", "0s"]).env("HOTCELL_HOME", &self.0).run();
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}
