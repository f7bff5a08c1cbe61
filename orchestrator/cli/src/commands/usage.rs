//! `hotcell usage`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use bytesize::ByteSize;
use hotcell_api::UsageReport;

use crate::arguments::Usage;
use crate::client::Client;
use crate::terminal::{labels_text, print_line, print_list};

pub fn run(options: &Usage, json: bool) -> Result<u8> {
    let single = [
        ("from", &options.from),
        ("to", &options.to),
        ("period", &options.period),
        ("tenant", &options.tenant),
    ];
    let mut query = Vec::from_iter(
        single.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?))),
    );
    query.extend(options.by_label.iter().map(|name| ("by_label", name.as_str())));
    query.extend(options.label.iter().map(|label| ("label", label.as_str())));
    query.extend(options.by_work.then_some(("by_work", "true")));
    let client = Client::connect()?;
    if options.csv {
        query.push(("format", "csv"));
        let mut csv = client.open(&["usage"], &query)?;
        match io::stdout().is_terminal() {
            true => csv.text()?.lines().try_for_each(print_line)?,
            false => _ = io::copy(&mut csv, &mut io::stdout())?,
        }
        return Ok(0);
    }
    let UsageReport { rows } = client.get(&["usage"], &query)?;
    let titles = [
        "TENANT",
        "TASKS",
        "SANDBOXES",
        "RUNNING (s)",
        "PAUSED (s)",
        "CPU (s)",
        "SENT",
        "RECEIVED",
        "STORED",
        "GROUP",
    ];
    print_list(&rows, json, titles, |row| {
        let usage = &row.usage;
        let [running, paused, cpu] =
            [usage.running_seconds, usage.paused_seconds, usage.cpu_seconds]
                .map(|it| format!("{it:.1}"));
        let [sent, received, stored] = [usage.sent_bytes, usage.received_bytes, usage.stored_bytes]
            .map(|it| ByteSize(it).to_string());
        let group = row.period.iter().chain(&row.work).cloned().chain([labels_text(&row.labels)]);
        let (tasks, sandboxes) = (row.tasks.to_string(), row.sandboxes.to_string());
        [
            row.tenant.clone(),
            tasks,
            sandboxes,
            running,
            paused,
            cpu,
            sent,
            received,
            stored,
            Vec::from_iter(group).join(" "),
        ]
    })
}
