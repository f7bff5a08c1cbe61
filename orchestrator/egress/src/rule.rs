//! One rule: `[download+]HOST[:PORT]`.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use hotcell_protocol::escape_start;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::address::{RESERVED, canonical, special_block};

pub const WEB_PORTS: [u16; 2] = [80, 443];
const DOWNLOAD_PREFIX: &str = "download+";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    host: Host,
    /// `None` stands for [`WEB_PORTS`].
    ports: Option<RangeInclusive<u16>>,
    /// It allows only HTTP requests that read.
    pub download_only: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Host {
    /// Every name, and every public address.
    Any,
    Name(String),
    /// Every subdomain, at any depth. The string starts with the dot.
    Below(String),
    Range(IpNet),
    /// `@NAME`. It allows nothing until [`RuleSets::expand`] has replaced it.
    Set(String),
}

/// The sets of rules that an operator has named.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, Vec<Rule>>")]
pub struct RuleSets(pub BTreeMap<String, Vec<Rule>>);

impl RuleSets {
    /// Replaces each `@NAME` with that set's rules.
    pub fn expand(&self, rules: &[Rule]) -> Result<Vec<Rule>, String> {
        let mut expanded = Vec::new();
        for rule in rules {
            let Host::Set(name) = &rule.host else {
                expanded.push(rule.clone());
                continue;
            };
            let known = Vec::from_iter(self.0.keys().map(|name| format!("@{name}")));
            let set = self.0.get(name).ok_or_else(|| match known.is_empty() {
                true => format!("there is no set @{name}; an operator can add it to egress.sets"),
                false => format!("there is no set @{name}; choose one of: {}", known.join(", ")),
            })?;
            expanded.extend(set.iter().map(|member| Rule {
                download_only: member.download_only || rule.download_only,
                ..member.clone()
            }));
        }
        Ok(expanded)
    }
}

impl TryFrom<BTreeMap<String, Vec<Rule>>> for RuleSets {
    type Error = &'static str;

    fn try_from(sets: BTreeMap<String, Vec<Rule>>) -> Result<Self, Self::Error> {
        if !sets.keys().all(|name| is_set_name(name)) {
            Err(SET_NAME_ADVICE)
        } else if sets.values().flatten().any(|rule| matches!(rule.host, Host::Set(_))) {
            Err("a set cannot hold another; list its rules")
        } else {
            Ok(Self(sets))
        }
    }
}

const SET_NAME_ADVICE: &str = "a set's name has up to 63 lower-case letters, digits, _ and -";

fn is_set_name(name: &str) -> bool {
    (1..64).contains(&name.len())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
}

impl Rule {
    /// Any public address, on any port.
    pub const PUBLIC: Self =
        Self { host: Host::Any, ports: Some(1..=u16::MAX), download_only: false };

    pub fn for_downloads(self) -> Self {
        Self { download_only: true, ..self }
    }

    /// Whether it allows hosts that it does not name.
    pub fn has_wildcard(&self) -> bool {
        matches!(self.host, Host::Any | Host::Below(_))
    }

    /// The text of the shortest rule that allows this host and port.
    pub fn text_for(host: &str, port: u16) -> String {
        match (WEB_PORTS.contains(&port), host.contains(':')) {
            (true, _) => host.into(),
            (false, true) => format!("[{host}]:{port}"),
            (false, false) => format!("{host}:{port}"),
        }
    }

    pub(crate) fn exact_name(&self) -> Option<&str> {
        if let Host::Name(name) = &self.host { Some(name) } else { None }
    }

    pub(crate) fn ports(&self) -> Option<RangeInclusive<u16>> {
        self.ports.clone()
    }

    pub(crate) fn takes_addresses(&self) -> bool {
        matches!(self.host, Host::Any | Host::Range(_))
    }

    pub(crate) fn has_port(&self, port: u16) -> bool {
        self.ports.as_ref().map_or(WEB_PORTS.contains(&port), |ports| ports.contains(&port))
    }

    pub(crate) fn has_name(&self, name: &str) -> bool {
        match &self.host {
            Host::Any => true,
            Host::Name(own) => own == name,
            Host::Below(domain) => name.ends_with(domain),
            Host::Range(_) | Host::Set(_) => false,
        }
    }

    /// A wide range does not open special addresses by accident. The range must lie within the
    /// address's special block. For one of the host's own addresses, it must be exactly that
    /// address.
    pub(crate) fn has_address(&self, address: IpAddr, is_host: bool) -> bool {
        let block = if is_host {
            Some(address.into())
        } else {
            special_block(address).map(|(block, _)| block)
        };
        match &self.host {
            Host::Any => block.is_none(),
            Host::Range(range) => {
                range.contains(&address) && block.is_none_or(|block: IpNet| block.contains(range))
            }
            Host::Name(_) | Host::Below(_) | Host::Set(_) => false,
        }
    }

    /// Whether `ceiling` allows everything that this rule allows.
    pub fn is_within(&self, ceiling: &[Self]) -> bool {
        let mut wider: Vec<_> = ceiling
            .iter()
            .filter(|other| other.covers_host(&self.host))
            .flat_map(Self::port_ranges)
            .collect();
        wider.sort_by_key(|ports| *ports.start());
        self.port_ranges().into_iter().all(|wanted| {
            let step =
                |next: u32, ports: &RangeInclusive<u16>| match u32::from(*ports.start()) <= next {
                    true => next.max(u32::from(*ports.end()) + 1),
                    false => next,
                };
            wider.iter().fold(u32::from(*wanted.start()), step) > u32::from(*wanted.end())
        })
    }

    /// The intersection of this rule and `ceiling`.
    pub fn narrowed_to(&self, ceiling: &[Self]) -> Vec<Self> {
        if self.is_within(ceiling) {
            return vec![self.clone()];
        }
        let mut shared = Vec::new();
        for other in ceiling {
            let host = match (other.covers_host(&self.host), self.covers_host(&other.host)) {
                (true, _) => &self.host,
                (_, true) => &other.host,
                _ => continue,
            };
            for own in self.port_ranges() {
                let overlap = |it: RangeInclusive<u16>| {
                    *it.start().max(own.start())..=*it.end().min(own.end())
                };
                let ports =
                    other.port_ranges().into_iter().map(overlap).filter(|it| !it.is_empty());
                shared.extend(ports.map(|ports| Self {
                    host: host.clone(),
                    ports: Some(ports),
                    ..*self
                }));
            }
        }
        shared
    }

    fn port_ranges(&self) -> Vec<RangeInclusive<u16>> {
        self.ports
            .clone()
            .map_or_else(|| WEB_PORTS.map(|port| port..=port).into(), |ports| vec![ports])
    }

    fn covers_host(&self, host: &Host) -> bool {
        let is_special = |range: &IpNet| {
            special_block(range.network()).is_some_and(|(block, _)| block.contains(range))
        };
        match (&self.host, host) {
            (_, Host::Set(_)) => false,
            (Host::Any, Host::Range(range)) => !is_special(range),
            (Host::Range(own), Host::Range(range)) => {
                own.contains(range) && is_special(own) == is_special(range)
            }
            (_, Host::Name(name) | Host::Below(name)) => self.has_name(name),
            (own, _) => *own == Host::Any,
        }
    }
}

/// Whether `name` is a host name in lower case. The last label must not be a number, because a
/// resolver could read such a name as an address.
pub(crate) fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
    };
    let last = name.rsplit('.').next().unwrap_or_default();
    let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
    name.len() <= 253 && name.split('.').all(is_label) && !is_number
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (text, download_only) =
                text.strip_prefix(DOWNLOAD_PREFIX).map_or((text, false), |rest| (rest, true));
            if text.contains("://") {
                return Err("leave out the scheme and the path");
            } else if let Some(name) = text.strip_prefix('@') {
                let set = Self { host: Host::Set(name.into()), ports: None, download_only };
                return is_set_name(name).then_some(set).ok_or(SET_NAME_ADVICE);
            }
            let (host, ports) = match text.rsplit_once(':') {
                Some((host, ports)) if host.ends_with(']') || !host.contains(':') => {
                    (host, Some(ports))
                }
                _ => (text, None),
            };
            let host =
                host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
            let no_port = "a port is a number from 1 to 65535, a range such as 8000-8999, or *";
            Ok(Self {
                host: parse_host(host)?,
                ports: ports.map(|ports| parse_ports(ports).ok_or(no_port)).transpose()?,
                download_only,
            })
        };
        parse().map_err(|advice| {
            format!("\"{}\" is no rule: {advice}", escape_start(text.as_bytes(), 100))
        })
    }
}

fn parse_host(text: &str) -> Result<Host, &'static str> {
    if let Ok(range) =
        text.parse().or_else(|_| text.parse().map(|address| IpNet::from(canonical(address))))
    {
        return match special_block(range.network()) {
            _ if range != range.trunc() => Err("the address of a range must be its first"),
            Some((block, RESERVED)) if block.contains(&range) => {
                Err("nothing can be reached at a reserved address")
            }
            _ => Ok(Host::Range(range)),
        };
    }
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    match name.strip_prefix("*.") {
        _ if text == "*" => Ok(Host::Any),
        Some(domain) if is_host_name(domain) => Ok(Host::Below(format!(".{domain}"))),
        None if is_host_name(&name) => Ok(Host::Name(name)),
        _ => Err(
            "write a name in ASCII, *.DOMAIN, an address, a range such as 10.0.0.0/8, or *, with :PORT if you like",
        ),
    }
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) =
        if text == "*" { ("1", "65535") } else { text.split_once('-').unwrap_or((text, text)) };
    Some(first.parse().ok()?..=last.parse().ok()?)
        .filter(|ports| !ports.is_empty() && *ports.start() > 0)
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match &self.host {
            Host::Any => "*".into(),
            Host::Name(name) => name.clone(),
            Host::Below(domain) => format!("*{domain}"),
            Host::Set(name) => format!("@{name}"),
            Host::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                range.addr().to_string()
            }
            Host::Range(range) => range.to_string(),
        };
        f.write_str(if self.download_only { DOWNLOAD_PREFIX } else { "" })?;
        let Some(ports) = &self.ports else { return f.write_str(&host) };
        if host.contains(':') { write!(f, "[{host}]:") } else { write!(f, "{host}:") }?;
        match (*ports.start(), *ports.end()) {
            (1, u16::MAX) => f.write_str("*"),
            (first, last) if first == last => write!(f, "{first}"),
            (first, last) => write!(f, "{first}-{last}"),
        }
    }
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rules(list: &str) -> Vec<Rule> {
        list.split_whitespace().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn a_malformed_rule_is_refused_with_advice() {
        for (text, advice) in [
            ("https://a.example", "scheme"),
            ("a.example:0", "port"),
            ("a.example:9-8", "port"),
            ("a.example:", "port"),
            ("10.0.0.1/8", "its first"),
            ("0.0.0.0", "reserved"),
            ("a.*.example", "write a name"),
            ("*example", "write a name"),
            ("", "write a name"),
            ("2130706433", "write a name"),
            ("0x7f.1", "write a name"),
            ("a.example/x", "write a name"),
            ("bücher.example", "ASCII"),
        ] {
            assert!(text.parse::<Rule>().unwrap_err().contains(advice), "{text}");
        }
    }

    #[test]
    fn a_ceiling_must_cover_all_of_a_rule() {
        for (ceiling, within, beyond) in [
            (
                "*:*",
                "a.example:22 *.example * 8.8.8.0/24 0.0.0.0/0:*",
                "10.0.0.1 127.0.0.1:80 169.254.169.254 fd00::/8",
            ),
            (
                "*.a.example",
                "x.a.example *.x.a.example:443 *.a.example",
                "a.example xa.example x.a.example:22 * *.example",
            ),
            (
                "a.example:1-80 a.example:81-443",
                "a.example a.example:70-90",
                "*.a.example a.example:443-444",
            ),
            (
                "10.0.0.0/8:* 0.0.0.0/0",
                "10.1.0.0/16:5432 1.1.1.1",
                "192.168.0.1 1.1.1.1:53 a.example",
            ),
        ] {
            assert!(rules(within).iter().all(|rule| rule.is_within(&rules(ceiling))), "{ceiling}");
            assert!(!rules(beyond).iter().any(|rule| rule.is_within(&rules(ceiling))), "{ceiling}");
        }
    }

    #[test]
    fn a_rule_is_narrowed_to_what_its_ceiling_has_too() {
        for (rule, ceiling, narrowed) in [
            ("a.example", "*:*", "a.example"),
            ("8.8.8.8:*", "*", "8.8.8.8:80 8.8.8.8:443"),
            ("*.example", "a.example:443-500 b.test", "a.example:443"),
            ("10.0.0.0/8:*", "*:* 10.1.0.0/16:5432", "10.1.0.0/16:5432"),
            ("10.0.0.1:*", "*:*", ""),
        ] {
            assert_eq!(rules(rule)[0].narrowed_to(&rules(ceiling)), rules(narrowed), "{rule}");
        }
    }

    proptest! {
        #![proptest_config(crate::cases(3000))]

        #[test]
        fn what_parses_prints_as_itself(text in r"(download\+)?(\*|\.|:|::|/|\[|\]|-|A|x|10|0|8|443|fd00|ffff|é){0,9}") {
            if let Ok(rule) = text.parse::<Rule>() {
                prop_assert_eq!(rule.to_string().parse(), Ok(rule));
            }
        }
    }
}
