//! Makes several daemons act as one. Records are kept in NATS and mirrored in each host's database.
//! Their objects and files are kept in S3 and cached on each host's disk. See `docs/fleet.md`.

mod fleet;

pub use self::fleet::{Cluster, Peer, TaskLocation, TaskWatcher, reachable_url};
