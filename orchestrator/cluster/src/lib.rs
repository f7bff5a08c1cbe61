//! Several daemons as one. Records are kept in NATS and mirrored in each host's database; what they
//! name is kept in S3 and cached on each host's disk. `docs/fleet.md` has the whole picture.

mod fleet;

pub use self::fleet::{Cluster, Peer, TaskLocation, TaskWatcher, reachable_url};
