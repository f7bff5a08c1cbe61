//! The directories in which Hotcell keeps its files on this machine.

use std::env;
use std::path::{self, PathBuf};

use anyhow::{Context, Result};
use hotcell_home::Home;
use hotcell_home::endpoint::Endpoint;
use hotcell_runtime::assets::Assets;

const SYSTEM_HOME: &str = "/var/lib/hotcell";
const SYSTEM_ASSETS: &str = "/var/cache/hotcell";

pub fn home() -> Result<Home> {
    resolve_dir("HOTCELL_HOME", SYSTEM_HOME, "XDG_STATE_HOME", ".local/state").map(Home)
}

/// Returns the home whose daemon a client talks to: the user's own or, failing that, the system's.
pub fn serving_home() -> Result<Home> {
    let (own, system) = (home()?, Home(SYSTEM_HOME.into()));
    let use_system =
        variable("HOTCELL_HOME").is_none() && !own.is_locked() && Endpoint::read(&system).is_some();
    Ok(if use_system { system } else { own })
}

pub fn assets() -> Result<Assets> {
    resolve_dir("HOTCELL_ASSETS", SYSTEM_ASSETS, "XDG_CACHE_HOME", ".cache").map(Assets)
}

/// Returns the directory in which the client caches layers, and the digests of unchanged files.
pub fn client_cache() -> Option<PathBuf> {
    user_dir("XDG_CACHE_HOME", ".cache")
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn resolve_dir(name: &str, of_root: &str, xdg: &str, below_home: &str) -> Result<PathBuf> {
    match variable(name) {
        Some(chosen) => path::absolute(chosen).with_context(|| format!("{name} is no usable path")),
        None if is_root() => Ok(of_root.into()),
        None => user_dir(xdg, below_home).with_context(|| format!("HOME is not set; set {name}")),
    }
}

fn user_dir(xdg: &str, below_home: &str) -> Option<PathBuf> {
    let base = variable(xdg).or_else(|| Some(variable("HOME")?.join(below_home)))?;
    Some(base.join("hotcell"))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
