//! All the store's tests are one program, because linking each file separately is slow.
#![cfg(test)]

mod apply;
mod maintenance;
mod merge;
mod model;
mod objects;
mod patch;
mod trees;
