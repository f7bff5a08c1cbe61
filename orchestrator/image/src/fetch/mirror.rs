//! A registry that serves the images of another.

use std::str::FromStr;

use oci_spec::distribution::Reference;
use serde::{Deserialize, Serialize};

use super::{FetchError, Source};

/// `[REGISTRY=]HOST[/PREFIX]`, where the registry is Docker Hub by default.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mirror {
    registry: String,
    host: String,
    /// Empty, or a path that ends with a slash.
    prefix: String,
}

impl FromStr for Mirror {
    type Err = FetchError;

    /// An error never quotes `text`, in which somebody may have put a password.
    fn from_str(text: &str) -> Result<Self, FetchError> {
        let (registry, location) = text.split_once('=').unwrap_or(("docker.io", text));
        // Docker's `registry-mirrors` are URLs, and people copy them.
        let location = location.trim().trim_start_matches("https://").trim_end_matches('/');
        let (host, prefix) = location.split_once('/').unwrap_or((location, ""));
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        let is_made_of = |text: &str, others: &str| {
            text.chars().all(|it| it.is_ascii_alphanumeric() || others.contains(it))
        };
        let is_host =
            |text: &str| !text.is_empty() && !text.ends_with(':') && is_made_of(text, ".-:[]");
        if !(is_host(registry.trim()) && is_host(host) && is_made_of(&prefix, "._-/")) {
            return Err(FetchError::BadMirror);
        }
        Ok(Self { registry: registry.trim().into(), host: host.into(), prefix })
    }
}

impl TryFrom<String> for Mirror {
    type Error = FetchError;

    fn try_from(text: String) -> Result<Self, FetchError> {
        text.parse()
    }
}

impl From<Mirror> for String {
    fn from(Mirror { registry, host, prefix }: Mirror) -> Self {
        format!("{registry}={host}/{prefix}")
    }
}

impl Mirror {
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Returns the same image in this mirror, if it mirrors the registry of `source`.
    pub fn locate(&self, source: &Source) -> Option<Source> {
        let Source::Registry(image) = source else { return None };
        if !image.registry().eq_ignore_ascii_case(&self.registry) {
            return None;
        }
        let (host, name) = (self.host.clone(), format!("{}{}", self.prefix, image.repository()));
        Some(Source::Registry(match image.digest() {
            Some(digest) => Reference::with_digest(host, name, digest.into()),
            None => Reference::with_tag(host, name, image.tag().unwrap_or("latest").into()),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_stands_only_for_its_own_registry() {
        let pinned = format!("app@sha256:{}", "a".repeat(64));
        for (mirror, image, located) in [
            ("m.test", "python:3", Some("m.test/library/python:3".into())),
            ("https://m.test:5000/hub/", "a/b", Some("m.test:5000/hub/a/b:latest".into())),
            ("m.test", &pinned, Some(format!("m.test/library/{pinned}"))),
            ("r.test=m.test/r", "r.test/a:1", Some("m.test/r/a:1".into())),
            ("r.test=m.test", "python", None),
            ("m.test", "r.test/a", None),
            ("m.test", "oci:dir", None),
        ] {
            let found = mirror.parse::<Mirror>().unwrap().locate(&image.parse().unwrap());
            assert_eq!(found, located.map(|name: String| name.parse().unwrap()), "{mirror}");
        }
        for bad in ["", "=m.test", "r.test=", "me:hunter2@m.test", "http://m.test", "m.test/a?b"] {
            assert!(bad.parse::<Mirror>().is_err(), "{bad}");
        }
    }
}
