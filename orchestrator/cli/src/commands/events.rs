//! `hotcell events` and `hotcell webhook`.

use std::io::{BufRead, BufReader};
use std::thread::sleep;

use anyhow::Result;
use hotcell_api::{EventPage, NewWebhook, TenantEvent, Webhook, WebhookRequest, word};
use reqwest::Method;

use crate::arguments::{Events, WebhookCommand};
use crate::client::{Client, RETRY_DELAY};
use crate::terminal::{labels_text, note, print_json, print_line, print_list, short_time};

pub fn events(Events { mut cursor, follow }: Events, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let mut cursor = loop {
        let query = Vec::from_iter(cursor.as_deref().map(|cursor| ("cursor", cursor)));
        let EventPage { events, next_cursor } = client.get(&["events"], &query)?;
        if events.is_empty() {
            break next_cursor;
        }
        events.iter().try_for_each(|event| print(event, json))?;
        cursor = Some(next_cursor);
    };
    if !follow {
        return Ok(0);
    }
    loop {
        let query = [("follow", "true"), ("cursor", &cursor)];
        let lines =
            client.send_with_retry(|client| client.request(Method::GET, &["events"], &query))?;
        for line in BufReader::new(lines).lines().map_while(Result::ok) {
            // The other lines are keepalives.
            if let Ok(event) = serde_json::from_str::<TenantEvent>(&line) {
                print(&event, json)?;
                cursor = event.cursor;
            }
        }
        note("lost the daemon; waiting for it to come back");
        sleep(RETRY_DELAY);
    }
}

fn print(event: &TenantEvent, json: bool) -> Result<()> {
    if json {
        return print_json(event);
    }
    let details = (event.outcome.map(word).into_iter())
        .chain(event.exit_code.map(|status| status.to_string()))
        .chain(event.end_reason.map(word))
        .chain(event.denial.as_ref().map(ToString::to_string))
        .chain([labels_text(&event.labels)]);
    let (at, kind, details) =
        (short_time(&event.at), word(event.event), Vec::from_iter(details).join(" "));
    print_line(format!("{at}  {kind:<15}  {}  {details}", event.work()).trim_end())
}

pub fn webhook(command: WebhookCommand, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    match command {
        WebhookCommand::Create { url, event } => {
            let new: NewWebhook =
                client.post(&["webhooks"], &WebhookRequest { url, events: event })?;
            if json {
                return print_json(&new).map(|()| 0);
            }
            note(format_args!(
                "made the webhook {}; its secret is shown only now",
                new.webhook.webhook
            ));
            print_line(new.secret).map(|()| 0)
        }
        WebhookCommand::List => {
            let webhooks: Vec<Webhook> = client.list(&["webhooks"], &[], "webhooks", u32::MAX)?;
            print_list(&webhooks, json, ["WEBHOOK", "URL", "EVENTS", "ERROR"], |it| {
                let kinds = Vec::from_iter(it.events.iter().map(word)).join(",");
                let kinds = if kinds.is_empty() { "all".into() } else { kinds };
                [it.webhook.clone(), it.url.clone(), kinds, it.error.clone().unwrap_or_default()]
            })
        }
        WebhookCommand::Rm { webhook } => client.delete(&["webhooks", &webhook]).map(|()| 0),
    }
}
