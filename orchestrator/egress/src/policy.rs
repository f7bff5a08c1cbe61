//! Decides whether a DNS lookup or a connection is allowed, without any I/O.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::address::{RESERVED, canonical, special_block};
use crate::rule::is_host_name;
use crate::{HeaderRules, Rule};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub rules: Vec<Rule>,
    /// Addresses that no rule opens.
    pub denied: Vec<IpNet>,
    pub headers: HeaderRules,
    /// The most that the tenant may allow. A destination must match both this and `rules`.
    pub ceiling: Vec<Rule>,
    /// The tenant's name, for the advice on how to raise the ceiling.
    pub tenant: String,
    /// The port of Hotcell's API, which no rule can open on the host. Zero means that the kernel
    /// chose the port, and then all of the host's ports are closed.
    pub api_port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    pub rule: String,
    pub allow_with: Option<String>,
}

impl Refusal {
    /// A refusal that no added rule could lift.
    pub(crate) fn permanent(rule: impl Into<String>) -> Self {
        Self { rule: rule.into(), allow_with: None }
    }
}

type Decision<'a> = Result<&'a Rule, Refusal>;

impl Policy {
    /// Whether any rule could allow a connection straight to an IP address, without a lookup.
    pub fn takes_addresses(&self) -> bool {
        self.rules.iter().any(Rule::takes_addresses)
    }

    pub fn lookup(&self, name: &str) -> Decision<'_> {
        if !is_host_name(name) {
            return Err(Refusal::permanent("it is no host name"));
        }
        self.decide(|rule| rule.has_name(name), name, None)
    }

    pub fn name(&self, name: &str, port: u16) -> Decision<'_> {
        self.decide(
            |rule| rule.has_name(name) && rule.has_port(port),
            &Rule::text_for(name, port),
            None,
        )
    }

    pub fn address(&self, target: SocketAddr, is_host: bool) -> Decision<'_> {
        let (address, port) = (canonical(target.ip()), target.port());
        let kind = kind_of(address, is_host);
        if kind == Some(RESERVED) {
            return Err(Refusal::permanent(format!("{address} is a reserved address")));
        } else if is_host && self.api_port.is_some_and(|api| api == port || api == 0) {
            return Err(Refusal::permanent("no guest may reach Hotcell's API"));
        }
        self.require_not_denied(address)?;
        let reason =
            kind.map(|kind| format!("{address} is a {kind} address, and no rule names it"));
        let fits = |rule: &Rule| rule.has_address(address, is_host) && rule.has_port(port);
        self.decide(fits, &Rule::text_for(&address.to_string(), port), reason)
    }

    /// Checks the address that an allowed name resolved to. A private or special one needs its own
    /// rule.
    pub fn resolved(&self, target: SocketAddr, is_host: bool) -> Result<(), Refusal> {
        let address = canonical(target.ip());
        self.require_not_denied(address)?;
        kind_of(address, is_host).map_or(Ok(()), |_| self.address(target, is_host).map(drop))
    }

    fn require_not_denied(&self, address: IpAddr) -> Result<(), Refusal> {
        let range = self.denied.iter().find(|range| range.contains(&address));
        range.map_or(Ok(()), |range| Err(Refusal::permanent(format!("{range} is denied"))))
    }

    fn decide(
        &self,
        fits: impl Fn(&Rule) -> bool,
        needed: &str,
        reason: Option<String>,
    ) -> Decision<'_> {
        let raise = format!("hotcell tenant set {} --allow {needed}", self.tenant);
        // Rules only ever add, so one that allows everything wins over a download-only one.
        let widest = self.rules.iter().filter(|rule| fits(rule)).min_by_key(|it| it.download_only);
        match (widest, self.ceiling.iter().any(&fits)) {
            (Some(rule), true) => Ok(rule),
            (Some(_), false) => Err(Refusal {
                rule: "it is beyond the tenant's ceiling".into(),
                allow_with: Some(raise),
            }),
            (None, is_in_ceiling) => {
                let plain = if self.rules.is_empty() {
                    "there is no network without a rule"
                } else {
                    "no rule allows it"
                };
                let first = if is_in_ceiling { String::new() } else { format!(", after {raise}") };
                Err(Refusal {
                    rule: reason.unwrap_or(plain.into()),
                    allow_with: Some(format!("--allow {needed}{first}")),
                })
            }
        }
    }
}

fn kind_of(address: IpAddr, is_host: bool) -> Option<&'static str> {
    match special_block(address).map(|(_, kind)| kind) {
        kind @ Some(RESERVED | "loopback") => kind,
        _ if is_host => Some("host"),
        kind => kind,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(rules: &str, ceiling: &str) -> Policy {
        let parse =
            |list: &str| list.split_whitespace().map(|text| text.parse().unwrap()).collect();
        Policy {
            rules: parse(rules),
            ceiling: parse(ceiling),
            tenant: "acme".into(),
            api_port: Some(7070),
            ..Policy::default()
        }
    }

    fn target(address: &str, port: u16) -> SocketAddr {
        SocketAddr::new(address.parse().unwrap(), port)
    }

    #[test]
    fn no_rule_opens_a_denied_address_directly_or_behind_a_name() {
        let denied = vec!["8.8.8.0/24".parse().unwrap()];
        let policy = Policy { denied, ..policy("*:* 8.8.8.8:*", "*:*") };
        for (address, is_open) in
            [("8.8.8.8", false), ("64:ff9b::808:808", false), ("8.8.9.8", true)]
        {
            assert_eq!(policy.address(target(address, 80), false).is_ok(), is_open, "{address}");
            assert_eq!(policy.resolved(target(address, 80), false).is_ok(), is_open, "{address}");
        }
    }

    #[test]
    fn no_wide_rule_reaches_a_special_address_directly_or_behind_a_name() {
        let open =
            policy("*:* 0.0.0.0/0:* [::/0]:* 0.0.0.0/1:*", "*:* 0.0.0.0/0:* [::/0]:* 0.0.0.0/1:*");
        let special = "127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.31.255.255 192.168.0.1 100.100.100.200 169.254.169.254 \
            168.63.129.16 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 ff02::1 ::ffff:127.0.0.1 \
            ::127.0.0.1 64:ff9b::a00:1 2002:7f00:1::1";
        for address in special.split_whitespace().map(|address| target(address, 80)) {
            assert!(
                open.address(address, false).is_err() && open.resolved(address, false).is_err(),
                "{address}"
            );
        }
        for address in ["8.8.8.8", "172.32.0.1", "2606:4700::1", "64:ff9b::808:808"]
            .map(|address| target(address, 80))
        {
            assert!(
                open.address(address, false).is_ok() && open.resolved(address, false).is_ok(),
                "{address}"
            );
            assert!(
                open.address(address, true).is_err() && open.resolved(address, true).is_err(),
                "{address}"
            );
        }
    }

    #[test]
    fn a_rule_that_names_an_address_opens_it_but_never_the_api() {
        let named = policy("10.0.0.0/8:5432 127.0.0.1:*", "10.0.0.0/8:* 127.0.0.1:*");
        assert!(named.resolved(target("10.1.2.3", 5432), false).is_ok());
        assert!(named.resolved(target("10.1.2.3", 22), false).is_err());
        assert!(
            named
                .resolved(target("10.1.2.3", 5432), true)
                .unwrap_err()
                .rule
                .contains("host address")
        );
        assert!(named.resolved(target("127.0.0.1", 80), true).is_ok());
        assert!(
            named
                .resolved(target("::ffff:127.0.0.1", 7070), true)
                .unwrap_err()
                .rule
                .contains("API")
        );
    }

    #[test]
    fn a_host_is_download_only_unless_another_rule_opens_it() {
        let policy = policy("download+*.example b.example:443", "*:*");
        let is_limited = |name, port| policy.name(name, port).unwrap().download_only;
        assert!(is_limited("a.example", 443) && is_limited("b.example", 80));
        assert!(!is_limited("b.example", 443));
    }

    #[test]
    fn a_refusal_names_what_would_allow_it() {
        let policy = policy("*.a.example b.example:22 c.example", "*.a.example:* b.example:*");
        assert!(policy.name("x.y.a.example", 443).is_ok() && policy.lookup("b.example").is_ok());
        for (refused, expected) in [
            (policy.name("b.example", 443), "--allow b.example"),
            (policy.name("x.a.example", 22), "--allow x.a.example:22"),
            (policy.lookup("c.example"), "hotcell tenant set acme --allow c.example"),
            (
                policy.lookup("a.example"),
                "--allow a.example, after hotcell tenant set acme --allow a.example",
            ),
        ] {
            assert_eq!(refused.unwrap_err().allow_with.unwrap(), expected);
        }
        assert_eq!(policy.lookup("$(x).a.example").unwrap_err().allow_with, None);
    }
}
