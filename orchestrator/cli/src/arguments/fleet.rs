//! The flags and subcommands for a fleet.

use clap::{Args, Subcommand, ValueEnum};
use hotcell_api::HostKey;
use hotcell_home::config::Config;

/// `up` hands both on in the environment, where no other user sees a password.
#[derive(Args, Clone, Default)]
pub struct Fleet {
    /// Join or found a fleet on these NATS servers, in place of fleet.nats
    #[arg(long, value_name = "URL,...", env = Self::NATS_VARIABLE, hide_env_values = true)]
    pub nats: Option<String>,
    /// The fleet's bucket, in place of fleet.s3; the AWS_* variables say how to reach it
    #[arg(long, value_name = "s3://BUCKET", env = Self::S3_VARIABLE)]
    pub s3: Option<String>,
}

impl Fleet {
    pub const NATS_VARIABLE: &str = "HOTCELL_NATS";
    pub const S3_VARIABLE: &str = "HOTCELL_S3";

    /// Returns the environment that passes these flags to a daemon. An empty value means unset.
    pub fn variables(&self) -> [(&str, String); 2] {
        [(Self::NATS_VARIABLE, &self.nats), (Self::S3_VARIABLE, &self.s3)]
            .map(|(name, it)| (name, it.clone().unwrap_or_default()))
    }

    pub fn apply_to(&self, config: &mut Config) {
        for (given, setting) in
            [(&self.nats, &mut config.fleet.nats), (&self.s3, &mut config.fleet.s3)]
        {
            *setting = given.clone().filter(|url| !url.is_empty()).or(setting.take());
        }
    }
}

#[derive(Subcommand)]
pub enum HostCommand {
    /// List the hosts of the fleet
    #[command(after_help = examples!["hotcell host list"])]
    List,
    /// Have a host take no new work and give up its paused sandboxes; what runs there runs on
    #[command(after_help = examples!["hotcell host drain --wait", "hotcell host drain HOST --undo"])]
    Drain {
        /// By default the one that answers
        #[arg(value_name = "HOST")]
        name: Option<String>,
        /// Let it take work again
        #[arg(long)]
        undo: bool,
        /// Return only when it holds nothing
        #[arg(long, conflicts_with = "undo")]
        wait: bool,
    },
    /// Replace a key while the daemon serves
    #[command(after_help = examples!["hotcell host rotate receipts"])]
    Rotate { key: RotatedKey },
    /// Put a host out of the fleet for good; revoke its access to S3 and NATS first
    #[command(after_help = examples!["hotcell host expel HOST"])]
    Expel {
        #[arg(value_name = "HOST")]
        name: String,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RotatedKey {
    /// The key that signs this host's receipts; earlier receipts still verify
    Receipts,
    /// The key that encrypts secrets and, in a fleet, the one that all hosts share
    Secrets,
    /// The key of the tokens of services and of E2B's API; all of those stop working
    Tokens,
}

impl From<RotatedKey> for HostKey {
    fn from(key: RotatedKey) -> Self {
        match key {
            RotatedKey::Receipts => Self::Receipts,
            RotatedKey::Secrets => Self::Secrets,
            RotatedKey::Tokens => Self::Tokens,
        }
    }
}
