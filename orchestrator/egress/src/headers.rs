//! Headers that the proxy adds to a guest's HTTPS requests. Unlike with a broker, the guest sends
//! no placeholder.

use std::collections::BTreeMap;

use hotcell_evidence::Masker;
use hotcell_protocol::escape_start;
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::rule::is_host_name;

const MAX_HOSTS: usize = 32;
const MAX_BYTES: usize = 64 << 10;
/// These headers decide where a request goes or where it ends, so no rule may set them.
const FRAMING: [&str; 5] = ["host", "content-length", "transfer-encoding", "connection", "upgrade"];
/// A header counts as a credential if its name contains one of these words. Masking other values,
/// such as a media type, would corrupt ordinary replies.
const CREDENTIAL_WORDS: [&str; 8] =
    ["auth", "cookie", "credential", "key", "password", "secret", "session", "token"];
/// A shorter value is not masked, because it would match too much unrelated text.
const LEAST_CREDENTIAL_BYTES: usize = 8;

/// The headers to set for each host. A key is a name in lower case, or `*.DOMAIN`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HeaderRules(pub BTreeMap<String, BTreeMap<String, String>>);

impl std::fmt::Debug for HeaderRules {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl HeaderRules {
    pub fn check(&self) -> Result<(), String> {
        let shown = |text: &str| escape_start(text.as_bytes(), 100);
        let mut headers = self.0.values().flatten();
        let bytes: usize = headers.clone().map(|(name, value)| name.len() + value.len()).sum();
        let is_bad_host = |host: &&String| !is_host_name(host.strip_prefix("*.").unwrap_or(host));
        let is_bad_header = |(name, value): &(&String, &String)| {
            !name.parse::<HeaderName>().is_ok_and(|name| !FRAMING.contains(&name.as_str()))
                || value.parse::<HeaderValue>().is_err()
        };
        if self.0.len() > MAX_HOSTS || bytes > MAX_BYTES {
            Err(format!("headers can be set for at most {MAX_HOSTS} hosts, in 64 KiB together"))
        } else if let Some(host) = self.0.keys().find(is_bad_host) {
            Err(format!("headers are set for a name or *.DOMAIN, not \"{}\"", shown(host)))
        } else if let Some((name, _)) = headers.find(is_bad_header) {
            Err(format!("the header \"{}\" cannot be set, or not to that value", shown(name)))
        } else {
            Ok(())
        }
    }

    /// The headers for this exact name, or else those of the closest wildcard that matches it.
    pub(crate) fn of(&self, name: &str) -> Option<&BTreeMap<String, String>> {
        let mut domains = name.match_indices('.').map(|(at, _)| format!("*{}", &name[at..]));
        self.0.get(name).or_else(|| domains.find_map(|domain| self.0.get(&domain)))
    }

    /// Builds a masker for the credentials that are set for this host. It finds them with or
    /// without a scheme such as `Bearer`.
    pub(crate) fn masker_of(&self, host: &str) -> anyhow::Result<Masker> {
        let headers = self.of(host).into_iter().flatten().filter(|(name, _)| {
            CREDENTIAL_WORDS.iter().any(|word| name.to_ascii_lowercase().contains(word))
        });
        let words = headers.flat_map(|(_, value)| value.split([' ', ';']));
        Ok(Masker::new(words.filter(|it| it.len() >= LEAST_CREDENTIAL_BYTES).map(str::as_bytes))?)
    }

    pub(crate) fn apply(&self, name: &str, headers: &mut HeaderMap) {
        for (name, value) in self.of(name).into_iter().flatten() {
            if let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.parse()) {
                headers.insert(name, value);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(rules: &[(&str, &str, &str)]) -> HeaderRules {
        let rule = |&(host, name, value): &(&str, &str, &str)| {
            (host.into(), [(name.into(), value.into())].into())
        };
        HeaderRules(rules.iter().map(rule).collect())
    }

    #[test]
    fn only_credentials_are_masked() {
        let is_masked = |header, value: &str| {
            let masker = rules(&[("a.test", header, value)]).masker_of("a.test").unwrap();
            masker.finds(value.rsplit(' ').next().unwrap().as_bytes())
        };
        assert!(
            is_masked("Authorization", "Bearer 0123456789") && is_masked("X-API-Key", "abcdefgh")
        );
        assert!(!is_masked("Accept", "application/json") && !is_masked("X-Key", "one"));
    }

    #[test]
    fn the_closest_rule_alone_counts() {
        let rules =
            rules(&[("*.test", "a", "wide"), ("*.b.test", "a", "near"), ("c.b.test", "a", "own")]);
        let value = |name| rules.of(name).map(|headers| headers["a"].as_str());
        assert_eq!(
            ["c.b.test", "d.c.b.test", "b.test", "test", "xtest"].map(value),
            [Some("own"), Some("near"), Some("wide"), None, None]
        );
    }

    #[test]
    fn no_rule_can_redirect_or_split_a_request() {
        assert_eq!(rules(&[("*.a.test", "X-Key", "1")]).check(), Ok(()));
        for bad in [("a.test", "Host", "b.test"), ("a.test", "a", "1\r\nb: 2"), ("*", "a", "1")] {
            assert!(rules(&[bad]).check().is_err(), "{bad:?}");
        }
    }
}
