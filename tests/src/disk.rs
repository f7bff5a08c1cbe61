use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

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

    pub fn free(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}
