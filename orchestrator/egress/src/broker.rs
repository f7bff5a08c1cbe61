//! Brokered secrets: the guest has only a placeholder, and the proxy puts the real value into the
//! requests that a broker allows.

use std::str::FromStr;

use hyper::Method;
use hyper::header::{HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Rule;

const USUAL_HEADERS: [&str; 6] =
    ["authorization", "x-api-key", "api-key", "x-auth-token", "private-token", "x-goog-api-key"];
const MAX_ITEMS: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Broker {
    /// The name of one of the secrets.
    pub secret: String,
    /// One name, with `:PORT` unless that is 443.
    pub host: String,
    /// By default all.
    #[serde(default)]
    pub methods: Vec<String>,
    /// Each also stands for what is below it. By default all.
    #[serde(default)]
    pub paths: Vec<String>,
    /// Where the placeholder is replaced. By default `Authorization` and the usual headers for keys.
    #[serde(default)]
    pub headers: Vec<String>,
}

impl Broker {
    /// Validates the broker, and returns the rule that lets the guest reach its host.
    pub fn rule(&self) -> Result<Rule, String> {
        let (name, port) = self.target()?;
        let is_method =
            |text: &String| text.parse::<Method>().is_ok() && *text == text.to_ascii_uppercase();
        if [&self.methods, &self.paths, &self.headers]
            .iter()
            .any(|list| list.len() > MAX_ITEMS || list.concat().len() > 4096)
        {
            Err(format!(
                "a broker takes at most {MAX_ITEMS} methods, paths and headers, in 4 KiB each"
            ))
        } else if !self.methods.iter().all(is_method) {
            Err("write a broker's methods in capitals, such as GET".into())
        } else if !self
            .paths
            .iter()
            .all(|path| has_no_traversal(path) && !path.contains(['*', '?']))
        {
            Err("a broker's path starts with /, has no .., * or ?, and stands for all that is below it".into())
        } else if !self
            .headers
            .iter()
            .all(|name| name.parse::<HeaderName>().is_ok_and(|name| name != "host"))
        {
            Err("a broker's headers must be names such as Authorization".into())
        } else {
            format!("{name}:{port}").parse()
        }
    }

    pub fn target(&self) -> Result<(String, u16), String> {
        let rule: Rule = self.host.parse()?;
        let port =
            rule.ports().map_or(Some(443), |ports| (ports.len() == 1).then_some(*ports.start()));
        let target = rule.exact_name().map(String::from).zip(port);
        target.ok_or_else(|| {
            "a secret is brokered to one host name and one port, without wildcards".into()
        })
    }

    /// Whether a secret's value is valid in an HTTP header.
    pub fn can_carry(value: &[u8]) -> bool {
        HeaderValue::from_bytes(value.trim_ascii()).is_ok()
    }

    pub(crate) fn permits(&self, method: &Method, path: &str) -> bool {
        let wanted = with_plain_scopes(path);
        let is_below = |top: &String| {
            // Git's URL of `/acme/app` is `/acme/app.git`.
            let rest = wanted.strip_prefix(with_plain_scopes(top).trim_end_matches('/'));
            rest.is_some_and(|rest| {
                rest.is_empty() || rest.starts_with('/') || rest.starts_with(".git/")
            })
        };
        (self.methods.is_empty() || self.methods.iter().any(|allowed| allowed == method.as_str()))
            && (self.paths.is_empty()
                || (has_no_traversal(path) && self.paths.iter().any(is_below)))
    }

    pub(crate) fn fills(&self, header: &HeaderName) -> bool {
        match self.headers.is_empty() {
            true => USUAL_HEADERS.contains(&header.as_str()),
            false => self.headers.iter().any(|name| name.eq_ignore_ascii_case(header.as_str())),
        }
    }
}

/// Writes npm's `@scope%2fname` as `@scope/name`. Any other encoded slash stays, since a server
/// may take it for part of a name.
fn with_plain_scopes(path: &str) -> String {
    let segments = path.split('/').map(|segment| match segment.to_ascii_lowercase().find("%2f") {
        Some(at) if segment.starts_with('@') => {
            format!("{}/{}", &segment[..at], &segment[at + 3..])
        }
        _ => segment.into(),
    });
    Vec::from_iter(segments).join("/")
}

/// Whether a path is free of `..`, however a server may decode it.
fn has_no_traversal(path: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let leads_up = |name: &str| {
        name.split([';', '\0', '?', '#']).next().is_some_and(|name| name.trim() == "..")
    };
    let is_encoded_again = percent_decode_str(&decoded).decode_utf8_lossy() != decoded;
    path.starts_with('/') && !is_encoded_again && !decoded.split(['/', '\\']).any(leads_up)
}

impl FromStr for Broker {
    type Err = String;

    /// `NAME=[METHOD,... ]HOST[:PORT][/PATH]`
    fn from_str(text: &str) -> Result<Self, String> {
        let (secret, rest) =
            text.split_once('=').ok_or("write NAME=HOST, or NAME='GET,POST HOST/PATH'")?;
        let (methods, place) = rest.split_once(' ').unwrap_or(("", rest));
        let place = place.strip_prefix("https://").unwrap_or(place);
        let (host, path) = place.split_at(place.find('/').unwrap_or(place.len()));
        let list =
            |text: &str, separator| text.split_terminator(separator).map(String::from).collect();
        let broker = Self {
            secret: secret.into(),
            host: host.into(),
            methods: list(methods, ','),
            paths: list(path, ' '),
            headers: Vec::new(),
        };
        broker.rule().map(|_| broker)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_covers_the_spellings_of_npm_and_git_and_no_more() {
        for (top, allowed, refused) in [
            ("/@acme", "/@acme%2fpkg /@acme%2Fpkg /@acme/pkg/-/a.tgz", "/@acmes%2fpkg /@acme%2f.."),
            ("/npm/@acme/pkg", "/npm/@acme%2fpkg", "/npm/@acme%2fpkgs /npm/@acme%2fpkg%2fx"),
            ("/@acme%2fpkg", "/@acme%2fpkg /@acme/pkg/-/a.tgz", "/@acme%2fother"),
            (
                "/acme/app",
                "/acme/app.git/info/refs",
                "/acme/app.github/x /acme/app%2fx /acme/app.js",
            ),
        ] {
            let broker: Broker = format!("T=a.example{top}").parse().unwrap();
            for (paths, verdict) in [(allowed, true), (refused, false)] {
                for path in paths.split(' ') {
                    assert_eq!(broker.permits(&Method::GET, path), verdict, "{top} {path}");
                }
            }
        }
    }

    #[test]
    fn no_spelling_of_a_path_leaves_its_limit() {
        let broker: Broker = "T=GET,HEAD api.example/repos/me".parse().unwrap();
        for path in ["/repos/me", "/repos/me/", "/repos/me/@scope%2fname", "/repos/me/a..b"] {
            assert!(
                broker.permits(&Method::GET, path) && !broker.permits(&Method::POST, path),
                "{path}"
            );
        }
        for rest in [
            "nace",
            "/../you",
            "/%2e%2E/you",
            "/..%2fyou",
            "/%252e%252e/you",
            "/..;/you",
            "/..\\you",
            "/x/../..",
        ] {
            assert!(!broker.permits(&Method::GET, &format!("/repos/me{rest}")), "{rest}");
        }
        for text in [
            "T=*.example",
            "T=1.1.1.1",
            "T=a.example:*",
            "T=get a.example",
            "T=a.example/x/*",
            "a.example",
        ] {
            assert!(text.parse::<Broker>().is_err(), "{text}");
        }
    }
}
