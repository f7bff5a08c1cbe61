//! The bodies of Firecracker's API, with the fields that Hotcell uses and the names that the API
//! gives them. Paths are relative to the jail's root.

use hyper::Method;
use serde::{Deserialize, Serialize};

/// A request body, which knows the route that takes it.
pub trait ApiRequest: Serialize {
    const METHOD: Method = Method::PUT;

    fn path(&self) -> String;
}

#[derive(Deserialize)]
pub struct InstanceInfo {
    pub state: InstanceState,
    pub vmm_version: String,
}

#[derive(PartialEq, Deserialize)]
pub enum InstanceState {
    Paused,
    #[serde(other)]
    Other,
}

#[derive(Serialize)]
pub struct MachineConfiguration {
    pub vcpu_count: u8,
    pub mem_size_mib: u32,
}

impl ApiRequest for MachineConfiguration {
    fn path(&self) -> String {
        "/machine-config".into()
    }
}

#[derive(Serialize)]
pub struct BootSource {
    pub kernel_image_path: &'static str,
    pub initrd_path: &'static str,
    pub boot_args: String,
}

impl ApiRequest for BootSource {
    fn path(&self) -> String {
        "/boot-source".into()
    }
}

#[derive(Serialize)]
pub struct Drive {
    pub drive_id: &'static str,
    pub path_on_host: String,
    pub is_root_device: bool,
    pub is_read_only: bool,
    pub cache_type: CacheType,
    pub rate_limiter: RateLimiter,
}

impl ApiRequest for Drive {
    fn path(&self) -> String {
        format!("/drives/{}", self.drive_id)
    }
}

#[derive(Serialize)]
pub enum CacheType {
    /// The guest's flushes are ignored.
    Unsafe,
    /// The guest's flushes reach the host's disk.
    Writeback,
}

#[derive(Serialize)]
pub struct RateLimiter {
    pub bandwidth: TokenBucket,
    pub ops: TokenBucket,
}

#[derive(Serialize)]
pub struct TokenBucket {
    size: u64,
    /// In milliseconds.
    refill_time: u64,
}

impl TokenBucket {
    pub fn per_second(size: u64) -> Self {
        Self { size, refill_time: 1000 }
    }
}

/// Swaps the file behind a drive of a running VM.
#[derive(Serialize)]
pub struct PartialDrive {
    pub drive_id: &'static str,
    pub path_on_host: String,
}

impl ApiRequest for PartialDrive {
    const METHOD: Method = Method::PATCH;

    fn path(&self) -> String {
        format!("/drives/{}", self.drive_id)
    }
}

#[derive(Serialize)]
pub struct NetworkInterface {
    pub iface_id: &'static str,
    pub host_dev_name: &'static str,
    pub guest_mac: String,
}

impl ApiRequest for NetworkInterface {
    fn path(&self) -> String {
        format!("/network-interfaces/{}", self.iface_id)
    }
}

#[derive(Serialize)]
pub struct Balloon {
    pub amount_mib: u32,
    pub deflate_on_oom: bool,
    /// The guest gives the memory that it has freed back to the host. This needs Firecracker 1.14.
    pub free_page_reporting: bool,
}

impl ApiRequest for Balloon {
    fn path(&self) -> String {
        "/balloon".into()
    }
}

#[derive(Serialize)]
pub struct Vsock {
    pub guest_cid: u32,
    pub uds_path: &'static str,
}

impl ApiRequest for Vsock {
    fn path(&self) -> String {
        "/vsock".into()
    }
}

#[derive(Serialize)]
#[serde(tag = "action_type")]
pub enum Action {
    InstanceStart,
}

impl ApiRequest for Action {
    fn path(&self) -> String {
        "/actions".into()
    }
}

#[derive(Serialize)]
#[serde(tag = "state")]
pub enum VmState {
    Paused,
    Resumed,
}

impl ApiRequest for VmState {
    const METHOD: Method = Method::PATCH;

    fn path(&self) -> String {
        "/vm".into()
    }
}

#[derive(Serialize)]
pub struct SnapshotCreateParams<'a> {
    pub snapshot_type: SnapshotType,
    pub snapshot_path: &'a str,
    pub mem_file_path: &'a str,
}

impl ApiRequest for SnapshotCreateParams<'_> {
    fn path(&self) -> String {
        "/snapshot/create".into()
    }
}

#[derive(Serialize)]
pub enum SnapshotType {
    Full,
    Diff,
}

#[derive(Serialize)]
pub struct SnapshotLoadParams {
    pub snapshot_path: &'static str,
    pub mem_backend: MemoryBackend,
    /// Tracks dirty pages. Newer versions have another name for this, but all accept this one.
    pub enable_diff_snapshots: bool,
    pub resume_vm: bool,
}

impl ApiRequest for SnapshotLoadParams {
    fn path(&self) -> String {
        "/snapshot/load".into()
    }
}

#[derive(Serialize)]
#[serde(tag = "backend_type", content = "backend_path")]
pub enum MemoryBackend {
    /// Firecracker maps this file privately.
    File(&'static str),
    /// Firecracker sends a userfaultfd to the page server at this socket.
    Uffd(&'static str),
}
