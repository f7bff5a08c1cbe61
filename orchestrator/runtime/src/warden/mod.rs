//! The daemon is not root. It runs as a user of its own, in a user namespace that maps only that
//! user and the guests' ids. There it makes jails, namespaces and cgroups by itself.
//!
//! The few things that the kernel allows only to the host's root are left to the warden: a second
//! process, which takes the requests in [`request`] and trusts none of them.

mod client;
mod dock;
mod drives;
mod drop;
mod files;
mod owners;
mod request;
mod server;
mod view;
mod wire;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub(crate) use self::client::{ask, ask_for};
pub use self::client::{check_host, ended, hard_link, make_template, read_file, withdraw};
pub use self::drop::drop_root;
pub(crate) use self::owners::Ids;
pub(crate) use self::request::Request;
pub use self::server::serve;

pub const COMMAND: &str = "warden";

/// What the warden may do for this daemon. It is fixed while the daemon is still root.
#[derive(Serialize, Deserialize)]
pub struct Charter {
    /// Both are canonical paths.
    pub home: PathBuf,
    pub assets: PathBuf,
    /// The files that the configuration names, which may be root's alone.
    pub readable: Vec<PathBuf>,
    /// The files that tell clients of this daemon.
    pub published: Vec<PathBuf>,
    pub allows_containers: bool,
    pub allows_downloads: bool,
}

impl Charter {
    /// The parts of the home that belong to the daemon's user. The rest stays root's, since root
    /// acts on it: the configuration, the lock and the endpoint.
    fn own_directories(&self) -> [PathBuf; 3] {
        ["data", "cache", "jails"].map(|name| self.home.join(name))
    }
}
