//! A guest's secrets, and the placeholders that it gets instead of brokered ones.

use std::collections::BTreeMap;

use hotcell_api::{
    Broker, Code, Error, HeaderRules, NetworkSpec, Result, SecretValue, from_base64,
};
use hotcell_egress::Identity;
use hotcell_egress::control::Brokered;
use hotcell_evidence::Masker;
use hotcell_protocol::{Provisions, escape_start};
use hotcell_runtime::random_hex;
use serde::{Deserialize, Serialize};

const MAX_SECRETS: usize = 32;
const MAX_NAME_BYTES: usize = 128;
/// A shorter secret would match too much unrelated output when it is masked.
const LEAST_BYTES: usize = 6;
const MAX_BYTES: usize = 16 << 10;
const MAX_BYTES_TOGETHER: usize = 64 << 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Secrets {
    values: BTreeMap<String, Vec<u8>>,
    placeholders: BTreeMap<String, String>,
    pub identity: Option<Identity>,
    #[serde(default)]
    pub headers: HeaderRules,
    /// The hosts with header rules. The proxy's identity covers them as well as the brokers' hosts.
    #[serde(default)]
    pub header_hosts: Vec<String>,
    /// Whether the identity covers any host, as download-only rules need.
    #[serde(default)]
    pub inspects_downloads: bool,
}

impl Secrets {
    /// Validates the secrets. Returns `None` if there are none, and the proxy needs no identity.
    pub fn new(
        given: &BTreeMap<String, SecretValue>,
        NetworkSpec { allow, brokers }: &NetworkSpec,
    ) -> Result<Option<Self>> {
        let inspects_downloads = allow.iter().any(|rule| rule.download_only);
        let mut secrets = Self { inspects_downloads, ..Self::default() };
        for (name, value) in given {
            secrets.values.insert(name.clone(), checked_value(name, value)?);
        }
        if given.len() > MAX_SECRETS
            || secrets.values.values().map(Vec::len).sum::<usize>() > MAX_BYTES_TOGETHER
        {
            return Err(Code::LimitExceeded.because(format!(
                "there can be at most {MAX_SECRETS} secrets, of 64 KiB together"
            )));
        }
        for Broker { secret: name, .. } in brokers {
            let value = secrets
                .values
                .get(name)
                .ok_or_else(|| invalid(name, "is brokered but not given; add --secret"))?;
            if !Broker::can_carry(value) {
                return Err(invalid(
                    name,
                    "has a line break or a control character, so no header can carry it",
                ));
            }
            secrets
                .placeholders
                .insert(name.clone(), format!("hotcell_placeholder_{}", random_hex::<12>()?));
        }
        secrets.certify(brokers)?;
        Ok((!given.is_empty() || inspects_downloads).then_some(secrets))
    }

    pub fn certify(&mut self, brokers: &[Broker]) -> Result<()> {
        let brokered = brokers.iter().flat_map(Broker::target).map(|(host, _)| host);
        let hosts: Vec<_> = brokered.chain(self.header_hosts.iter().cloned()).collect();
        let is_needed = !hosts.is_empty() || self.inspects_downloads;
        self.identity =
            is_needed.then(|| Identity::of(hosts, self.inspects_downloads)).transpose()?;
        Ok(())
    }

    /// Returns the masker for data from a guest. It omits brokered values, because a guest could
    /// guess one byte by byte from which of its bytes are held back.
    pub fn masker(&self) -> Result<Masker> {
        let given = self.values.iter().filter(|(name, _)| !self.placeholders.contains_key(*name));
        Ok(Masker::new(given.map(|(_, value)| value.as_slice())).map_err(anyhow::Error::from)?)
    }

    /// Returns the masker for data from a client, which includes brokered values.
    pub fn masker_with_brokered(&self) -> Result<Masker> {
        Ok(Masker::new(self.values.values().map(Vec::as_slice)).map_err(anyhow::Error::from)?)
    }

    /// Returns the secret files and variables for the guest. Each placeholder is also set as a
    /// variable, since that is where most tools look for a token.
    pub fn provisions(&self) -> Provisions {
        let file = |(name, value): (&String, &Vec<u8>)| {
            (
                name.clone(),
                self.placeholders
                    .get(name)
                    .map_or_else(|| value.clone(), |text| text.clone().into()),
            )
        };
        Provisions {
            caches: Vec::new(),
            secrets: self.values.iter().map(file).collect(),
            variables: self.placeholders.clone().into_iter().collect(),
            authority: self.identity.as_ref().map(|identity| identity.authority.clone()),
        }
    }

    pub fn brokered(&self, brokers: &[Broker]) -> Vec<Brokered> {
        let complete = |broker: &Broker| {
            let (placeholder, value) =
                self.placeholders.get(&broker.secret).zip(self.values.get(&broker.secret))?;
            Some(Brokered {
                broker: broker.clone(),
                placeholder: placeholder.clone(),
                value: value.clone(),
            })
        };
        brokers.iter().filter_map(complete).collect()
    }
}

fn checked_value(name: &str, given: &SecretValue) -> Result<Vec<u8>> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    if !(1..=MAX_NAME_BYTES).contains(&name.len())
        || !name.bytes().all(is_allowed)
        || name.starts_with('.')
    {
        return Err(invalid(
            name,
            "needs a name of up to 128 letters, digits, _, - and ., with no . first",
        ));
    }
    let value = match (&given.value, &given.value_base64) {
        (Some(text), None) => text.clone().into(),
        // The decoder's own error would quote a byte of the secret.
        (None, Some(exact)) => {
            from_base64("", exact).map_err(|_| invalid(name, "is not base64"))?
        }
        _ => return Err(invalid(name, "needs either value or value_base64")),
    };
    match value.trim_ascii().iter().filter(|byte| !b"\r\n".contains(byte)).count() {
        ..LEAST_BYTES => {
            Err(invalid(name, "has fewer than 6 bytes, which is too short to mask; use --env"))
        }
        _ if value.len() > MAX_BYTES => {
            Err(Error { code: Code::LimitExceeded, ..invalid(name, "is past the limit of 16 KiB") })
        }
        _ => Ok(value),
    }
}

fn invalid(name: &str, problem: &str) -> Error {
    Code::InvalidRequest.because(format!(
        "the secret \"{}\" {problem}",
        escape_start(name.as_bytes(), MAX_NAME_BYTES)
    ))
}
