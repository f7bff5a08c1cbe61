//! The command line of `hotcell template`.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, Subcommand};

use super::{Containment, duration, size, variable};

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// Make a template of an OCI image
    #[command(after_help = examples!["hotcell template import py python:3.13-slim --pool 2"])]
    Import(Import),
    /// Make a template of a Dockerfile, a devcontainer.json or a TOML file
    #[command(after_help = examples![
        "hotcell template build . --name app --allow packages.example",
        "hotcell template build Dockerfile --target test --build-arg VERSION=3",
    ])]
    Build(Box<Build>),
    /// Make a template of what a sandbox has changed outside its workspace
    #[command(after_help = examples!["hotcell template save SANDBOX tools"])]
    Save {
        sandbox: String,
        name: String,
        /// How many warm VMs to keep [default: as before, or 1]
        #[arg(long, value_name = "N")]
        pool: Option<u16>,
        /// Sign it with this Ed25519 key before it gets its name
        #[arg(long, value_name = "KEY_FILE")]
        sign: Option<PathBuf>,
    },
    /// List the templates with their pools
    #[command(after_help = examples!["hotcell template list"])]
    List,
    /// Give a name to a template, or change its pool
    #[command(after_help = examples!["hotcell template tag stable web --pool 4"])]
    Tag {
        name: String,
        #[arg(value_name = "DIGEST|NAME")]
        template: String,
        /// How many warm VMs to keep [default: as before, or 1]
        #[arg(long, value_name = "N")]
        pool: Option<u16>,
    },
    /// Sign a template, and print the public key for trust.keys
    #[command(after_help = examples!["hotcell template sign web --key signer.pem"])]
    Sign {
        #[arg(value_name = "DIGEST|NAME")]
        template: String,
        /// As `openssl genpkey -algorithm ed25519` writes it
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
    /// Remove a name, and a template that then has none; its guests live on
    #[command(after_help = examples!["hotcell template rm web"])]
    Rm {
        #[arg(value_name = "DIGEST|NAME")]
        template: String,
    },
}

#[derive(Args)]
pub struct Import {
    pub name: String,
    /// [HOST/]NAME[:TAG][@DIGEST], oci:DIR[:TAG], docker-archive:FILE or oci-archive:FILE
    pub source: String,
    #[command(flatten)]
    pub template: NewTemplate,
}

#[derive(Args)]
pub struct Build {
    /// The file, or a directory that has one
    pub path: PathBuf,
    /// Name it so [default: the TOML file's `name`, or the directory's]
    #[arg(long)]
    pub name: Option<String>,
    /// Set an ARG; NAME alone passes on its value here
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub build_arg: Vec<(String, String)>,
    /// Build this stage, in place of the last
    #[arg(long, value_name = "STAGE")]
    pub target: Option<String>,
    /// The directory that files are copied from [default: the file's own]
    #[arg(long, value_name = "DIR")]
    pub context: Option<PathBuf>,
    /// Run every step, even one that is cached
    #[arg(long)]
    pub no_cache: bool,
    /// Kill a step after this long [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub template: NewTemplate,
    #[command(flatten)]
    pub containment: Containment,
}

#[derive(Args)]
pub struct NewTemplate {
    /// First try HOST[/PREFIX] for Docker Hub, or REGISTRY=HOST[/PREFIX] for another
    #[arg(long, value_delimiter = ',')]
    #[arg(env = "HOTCELL_REGISTRY_MIRRORS", hide_env_values = true)]
    pub mirror: Vec<String>,
    #[command(flatten)]
    pub machine: Machine,
    /// How many warm VMs to keep [default: as before, or 1]
    #[arg(long, value_name = "N")]
    pub pool: Option<u16>,
    /// Run commands as this user, in place of the image's
    #[arg(long, value_name = "NAME|UID[:GID]")]
    pub user: Option<String>,
    /// Start commands here, in place of the workspace
    #[arg(long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// Put the workspace here, in place of /workspace
    #[arg(long, value_name = "PATH")]
    pub workspace: Option<String>,
    /// Sign it with this Ed25519 key before it gets its name
    #[arg(long, value_name = "KEY_FILE")]
    pub sign: Option<PathBuf>,
}

#[derive(Args)]
pub struct Machine {
    /// How many vCPUs [default: the template's]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u8>,
    /// How much memory [default: the template's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<ByteSize>,
}
