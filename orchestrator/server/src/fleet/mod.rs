//! Lets any host of a fleet answer any request: from its index, or by way of the host that holds
//! the sandbox or runs the task.

mod following;
mod peers;
mod relay;

pub use self::following::{Following, ask, cancel};
pub use self::peers::Peers;
pub use self::relay::{MAX_HOPS, SHORT_TIMEOUT, Vouched, relay};
