//! Publishes a guest's caches for later ones.

use hotcell_api::{CacheUse, Code};
use hotcell_protocol::TreePath;
use tokio::time::timeout;

use super::Guest;

impl Guest {
    /// Marks the `caches` that have been published, and returns a notice for each that could not be.
    /// `written` lists the paths of the workspace that the guest has written.
    pub async fn publish_caches(
        &self,
        caches: &mut [CacheUse],
        written: &[TreePath],
    ) -> Vec<String> {
        let mut notices = Vec::new();
        for (cache, index) in caches.iter_mut().zip(0..) {
            if !self.may_have_changed_cache(index).await {
                continue;
            }
            let (drives, masker) = (&self.guests.drives, &self.recorder.masker);
            let publish = drives.publish_cache(
                &self.tenant,
                &self.plan,
                (index, cache, written),
                self.link(),
                masker,
            );
            let slow =
                |_| Err(Code::LimitExceeded.because("it took longer than tasks.diff_timeout"));
            match timeout(self.guests.config.tasks.diff_timeout, publish).await.unwrap_or_else(slow)
            {
                Ok(published) => cache.published = published,
                Err(error) => {
                    notices.push(format!("the cache {} was not published: {error}", cache.path))
                }
            }
        }
        notices
    }
}
