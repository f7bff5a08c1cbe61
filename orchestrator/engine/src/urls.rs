//! The URLs that a tenant may have the host contact.

use hotcell_api::{Code, Result};
use reqwest::Url;

const MAX_URL_BYTES: usize = 2048;

/// Returns the URL, and its `HOST:PORT` as a network rule writes it.
pub fn parse_http_url(text: &str) -> Result<(Url, String)> {
    let url = Url::parse(text.trim()).ok().filter(|url| {
        text.len() <= MAX_URL_BYTES
            && matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
    });
    let target = url.as_ref().and_then(|url| {
        let host = url.host_str().filter(|host| !host.contains(['*', '@']))?;
        Some(format!("{host}:{}", url.port_or_known_default()?))
    });
    url.zip(target).ok_or_else(|| {
        Code::InvalidRequest.because(
            "url: write https://HOST/PATH or http://HOST/PATH, without a user or a password",
        )
    })
}
