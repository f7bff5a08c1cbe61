//! The JSON types of the API's requests and responses. Fields may be added, but none may change.

mod admin;
mod build;
mod changes;
mod containment;
mod encoding;
mod error;
mod files;
mod fleet;
mod names;
mod origin;
mod routing;
mod run;
mod sandbox;
mod task;
mod template;
mod tenancy;

pub use admin::*;
pub use build::*;
pub use changes::*;
pub use containment::*;
pub use encoding::*;
pub use error::*;
pub use files::*;
pub use fleet::*;
pub use names::*;
pub use origin::*;
pub use routing::*;
pub use run::*;
pub use sandbox::*;
pub use task::*;
pub use template::*;
pub use tenancy::*;
