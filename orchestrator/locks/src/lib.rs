//! What all tasks of a host take turns at. The time that a task spends there sets the most tasks a
//! second that any number of cores can run, so it is kept short and it is measured.

mod backlog;
mod group_commit;
mod meter;

pub use self::backlog::{Backlog, cores};
pub use self::group_commit::GroupCommit;
pub use self::meter::{Lock, MeteredGuard, MeteredMutex};
