//! `hotcell sandbox expose`.

use anyhow::{Context, Result};
use hotcell_api::{ExposeRequest, Exposure};
use reqwest::Method;
use serde_json::json;

use crate::arguments::Expose;
use crate::client::Client;
use crate::terminal::{note, print_json, print_line};

pub fn expose(client: &Client, options: &Expose, json: bool) -> Result<u8> {
    let (sandbox, port) = (options.sandbox.as_str(), options.port.to_string());
    let route = ["sandboxes", sandbox, "ports", &port];
    if options.close {
        return client.delete(&route).map(|()| 0);
    }
    if let Some(address) = options.listen {
        client.open(&route[..2], &[])?;
        let listener = std::net::TcpListener::bind(address)
            .with_context(|| format!("cannot listen on {address}; choose another port"))?;
        let address = listener.local_addr()?;
        if json { print_json(&json!({ "address": address })) } else { print_line(address) }?;
        note(format_args!(
            "whoever can connect there reaches port {port} of the sandbox, until you press Ctrl-C"
        ));
        return client.forward(listener, &[route.as_slice(), &["connect"]].concat()).map(|()| 0);
    }
    let request =
        client.request(Method::PUT, &route, &[]).json(&ExposeRequest { public: options.public });
    let Exposure { port, host, token } = client.exchange(request)?;
    let url = client.visitor_url(&host, token.as_deref());
    client.socket_hint().inspect(|hint| note(format_args!("{hint} or --listen")));
    if json {
        print_json(&json!({ "url": url, "port": port, "host": host, "token": token }))
    } else {
        print_line(url)
    }
    .map(|()| 0)
}
