//! What users and their programs see must not change by accident. After a change that is meant,
//! run these tests with `UPDATE_GOLDEN=1`, and review the diff of `tests/golden`.

use std::fs;
use std::path::Path;
use std::process::Command;

use base64::prelude::*;
use hotcell_e2e::{Directory, Instance, Run, text};
use serde_json::{Value, json};

use crate::{DAEMON, under};

#[track_caller]
fn check(name: &str, found: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("golden").join(name);
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(&path, found).unwrap();
    }
    let expected = fs::read_to_string(&path).unwrap();
    let difference = expected.lines().zip(found.lines()).enumerate().find(|(_, (a, b))| a != b);
    assert!(expected == found, "{name} has changed, first at {difference:?}");
}

/// One line for each leaf, with its path. `describe` words a leaf, or leaves it out.
fn leaves(path: &str, value: &Value, describe: fn(&str, &Value) -> Option<String>) -> String {
    match value {
        Value::Object(fields) if !fields.is_empty() => fields
            .iter()
            .map(|(name, it)| leaves(&format!("{path}.{name}"), it, describe))
            .collect(),
        Value::Array(items) if items.iter().any(Value::is_object) => {
            let items = items.iter().enumerate();
            items.map(|(index, it)| leaves(&format!("{path}[{index}]"), it, describe)).collect()
        }
        leaf => describe(path, leaf).map_or(String::new(), |words| format!("{path} {words}\n")),
    }
}

#[test]
fn the_openapi_document() {
    let without_prose = |path: &str, leaf: &Value| {
        (!path.ends_with(".description") && !path.ends_with(".summary")).then(|| leaf.to_string())
    };
    check("openapi.txt", &leaves("", &DAEMON.api().get("openapi.json").ok(), without_prose));
}

#[test]
fn every_help_page() {
    let (mut pending, mut pages) = (vec![Vec::<String>::new()], String::new());
    while let Some(command) = pending.pop() {
        let help = Command::new("hotcell").args(&command).arg("--help").run().ok().out();
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        let names = listed.map_while(|line| line.split_whitespace().next());
        let children = names.filter(|name| *name != "help");
        pending.extend(children.map(|name| [&command[..], &[name.to_owned()]].concat()));
        pages += &format!("$ hotcell {} --help\n{help}\n", command.join(" "));
    }
    check("help.txt", &pages);
}

#[test]
fn the_fields_of_results_and_receipts() {
    let (api, repository, options) = (DAEMON.api(), Directory::empty(), under("container", &[]));
    let script = "echo out; echo new > file; echo kept > /artifacts/a; ln -s /etc link";
    let result = DAEMON.result(&repository, &options, script, 0);
    let envelope = api.get(&format!("tasks/{}/receipt", text(&result["task"]))).ok();
    let statement = BASE64_STANDARD.decode(text(&envelope["payload"])).unwrap();
    let id = DAEMON.sandbox(&repository, &options);
    DAEMON.exec(&id, &[], "echo new > file").run().ok();
    let all = json!({
        "result": result,
        "envelope": envelope,
        "statement": serde_json::from_slice::<Value>(&statement).unwrap(),
        "diff": api.post(&format!("sandboxes/{id}/diffs"), json!({})).ok(),
        "commands": api.get(&format!("sandboxes/{id}/commands")).ok(),
        "sandbox": api.post(&format!("sandboxes/{id}/stop"), json!({})).ok(),
    });
    let kind = |_: &str, leaf: &Value| {
        let kind = match leaf {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        Some(kind.to_owned())
    };
    check("results.txt", &leaves("", &all, kind));
}

#[test]
fn the_schema_of_the_database() {
    let config = Instance::small_config(0, "[host]\nprofiles = ['container']");
    let instance = Instance::start("schema", &config);
    instance.hotcell(&["down"]).ok();
    let dump = "import sqlite3, sys
for (sql,) in sqlite3.connect(sys.argv[1]).execute('SELECT sql FROM sqlite_schema WHERE sql NOTNULL ORDER BY name'):
    print(*sql.split())";
    let database = instance.home.join("data/records.db");
    check("schema.sql", &Command::new("python3").args(["-c", dump]).arg(database).run().ok().out());
}
