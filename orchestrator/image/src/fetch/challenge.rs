//! What a registry's `WWW-Authenticate` header asks for.

use std::collections::HashMap;

#[derive(Debug, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

impl Challenge {
    pub fn parse(header: &str) -> Option<Self> {
        let (scheme, rest) = header.split_once(' ').unwrap_or((header, ""));
        match scheme.to_ascii_lowercase().as_str() {
            "basic" => Some(Self::Basic),
            "bearer" => {
                let mut found = parameters(rest);
                Some(Self::Bearer {
                    realm: found.remove("realm")?,
                    service: found.remove("service"),
                })
            }
            _ => None,
        }
    }
}

fn parameters(mut rest: &str) -> HashMap<String, String> {
    let mut found = HashMap::new();
    while let Some((key, tail)) = rest.split_once('=') {
        let (tail, end) = tail.strip_prefix('"').map_or((tail, ','), |quoted| (quoted, '"'));
        let value;
        (value, rest) = tail.split_once(end).unwrap_or((tail, ""));
        found.entry(key.trim_matches([' ', ',']).to_ascii_lowercase()).or_insert(value.to_owned());
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_come_in_any_order_case_and_quoting() {
        let header = r#"bearer scope="a:b:pull,push", Service=hub,realm="https://a/t?x=1""#;
        let (realm, service) = ("https://a/t?x=1".into(), Some("hub".into()));
        assert_eq!(Challenge::parse(header), Some(Challenge::Bearer { realm, service }));
        assert_eq!(Challenge::parse("Basic"), Some(Challenge::Basic));
        assert_eq!(Challenge::parse("Bearer service=\""), None);
    }
}
