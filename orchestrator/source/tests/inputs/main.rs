//! Every kind of input, judged by the real `git` and `tar`. One binary, because linking is slow.
#![cfg(test)]

mod archive;
mod conversions;
mod directory;
mod git_dir;
mod history;
mod revision;
mod support;
mod upload;
mod working_tree;
