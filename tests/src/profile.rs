//! The profile of the guests that tests get when they name none.
//!
//! It is Hotcell's own default, `microvm`. With `HOTCELL_TEST_PROFILE=container`, these helpers ask
//! for a container in every request, and give each tenant and key the trust that this needs.

use serde_json::{Value, json};

pub fn name() -> String {
    std::env::var("HOTCELL_TEST_PROFILE").unwrap_or("microvm".into())
}

pub fn is_container() -> bool {
    name() == "container"
}

/// Adds the profile to the arguments of a `hotcell` command that starts a daemon or a guest.
pub fn in_arguments<'a>(arguments: &[&'a str]) -> Vec<&'a str> {
    let (command, options): (usize, &[&str]) = match arguments {
        _ if !is_container() => (0, &[]),
        ["up", ..] => (1, &["--profiles", "container"]),
        ["run", ..] if arguments.contains(&"--trust") => (1, &["--profile", "container"]),
        ["run", ..] => (1, &["--profile", "container", "--trust", "internal"]),
        ["sandbox", "create", ..] | ["template", "build", ..] | ["service", "deploy", ..] => {
            (2, &["--profile", "container", "--trust", "internal"])
        }
        _ => (0, &[]),
    };
    [&arguments[..command], options, &arguments[command..]].concat()
}

/// Adds the profile to a request for a task or a sandbox.
pub fn in_request(mut request: Value) -> Value {
    if is_container() {
        request["sandbox"]["profile"] = json!("container");
        request["sandbox"]["trust"] = json!("internal");
    }
    request
}
