//! The flags of the benchmarks.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};

use super::Profiles;
use crate::commands::bench::Part;
use crate::commands::matrix::{Path, Sample};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Bench {
    #[command(subcommand)]
    pub suite: Option<Suite>,
    /// Samples of the quick measures; the slow ones take a fraction of that
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    pub runs: u16,
    /// Measure everything this often, and give each ratio's median and range
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    pub repeat: u8,
    /// Measure this template [default: base]
    #[arg(long, value_name = "NAME")]
    pub template: Option<String>,
    /// Measure the programs on this template too
    #[arg(long, value_name = "NAME")]
    pub second_template: Option<String>,
    /// Measure single tasks, and nothing else
    #[arg(long, conflicts_with = "only")]
    pub quick: bool,
    /// Measure single tasks, and these [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub only: Vec<Part>,
    /// The tasks of the burst
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub burst: u16,
    /// The VMs that idle
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(2..=4096))]
    pub vms: u16,
    /// How long they idle, up to an hour
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = idle_time)]
    pub idle: Duration,
    /// The files of the large repository
    #[arg(long, default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(1..=200_000))]
    pub files: u32,
}

#[derive(Subcommand)]
pub enum Suite {
    /// Try projects behind each profile, on a daemon of its own; exit 1 if anything escapes
    #[command(after_help = examples![
        "sudo hotcell bench matrix -o results --profiles container,gvisor",
    ])]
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

fn idle_time(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let range = Duration::from_secs(1)..=Duration::from_hours(1);
    range.contains(&time).then_some(time).ok_or_else(|| "it must be from 1s to 1h".into())
}
