//! One module for each group of commands. Each command returns its exit status.

pub mod apply;
mod attached;
pub mod bench;
pub mod confined;
mod containment;
pub mod daemon;
pub mod doctor;
mod download;
pub mod events;
pub mod evidence;
mod findings;
pub mod hosts;
pub mod input;
mod interrupt;
pub mod maintenance;
pub mod manual;
pub mod matrix;
pub mod mcp;
mod patch_file;
pub mod policy;
pub mod report;
pub mod results;
pub mod run;
pub mod sandbox;
pub mod service;
pub mod status;
mod subject;
mod summary;
pub mod template;
pub mod tenancy;
pub mod trial;
mod tty;
pub mod usage;
pub mod vet;
pub mod volume;

use std::time::Duration;

fn whole_milliseconds(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

fn whole_mebibytes(size: bytesize::ByteSize) -> u32 {
    u32::try_from(size.0 >> 20).unwrap_or(u32::MAX)
}
