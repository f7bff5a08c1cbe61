//! The headers that tell a service who its client is.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, header};
use hotcell_api::IpNet;

use crate::connection::Client;

/// Replaces what the client says of itself with what its connection shows. Only a trusted proxy may
/// speak for another client.
pub fn set_headers(request: &mut Request, trusted: &[IpNet]) {
    let connected = request.extensions().get().copied().unwrap_or_default();
    let headers = request.headers_mut();
    let Client { address, has_tls } = behind_proxies(connected, headers, trusted);
    for name in Vec::from_iter(headers.keys().filter(|name| tells_of_the_client(name)).cloned()) {
        headers.remove(name);
    }
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let (name, port) = host.split_once(':').unwrap_or((host, ""));
    let (scheme, usual_port) = if has_tls { ("https", 443) } else { ("http", 80) };
    // The name is known to be a service's, but what follows it is the client's own text.
    let port = port.parse::<u16>().ok();
    let host = port.map_or(name.to_owned(), |port| format!("{name}:{port}"));
    let node = match address {
        Some(IpAddr::V4(address)) => address.to_string(),
        Some(IpAddr::V6(address)) => format!("\"[{address}]\""),
        None => "unknown".into(),
    };
    let of_address = ["x-forwarded-for", "x-real-ip"].into_iter().zip(std::iter::repeat(address));
    let values = [
        ("forwarded", format!("for={node};host=\"{host}\";proto={scheme}")),
        ("x-forwarded-proto", scheme.into()),
        ("x-forwarded-port", port.unwrap_or(usual_port).to_string()),
        ("x-forwarded-host", host.clone()),
        ("host", host),
    ];
    for (name, value) in
        values.into_iter().chain(of_address.filter_map(|(name, it)| Some((name, it?.to_string()))))
    {
        HeaderValue::try_from(value).map(|value| headers.insert(name, value)).ok();
    }
}

/// CGI and WSGI take `_` and `-` for the same character.
fn tells_of_the_client(name: &HeaderName) -> bool {
    let name = name.as_str().replace('_', "-");
    name.starts_with("x-forwarded")
        || ["forwarded", "x-real-ip", "x-client-ip", "true-client-ip"].contains(&name.as_str())
}

/// Each proxy appends the address that it was reached from, so the list is read from its end.
fn behind_proxies(mut client: Client, headers: &HeaderMap, trusted: &[IpNet]) -> Client {
    let is_trusted = |client: Client| {
        client.address.is_some_and(|it| trusted.iter().any(|range| range.contains(&it)))
    };
    let listed = |name| {
        let lines = headers.get_all(name).iter().map(|line| line.to_str().unwrap_or_default());
        Vec::from_iter(lines.flat_map(|line| line.split(',')).map(str::trim))
    };
    if is_trusted(client)
        && let Some(scheme) = listed("x-forwarded-proto").last()
    {
        client.has_tls = scheme.eq_ignore_ascii_case("https");
    }
    let mut addresses = listed("x-forwarded-for");
    while is_trusted(client)
        && let Some(address) = addresses.pop()
    {
        client.address = address.parse().ok();
    }
    client
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_trusted_proxy_is_believed_and_only_about_its_own_client() {
        let seen = |from: &str| {
            let request = Request::builder()
                .header("host", "web--a.test:8443\";by=me")
                .header("x-forwarded-for", "1.1.1.1, 2001:db8::1")
                .header("x-forwarded-for", "10.0.0.2")
                .header("x_forwarded_for", "1.1.1.1")
                .header("x-forwarded-proto", "https");
            let client = Client { address: from.parse().ok(), has_tls: false };
            let mut request = request.extension(client).body(Default::default()).unwrap();
            set_headers(&mut request, &["10.0.0.0/8".parse().unwrap()]);
            assert!(!format!("{:?}", request.headers()).contains("1.1.1.1"));
            request.headers()["forwarded"].to_str().unwrap().to_owned()
        };
        assert_eq!(seen("192.0.2.1"), r#"for=192.0.2.1;host="web--a.test";proto=http"#);
        assert_eq!(seen("10.0.0.1"), r#"for="[2001:db8::1]";host="web--a.test";proto=https"#);
        assert_eq!(seen("a socket"), r#"for=unknown;host="web--a.test";proto=http"#);
    }
}
