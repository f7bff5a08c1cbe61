//! The command line of `hotcell template`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, Subcommand};

use super::size;

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// Make a template of an OCI image
    #[command(after_help = examples!["hotcell template import py python:3.13-slim --pool 2"])]
    Import(Import),
    /// Make a template by the steps of a TOML file
    #[command(after_help = examples!["hotcell template build template.toml"])]
    Build {
        file: PathBuf,
        /// Name it so, in place of the file's `name`
        #[arg(long)]
        name: Option<String>,
        /// Run every step, even one that is cached
        #[arg(long)]
        no_cache: bool,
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
    /// Start commands here, in place of the image's working directory
    #[arg(long, value_name = "DIR")]
    pub workdir: Option<String>,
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
