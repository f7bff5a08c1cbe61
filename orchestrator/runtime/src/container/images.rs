//! Mounts ext4 images for containers. A read-only image keeps a detached mount for a while after
//! use, so that all containers share its page cache.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::warden::{Request, ask_for};

const MAX_IDLE_TIME: Duration = Duration::from_mins(10);
/// Each cached image holds a loop device and two descriptors.
const MAX_CACHED: usize = 32;

/// The cached images with their time of last use. The key is the file's device and inode, which
/// stay unique while the file is open.
type Cache = HashMap<(u64, u64), (Instant, Arc<Image>)>;

#[derive(Default)]
pub struct Images(Mutex<Cache>);

struct Image {
    file: File,
    mount: OwnedFd,
}

impl Images {
    /// Returns a new read-only mount of the image, which is not yet attached anywhere. Its files
    /// belong to the ids of the user namespace `users`.
    pub fn mount(&self, path: &Path, users: &File) -> Result<OwnedFd> {
        let mount = || {
            let image = self.open(path)?;
            let [mount] = ask_for(&Request::ShareDrive, &[image.mount.as_fd(), users.as_fd()])?;
            anyhow::Ok(mount)
        };
        mount().with_context(|| format!("cannot mount {}", path.display()))
    }

    /// Evicts images that were deleted or have long been unused. Running containers keep their
    /// mounts.
    pub fn evict_stale(&self) {
        let is_stale = |_: &_, (used_at, image): &mut (Instant, Arc<Image>)| {
            used_at.elapsed() > MAX_IDLE_TIME
                || image.file.metadata().is_ok_and(|file| file.nlink() == 0)
        };
        // Unmounting is slow, so it happens after the lock is released.
        let stale: Vec<_> = self.cache().extract_if(is_stale).collect();
        drop(stale);
    }

    fn open(&self, path: &Path) -> Result<Arc<Image>> {
        let file = File::open(path)?;
        let key = file.metadata().map(|file| (file.dev(), file.ino()))?;
        let known = self.cache().get(&key).map(|(_, image)| image.clone());
        let image = match known {
            Some(image) => image,
            None => Arc::new(Image { mount: mount_drive(&file, false)?, file }),
        };
        let mut cache = self.cache();
        cache.insert(key, (Instant::now(), image.clone()));
        let oldest = cache.iter().min_by_key(|(_, (used_at, _))| *used_at).map(|(key, _)| *key);
        let evicted =
            oldest.filter(|_| cache.len() > MAX_CACHED).and_then(|key| cache.remove(&key));
        drop((cache, evicted));
        Ok(image)
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Mounting this image is safe because only the host's kernel writes it. No container sees a block
/// device.
pub(super) fn mount_writable(image: &File) -> Result<OwnedFd> {
    // The loop device holds this lock until its last mount is gone, which lets others wait for
    // that.
    image.lock()?;
    mount_drive(image, true).context("cannot mount a drive")
}

fn mount_drive(image: &File, is_writable: bool) -> Result<OwnedFd> {
    let [mount] = ask_for(&Request::MountDrive { is_writable }, &[image.as_fd()])?;
    Ok(mount)
}
