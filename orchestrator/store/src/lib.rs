//! Content-addressed blobs and trees, and what is done with two trees: diff, patch and apply.
//! Nothing here knows about a VM. `docs/store.md` describes what is on disk.

pub mod apply;
mod batch;
mod builder;
mod diff;
mod digest;
mod error;
mod fsck;
mod gc;
mod inventory;
mod objects;
pub mod pack;
mod parents;
pub mod patch;
mod reach;
mod release;
pub mod supervision;
mod tree;

pub use batch::Batch;
pub use builder::TreeBuilder;
pub use diff::{Change, diff, diff_in_batches, list_changes, visit_changes};
pub use digest::Digest;
pub use error::{Error, IoContext, Result};
pub use fsck::FsckReport;
pub use gc::{Collected, Retention};
pub use objects::Store;
pub use tree::{Item, Kind, MemoryNodes, Node, Nodes, Totals, lookup};
