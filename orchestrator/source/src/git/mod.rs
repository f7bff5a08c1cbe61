//! Git repositories. Local ones are only parsed, so nothing that they configure is ever run.

pub(crate) mod database;
pub(crate) mod git_dir;
mod history;
pub(crate) mod ignore;
mod pack;
mod redact;
pub(crate) mod remote;
pub(crate) mod repository;
pub(crate) mod revision;
mod submodule;
