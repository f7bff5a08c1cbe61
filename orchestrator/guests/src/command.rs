//! Validates a client's command, and converts it to the agent's wire format.

use std::collections::BTreeMap;
use std::time::Duration;

use hotcell_api::{Code, CommandSpec, Error, Result, from_base64};
use hotcell_home::config;
use hotcell_protocol::{Command, escape_start};

/// A request must fit one frame to the guest.
const MAX_COMMAND_BYTES: usize = 1280 << 10;

/// The most bytes that the wire format adds to each string.
const STRING_OVERHEAD_BYTES: usize = 8;

pub(crate) const DEFAULT_USER: &str = "user";

/// Validates a command, and applies `default_timeout` if it has no timeout.
pub fn plan_command(
    mut spec: CommandSpec,
    limits: &config::Tasks,
    default_timeout: Option<Duration>,
) -> Result<CommandSpec> {
    spec.timeout_ms = spec.timeout_ms.or(default_timeout.map(|timeout| timeout.as_millis() as u64));
    let command = wire_command(&spec, limits, false)?;
    if command.argv.first().is_none_or(Vec::is_empty) {
        return Err(invalid("argv must name a program"));
    }
    check_env(&spec.env)?;
    if command.timeout.is_some_and(|timeout| timeout.is_zero() || timeout > limits.max_timeout) {
        return Err(Code::LimitExceeded.because(format!(
            "the timeout must be from 1ms to {} (tasks.max_timeout)",
            humantime::format_duration(limits.max_timeout)
        )));
    }
    let variables = command.env.iter().flat_map(|(name, value)| [name, value]);
    let texts = command.argv.iter().chain(variables).chain([&command.directory]);
    let texts = texts.map(Vec::as_slice).chain([command.user.as_bytes()]);
    if texts.clone().any(|text| text.contains(&0)) {
        return Err(invalid("argv, directory and user cannot hold a NUL"));
    }
    check_size("argv and env", texts, MAX_COMMAND_BYTES)?;
    if spec.argv_base64.is_some() {
        spec.argv =
            command.argv.iter().map(|word| String::from_utf8_lossy(word).into_owned()).collect();
    }
    Ok(spec)
}

pub fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    let is_bad = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    if let Some((name, _)) = env.iter().find(is_bad) {
        let name = escape_start(name.as_bytes(), 100);
        return Err(invalid(format!(
            "env: \"{name}\" is no name for a variable, or its value holds a NUL"
        )));
    }
    check_size("the variables of env", env.iter().flat_map(<[_; 2]>::from), MAX_COMMAND_BYTES)
}

/// Converts a validated command to the agent's wire format.
pub fn wire_command(
    spec: &CommandSpec,
    limits: &config::Tasks,
    leave_descendants: bool,
) -> Result<Command> {
    Ok(Command {
        argv: match &spec.argv_base64 {
            Some(exact) => {
                exact.iter().map(|word| from_base64("argv_base64", word)).collect::<Result<_>>()?
            }
            None => spec.argv.iter().cloned().map(Vec::from).collect(),
        },
        env: spec
            .env
            .iter()
            .map(|(name, value)| (name.clone().into(), value.clone().into()))
            .collect(),
        directory: spec.directory.clone().unwrap_or_default().into(),
        user: spec.user.clone().unwrap_or_else(|| DEFAULT_USER.into()),
        stdin: spec.stdin,
        terminal: spec.terminal.map(Into::into),
        timeout: spec.timeout_ms.map(Duration::from_millis),
        leave_descendants,
        max_processes: limits.max_processes,
    })
}

/// Returns whether `user` is `root` or uid 0. The host does not read the template's `/etc/passwd`,
/// so it misses other names for uid 0.
pub fn may_be_root(user: Option<&str>) -> bool {
    let name = user.and_then(|user| user.split(':').next());
    name.is_some_and(|name| name == "root" || name.parse() == Ok(0_u32))
}

pub fn check_size(
    what: &str,
    texts: impl Iterator<Item = impl AsRef<[u8]>>,
    limit: usize,
) -> Result<()> {
    if texts.map(|text| text.as_ref().len() + STRING_OVERHEAD_BYTES).sum::<usize>() > limit {
        return Err(Code::LimitExceeded.because(format!("{what} pass the limit of {limit} bytes")));
    }
    Ok(())
}

fn invalid(message: impl Into<String>) -> Error {
    Code::InvalidRequest.because(message)
}
