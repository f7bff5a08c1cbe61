//! `hotcell gc` and `hotcell fsck`.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use hotcell_api::{FsckReport, GcReport, GcRequest};

use super::whole_milliseconds;
use crate::client::Client;
use crate::terminal::{count, note, print_json, print_line};

pub fn gc(max_age: Option<Duration>, max_size: Option<ByteSize>, json: bool) -> Result<u8> {
    let request = GcRequest {
        max_age_ms: max_age.map(whole_milliseconds),
        max_bytes: max_size.map(|size| size.0),
    };
    let report: GcReport = Client::connect()?.post(&["gc"], &request)?;
    if json {
        return print_json(&report).map(|()| 0);
    }
    let (tasks, objects) =
        (count(report.tasks_removed, "task"), count(report.objects_removed, "object"));
    print_line(format_args!(
        "removed {tasks}, {} and {objects}, freeing {}",
        count(report.sandboxes_removed, "sandbox"),
        ByteSize(report.bytes_freed)
    ))?;
    Ok(0)
}

pub fn fsck(json: bool) -> Result<u8> {
    let report: FsckReport = Client::connect()?.post(&["fsck"], &serde_json::json!({}))?;
    let is_sound = report.damaged.is_empty()
        && report.affected_tasks.is_empty()
        && report.affected_sandboxes.is_empty();
    if json {
        print_json(&report)?;
    } else {
        report
            .damaged
            .iter()
            .try_for_each(|digest| print_line(format_args!("damaged: {digest}")))?;
        report
            .affected_tasks
            .iter()
            .try_for_each(|task| print_line(format_args!("affects task {task}")))?;
        report
            .affected_sandboxes
            .iter()
            .try_for_each(|sandbox| print_line(format_args!("affects sandbox {sandbox}")))?;
        let (objects, bytes) = (count(report.objects, "object"), ByteSize(report.bytes));
        print_line(format_args!("checked {objects}, {bytes}: {} damaged", report.damaged.len()))?;
    }
    if !is_sound {
        note("damaged objects are never served; running a task on the same content replaces them");
    }
    Ok(u8::from(!is_sound))
}
