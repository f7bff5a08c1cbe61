//! The arguments that set a host up, check it and stop it.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::{Profiles, duration};

#[derive(Args)]
pub struct Setup {
    /// Take `firecracker` and `jailer` from DIR from now on; "official" goes back to the release
    #[arg(long, value_name = "DIR")]
    pub firecracker: Option<PathBuf>,
    /// Run those binaries only inside the emulated host, and so take their version on trust
    #[arg(long, value_name = "VERSION", requires = "firecracker")]
    pub emulated_only: Option<String>,
    /// Only make this built-in template, which would otherwise be made on its first use
    #[arg(long, value_name = "NAME", value_parser = hotcell_api::OPTIONAL_TEMPLATES, conflicts_with = "firecracker")]
    pub template: Option<String>,
    /// Build the kernels and the templates again, with Debian's newest packages
    #[arg(long)]
    pub refresh: bool,
    /// Afterwards, write the assets to FILE, for another machine
    #[arg(long, value_name = "FILE", conflicts_with = "template")]
    pub export: Option<PathBuf>,
    /// Take the assets from such a file, which needs no internet and none of Debian's tools
    #[arg(long, value_name = "FILE", conflicts_with_all = ["template", "refresh"])]
    pub from: Option<PathBuf>,
    #[command(flatten)]
    pub profiles: Profiles,
}

#[derive(Args)]
pub struct Doctor {
    /// Prove the machine by using it, on a daemon of its own, and write a report that can be shared
    #[arg(long)]
    pub full: bool,
    /// The file for that report
    #[arg(
        short,
        long,
        value_name = "FILE",
        requires = "full",
        default_value = "hotcell-doctor.json"
    )]
    pub output: PathBuf,
    #[command(flatten)]
    pub profiles: Profiles,
}

#[derive(Args, Default)]
pub struct Down {
    /// Cut short what still runs after this long; it keeps its diff [default: server.drain_timeout]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Stop at once, and leave tasks and sandboxes running for the next daemon
    #[arg(long, conflicts_with = "timeout")]
    pub keep_running: bool,
}
