//! Content-addressed blobs and trees, with diff, patch and apply for pairs of trees. This crate
//! does not depend on the runtime. `docs/store.md` describes the formats on disk.

pub mod apply;
mod batch;
mod builder;
mod diff;
mod digest;
mod error;
mod fsck;
mod gc;
mod inventory;
pub mod merge;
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
