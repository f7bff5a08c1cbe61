//! The size of a guest.

use hotcell_api::{Code, Result};
use hotcell_runtime::Machine;
use hotcell_tenant::Load;
use serde::{Deserialize, Serialize};

/// The size that a guest started with. Later changes to its template do not affect it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: u8,
    pub memory_mib: u32,
    pub root_disk_bytes: u64,
}

impl Size {
    pub fn of(machine: &Machine) -> Self {
        Self {
            vcpus: machine.vcpus,
            memory_mib: machine.memory_mib,
            root_disk_bytes: machine.scratch_bytes,
        }
    }

    pub fn load(self) -> Load {
        Load {
            sandboxes: 1,
            vcpus: self.vcpus.into(),
            memory_bytes: u64::from(self.memory_mib) << 20,
        }
    }
}

pub fn check_guest_size(vcpus: Option<u8>, memory_mib: Option<u32>) -> Result<()> {
    if vcpus.is_some_and(|vcpus| !(1..=32).contains(&vcpus))
        || memory_mib.is_some_and(|mib| !(192..=1 << 20).contains(&mib))
    {
        return Err(Code::LimitExceeded
            .because("a guest has from 1 to 32 vCPUs, and from 192 MiB to 1 TiB of memory"));
    }
    Ok(())
}
