//! Translates E2B's network rules into ours. E2B allows everything that is not denied, and
//! `allowOut` overrides denials. Here, "everything" means the tenant's ceiling.

use std::collections::BTreeMap;
use std::net::IpAddr;

use axum::extract::State;
use axum::http::StatusCode;
use hotcell_api::{Code, Error, HeaderRules, IpNet, Rule};
use hotcell_engine::E2bOptions;
use hotcell_guests::Filters;
use hotcell_protocol::escape_start;
use hotcell_tenant::Tenant;
use serde::{Deserialize, Serialize};

use super::Others;
use crate::e2b::errors::unsupported;
use crate::e2b::gate::Target;
use crate::e2b::notes::Notes;
use crate::extract::JsonBody;
use crate::{ApiError, App};

const MAX_ENTRIES: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Egress {
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<BTreeMap<String, Vec<HostRule>>>,
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HostRule {
    transform: Transform,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Transform {
    headers: BTreeMap<String, String>,
}

impl Egress {
    pub fn translate(&self, app: &App, tenant: &Tenant) -> Result<(Vec<Rule>, Filters), Error> {
        let (allow, denied) = self.addresses(&app.engine.guests.planner.ceiling(tenant))?;
        let mut headers = HeaderRules::default();
        for (host, rules) in self.rules.iter().flatten() {
            let set = rules.iter().flat_map(|rule| rule.transform.headers.clone());
            headers.0.entry(host.to_ascii_lowercase()).or_default().extend(set);
        }
        if headers.0.values().flatten().any(|(_, value)| value.contains("${e2b.")) {
            return Err(unsupported("${e2b.…} placeholders in network.rules"));
        }
        Ok((allow, Filters { denied, headers }))
    }

    pub fn without_values(mut self) -> Self {
        let rules = self.rules.iter_mut().flat_map(BTreeMap::values_mut).flatten();
        rules
            .flat_map(|rule| rule.transform.headers.values_mut())
            .for_each(|it| *it = "***".into());
        self
    }

    /// Returns the allow rules, and the address ranges that are denied in spite of them.
    fn addresses(&self, ceiling: &[Rule]) -> Result<(Vec<Rule>, Vec<IpNet>), Error> {
        let [allowed, denied] =
            [&self.allow_out, &self.deny_out].map(|list| list.as_deref().unwrap_or_default());
        if allowed.len().max(denied.len()) > MAX_ENTRIES {
            let limit = format!("allowOut and denyOut take at most {MAX_ENTRIES} entries each");
            return Err(Code::LimitExceeded.because(limit));
        }
        let no_range = |text: &String| {
            let text = escape_start(text.as_bytes(), 100);
            Code::InvalidRequest
                .because(format!("denyOut takes addresses and CIDRs, not \"{text}\""))
        };
        let denied = denied.iter().map(|text| range(text).ok_or_else(|| no_range(text)));
        let denied = IpNet::aggregate(&denied.collect::<Result<_, _>>()?);
        let rules = allowed.iter().map(|text| rules_for(text, ceiling));
        let rules = rules.collect::<Result<Vec<_>, _>>()?.concat();
        if self.allow_internet_access == Some(false) || denied.iter().any(is_everything) {
            return Ok((rules, Vec::new()));
        }
        let Some(exceptions) = allowed.iter().map(|text| range(text)).collect::<Option<Vec<_>>>()
        else {
            return match denied.is_empty() {
                true => Ok((ceiling.to_vec(), denied)),
                false => {
                    Err(unsupported("domains in allowOut unless denyOut is empty or 0.0.0.0/0"))
                }
            };
        };
        Ok((ceiling.to_vec(), exceptions.iter().fold(denied, without)))
    }
}

fn range(text: &str) -> Option<IpNet> {
    let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    range.ok().as_ref().map(IpNet::trunc)
}

fn is_everything(range: &IpNet) -> bool {
    range.prefix_len() == 0 && range.addr().is_ipv4()
}

/// A domain stands for its web ports, as at E2B, and an address for all its ports.
fn rules_for(entry: &str, ceiling: &[Rule]) -> Result<Vec<Rule>, Error> {
    let text = match range(entry) {
        Some(range) if is_everything(&range) => return Ok(ceiling.to_vec()),
        Some(range) => format!("[{range}]:*"),
        None => entry.into(),
    };
    let invalid = |problem| Code::InvalidRequest.because(format!("allowOut: {problem}"));
    let rule: Rule = text.parse().map_err(invalid)?;
    Some(rule.narrowed_to(ceiling)).filter(|rules| !rules.is_empty()).ok_or_else(|| {
        Code::Forbidden.because(format!(
            "allowOut: {rule} is beyond the tenant's ceiling; an operator can raise that with `hotcell tenant set --allow`"
        ))
    })
}

fn without(ranges: Vec<IpNet>, hole: &IpNet) -> Vec<IpNet> {
    let (mut pending, mut kept) = (ranges, Vec::new());
    while let Some(range) = pending.pop() {
        match (hole.contains(&range), range.contains(hole)) {
            (true, _) => {}
            (_, true) => {
                pending.extend(range.subnets(range.prefix_len() + 1).into_iter().flatten())
            }
            _ => kept.push(range),
        }
    }
    kept
}

#[derive(Serialize, Deserialize)]
pub struct Update {
    #[serde(flatten)]
    egress: Egress,
    #[serde(flatten)]
    others: Others,
}

pub async fn update(
    State(app): State<App>,
    Target { caller, id, .. }: Target,
    JsonBody(Update { egress, others }): JsonBody<Update>,
) -> Result<StatusCode, ApiError> {
    others.refuse("network.")?;
    let (allow, filters) = egress.translate(&app, &caller.tenant)?;
    app.engine.sandboxes.set_network(&caller.tenant, &id, allow, Some(filters)).await?;
    let note = |e2b_options: &mut E2bOptions| {
        if let Some(notes) = Notes::of(e2b_options) {
            Notes { egress: egress.without_values(), ..notes }.put_in(e2b_options);
        }
    };
    app.engine.sandboxes.change_e2b_options(&caller.tenant, &id, note).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translate(allow: &str, deny: &str, ceiling: &str) -> Result<String, Error> {
        let words = |list: &str| Some(list.split_whitespace().map(String::from).collect());
        let egress = Egress { allow_out: words(allow), deny_out: words(deny), ..Egress::default() };
        let ceiling: Vec<_> = ceiling.split_whitespace().map(|it| it.parse().unwrap()).collect();
        let (rules, mut denied) = egress.addresses(&ceiling)?;
        denied.sort();
        let denied = denied.iter().map(|range| format!("!{range}"));
        Ok(rules.iter().map(Rule::to_string).chain(denied).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn all_is_the_ceiling_and_allow_out_beats_deny_out() {
        for (allow, deny, ceiling, translated) in [
            ("", "", "*:* 10.0.0.0/8", "*:* 10.0.0.0/8"),
            ("", "0.0.0.0/0", "*:*", ""),
            ("", "0.0.0.0/1 128.0.0.0/1", "*:*", ""),
            ("a.test 1.1.1.1", "0.0.0.0/0", "*:*", "a.test 1.1.1.1:*"),
            ("1.1.1.1", "0.0.0.0/0", "*:443", "1.1.1.1:443"),
            ("0.0.0.0/0", "0.0.0.0/0", "a.test", "a.test"),
            ("8.8.8.1", "8.8.8.2/30 9.9.9.9", "*", "* !8.8.8.0/32 !8.8.8.2/31 !9.9.9.9/32"),
        ] {
            assert_eq!(translate(allow, deny, ceiling).unwrap(), translated);
        }
    }

    #[test]
    fn what_cannot_be_enforced_as_asked_is_refused() {
        for (allow, deny, words) in [
            ("", "a.test", "addresses and CIDRs"),
            ("a.test", "8.8.8.8", "does not support"),
            ("10.0.0.1", "0.0.0.0/0", "ceiling"),
            ("https://a.test", "0.0.0.0/0", "scheme"),
        ] {
            assert!(translate(allow, deny, "*:*").unwrap_err().message.contains(words), "{words}");
        }
    }
}
