//! Git repositories. Local ones are only parsed, so nothing that they configure is ever run.

mod attributes;
mod background;
pub(crate) mod branch;
pub(crate) mod database;
mod describe;
pub(crate) mod git_dir;
mod history;
pub(crate) mod ignore;
mod index;
pub(crate) mod inflate;
mod lfs;
pub(crate) mod options;
pub(crate) mod pack_cache;
mod packer;
mod packing;
mod redact;
pub(crate) mod remote;
pub(crate) mod repository;
pub(crate) mod revision;
mod small_pack;
mod submodule;
pub(crate) mod unpatchable;
pub(crate) mod working_tree;
