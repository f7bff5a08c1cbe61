//! The `[fleet]` table of `config.toml`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use hotcell_api::check_name;
use serde::Deserialize;

use super::{Tls, within};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fleet {
    pub nats: Option<String>,
    pub s3: Option<String>,
    pub name: String,
    pub nats_credentials: Option<PathBuf>,
    pub nats_ca: Option<PathBuf>,
    pub nats_tls: Option<Tls>,
    pub replicas: Option<usize>,
    pub stream_size: Option<ByteSize>,
    pub listen: Option<SocketAddr>,
    pub advertise: Option<String>,
    #[serde(with = "humantime_serde")]
    pub host_timeout: Duration,
}

impl Default for Fleet {
    fn default() -> Self {
        Self {
            nats: None,
            s3: None,
            name: "hotcell".into(),
            nats_credentials: None,
            nats_ca: None,
            nats_tls: None,
            replicas: None,
            stream_size: None,
            listen: None,
            advertise: None,
            host_timeout: Duration::from_secs(30),
        }
    }
}

impl Fleet {
    /// The URLs of NATS and of S3, or `None` for a host that stands alone.
    pub fn services(&self) -> Result<Option<(&str, &str)>> {
        match (&self.nats, &self.s3) {
            (Some(nats), Some(s3)) => Ok(Some((nats, s3))),
            (None, None) => Ok(None),
            (Some(_), None) => bail!("a fleet needs S3 too; give --s3, or set fleet.s3"),
            (None, Some(_)) => bail!("a fleet needs NATS too; give --nats, or set fleet.nats"),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        check_name("fleet.name", &self.name)?;
        within(
            "fleet.host_timeout",
            self.host_timeout,
            Duration::from_secs(3),
            Duration::from_hours(1),
        )?;
        within("fleet.replicas", self.replicas.unwrap_or(1), 1, 5)?;
        let least = ByteSize::mib(16);
        within("fleet.stream_size", self.stream_size.unwrap_or(least), least, ByteSize::pib(1))?;
        let is_address = |address: &String| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-.:[]".contains(&byte);
            let has_port = |(host, port): (&str, &str)| {
                !host.is_empty() && port.parse::<u16>().is_ok_and(|it| it > 0)
            };
            address.bytes().all(is_allowed) && address.rsplit_once(':').is_some_and(has_port)
        };
        ensure!(self.advertise.iter().all(is_address), "fleet.advertise must be like HOST:PORT");
        ensure!(
            self.advertise.is_none() || self.listen.is_some_and(|it| it.port() > 0),
            "fleet.advertise needs fleet.listen, with a port"
        );
        Ok(())
    }
}
