//! One test program, because each would be linked apart.
#![cfg(test)]

mod apply;
mod maintenance;
mod model;
mod objects;
mod patch;
mod trees;
