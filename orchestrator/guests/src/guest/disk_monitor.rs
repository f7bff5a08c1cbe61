//! Charges tenants for what their guests write to drives, and stops a guest that exceeds the quota
//! or fills the host's disk. Drives are sparse files, so nothing else enforces this.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bytesize::ByteSize;
use hotcell_api::{Code, Error};
use hotcell_locks::Lock;
use hotcell_protocol::LinkError;
use hotcell_protocol::host::Link;
use hotcell_runtime::{Cell, WritableDrives};
use hotcell_sync::{Charge, lock};
use hotcell_tenant::Tenant;
use tokio::sync::SetOnce;

use super::Guests;
use crate::agent::write_failed;

const PERIOD: Duration = Duration::from_millis(250);
/// A guest may always write this much past a limit, so that it is not stopped for what others
/// wrote.
const SLACK_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub struct DiskMonitor(Mutex<Vec<Weak<DriveUsage>>>);

/// The disk usage of one guest's writable drives.
pub struct DriveUsage {
    guests: Arc<Guests>,
    tenant: Arc<Tenant>,
    pub(super) drives: WritableDrives,
    link: Link,
    marks: Mutex<Marks>,
    /// The reason why the host stopped the guest.
    pub(super) failure: SetOnce<Error>,
}

struct Marks {
    charge: Charge,
    /// The drives' charged size when the tenant was last within its quota.
    within_quota: u64,
    /// The drives' size on disk when the host's reserve was last intact.
    above_reserve: u64,
}

impl Guests {
    pub async fn monitor_disks(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PERIOD).await;
            let gauges: Vec<_> = lock(&self.monitor.0).iter().filter_map(Weak::upgrade).collect();
            if !gauges.is_empty() {
                let read = move || {
                    let _metered = Lock::Monitoring.meter();
                    gauges.iter().for_each(|usage| usage.read());
                };
                let _ = tokio::task::spawn_blocking(read).await;
            }
        }
    }
}

impl DriveUsage {
    pub(super) fn of(guests: &Arc<Guests>, tenant: &Arc<Tenant>, cell: &Cell) -> Arc<Self> {
        let drives = cell.drives();
        let (on_disk, bytes) = drives.bytes();
        let marks = Marks {
            charge: tenant.charged.add(bytes),
            within_quota: bytes,
            above_reserve: on_disk,
        };
        let usage = Arc::new(Self {
            guests: guests.clone(),
            tenant: tenant.clone(),
            drives,
            link: cell.link().clone(),
            marks: Mutex::new(marks),
            failure: SetOnce::new(),
        });
        let mut gauges = lock(&guests.monitor.0);
        gauges.retain(|usage| usage.strong_count() > 0);
        gauges.push(Arc::downgrade(&usage));
        usage
    }

    pub(super) fn read(&self) {
        let (mut marks, (on_disk, bytes)) = (lock(&self.marks), self.drives.bytes());
        marks.charge.set(bytes);
        let quota = self.tenant.quota().stored_bytes;
        if self.tenant.stored_bytes() <= quota {
            marks.within_quota = bytes;
        } else if bytes > marks.within_quota + SLACK_BYTES {
            self.give_up(Code::QuotaExceeded.because(format!(
                "the guest was stopped, as the {} on its drives pass the tenant's quota of {} stored; \
                 write less, or delete tasks or sandboxes and run `hotcell gc`",
                ByteSize(bytes),
                ByteSize(quota)
            )));
        }
        // A guest may not take more of the disk's reserve than it leaves for the others.
        match self.guests.disk.rest_of_reserve() {
            None => marks.above_reserve = on_disk,
            Some(rest) if on_disk > marks.above_reserve + rest.max(SLACK_BYTES) => {
                self.give_up(Code::HostDiskFull.because(format!(
                    "the guest was stopped, as the {} on its drives were filling the host's disk; \
                     write less, or free some space",
                    ByteSize(on_disk)
                )))
            }
            // Check for lost writes here, since the command's output may be blocked on the full
            // disk and nothing else would notice.
            Some(_) if self.drives.have_failed().unwrap_or(false) => self.give_up(write_failed()),
            Some(_) => {}
        }
    }

    /// Kills the guest, and frees its drives unless a sandbox keeps them.
    pub(super) fn give_up(&self, error: Error) {
        let reason = LinkError::Closed(error.message.clone());
        if self.failure.set(error).is_err() {
            return;
        }
        self.link.close(reason);
        let drives = self.drives.clone();
        self.guests.lifecycle.background.spawn_blocking(move || {
            if let Err(error) = drives.release() {
                tracing::warn!("cannot release a guest's drives: {error:#}");
            }
        });
    }
}
