//! The flags of the benchmarks.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::Profiles;
use crate::commands::matrix::{Path, Sample};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Bench {
    #[command(subcommand)]
    pub suite: Option<Suite>,
    /// Samples of the quick measures; the slow ones take a fraction of that
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    pub runs: u16,
    /// Measure this template [default: base]
    #[arg(long, value_name = "NAME")]
    pub template: Option<String>,
}

#[derive(Subcommand)]
pub enum Suite {
    /// Try projects behind each profile, on a daemon of its own; exit 1 if anything escapes
    Matrix(Matrix),
}

#[derive(Args)]
#[command(mut_arg("profiles", |flag| flag.help("Of microvm, gvisor and container, the ones to try [default: all]")))]
pub struct Matrix {
    /// The directory for matrix.json and matrix.html
    #[arg(short, long, value_name = "DIR")]
    pub output: PathBuf,
    #[command(flatten)]
    pub profiles: Profiles,
    /// A TOML file that describes a project of yours
    #[arg(long, value_name = "FILE")]
    pub project: Vec<PathBuf>,
    /// The built-in projects to try [default: all, or none with --project]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub samples: Vec<Sample>,
    /// The paths to take [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub paths: Vec<Path>,
    /// Runs of each cell
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub runs: u16,
    /// Name what has got worse since this matrix.json
    #[arg(long, value_name = "FILE")]
    pub compare: Option<PathBuf>,
}
