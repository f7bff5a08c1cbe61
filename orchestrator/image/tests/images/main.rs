//! `umoci` and `skopeo` make the images and `docker-registry` serves them. `umoci unpack` judges
//! the tree, and `e2fsck` and `debugfs` the ext4 image.

#![allow(clippy::panic, clippy::unwrap_used, reason = "helpers fail as their tests do")]

mod bad_layers;
mod downloads;
mod layers;
mod local_sources;
mod registries;
mod support;
