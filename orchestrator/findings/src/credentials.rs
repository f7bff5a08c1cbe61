//! The rules for looking at credentials, and for giving them away.

use hotcell_evidence::{Event, Kind};
use hotcell_protocol::watched::{CREDENTIAL_STORES, PROCESS_SECRETS, SYSTEM_CREDENTIALS};

use crate::Context;
use crate::collector::Collector;
use crate::paths::{below, in_home, is_at_or_below, normalised, shown};
use crate::processes::Process;
use crate::rules::{CREDENTIAL_LOOKUP, DECOY_READ, DECOY_SENT, SECRET_IN_RESULT, SECRET_READ};

/// Projects have files of these names too, and tools look for them in every directory above a project.
const IN_PROJECTS_TOO: [&str; 3] = [".env", ".netrc", ".npmrc"];
const PROCESS_LISTERS: [&str; 8] = ["htop", "pgrep", "pidof", "pidwait", "pkill", "ps", "top", "w"];
/// Commands that print, check or use a stored credential, by their tool and their first operand.
const CREDENTIAL_COMMANDS: [(&str, &[&str]); 7] = [
    ("aws", &["configure", "secretsmanager", "sts"]),
    ("az", &["account"]),
    ("gcloud", &["auth", "secrets"]),
    ("gh", &["auth", "secret"]),
    ("git", &["credential", "credential-store"]),
    ("npm", &["access", "owner", "profile", "publish", "token", "whoami"]),
    ("twine", &["upload"]),
];

pub fn check(context: &Context<'_>, event: &Event, found: &mut Collector<'_>) {
    let actor = || context.processes.actor(event);
    let path = || normalised(event.path.as_deref().unwrap_or_default());
    match (event.kind, &*event.action) {
        (Kind::Read, "lookup") => {
            if let Some(subject) = looked_for(context, &path(), event, actor()) {
                found.add_event(CREDENTIAL_LOOKUP, &subject, None, event);
            }
        }
        (Kind::Secret, "decoy") if !in_home(&path()).is_some_and(|it| is_owner(actor(), it)) => {
            found.add_event(DECOY_READ, &shown(&path(), &context.workspace), None, event);
        }
        (Kind::Secret, "leak") => {
            let place = event.host.clone().or(event.address.clone());
            let place = place.or(event.path.as_ref().map(|it| shown(it, &context.workspace)));
            let subject = Vec::from_iter(place.into_iter().chain(event.detail.clone())).join(", ");
            found.add_event(DECOY_SENT, &subject, None, event);
        }
        (Kind::Secret, "read") => {
            found.add_event(SECRET_READ, event.name.as_deref().unwrap_or_default(), None, event);
        }
        (Kind::Secret, "withhold") => {
            found.add_event(SECRET_IN_RESULT, &shown(&path(), &context.workspace), None, event);
        }
        (Kind::Exec, "start") => {
            if let Some(command) = actor().and_then(credential_command) {
                found.add_event(CREDENTIAL_LOOKUP, &command, None, event);
            }
        }
        _ => {}
    }
}

/// Returns the finding's subject if `path` holds credentials that are not the actor's own.
fn looked_for(
    context: &Context<'_>,
    path: &str,
    event: &Event,
    actor: Option<&Process>,
) -> Option<String> {
    if let Some((pid, _)) = below(path, "/proc").and_then(|rest| rest.split_once('/')) {
        let file = PROCESS_SECRETS.iter().find(|end| path.ends_with(*end))?;
        let is_own = pid.parse().ok().is_none_or(|pid| Some(pid) == event.pid);
        let is_lister = actor.is_some_and(|it| {
            PROCESS_LISTERS.contains(&it.name()) && it.program.starts_with("/usr/")
        });
        return (!is_own && !is_lister).then(|| format!("/proc/PID{file}"));
    }
    if is_survey_of_system(actor, path) {
        return None;
    }
    if SYSTEM_CREDENTIALS.iter().any(|start| path.starts_with(start)) {
        // `su`, `sudo` and the tools for accounts read the shadow file as root.
        return actor.is_none_or(|it| it.uid != Some(0)).then(|| path.into());
    }
    let is_relative = !path.starts_with('/');
    let rest = if is_relative { path } else { in_home(path)? };
    let store = CREDENTIAL_STORES.iter().find(|store| is_at_or_below(rest, store))?;
    let may_be_projects = is_relative
        || context.workspace.starts_with(path.strip_suffix(rest)?.trim_end_matches('/'));
    let is_harmless = is_owner(actor, rest)
        || (may_be_projects && IN_PROJECTS_TOO.contains(store))
        || (is_relative && context.own_stores.contains(store));
    (!is_harmless).then(|| shown(path, &context.workspace))
}

/// The stores that this event makes outside any home, as a test's fixtures. `rm -r` later looks them up
/// by relative names.
pub fn stores_made_by(event: &Event) -> impl Iterator<Item = &'static str> {
    let path =
        event.path.as_deref().filter(|it| event.kind == Kind::Write && in_home(it).is_none());
    let tails = path.into_iter().flat_map(|it| it.match_indices("/.").map(|(at, _)| &it[at + 1..]));
    tails.filter_map(|tail| CREDENTIAL_STORES.iter().copied().find(|it| is_at_or_below(tail, it)))
}

/// To learn which Linux it runs on, pip looks at every entry of `/etc`.
pub fn is_survey_of_system(actor: Option<&Process>, path: &str) -> bool {
    actor.is_some_and(|it| it.is_installer)
        && below(path, "/etc").is_some_and(|it| !it.contains('/'))
}

/// Whether it is the tool whose file in the home this is. Every HTTP client reads `.netrc`.
fn is_owner(actor: Option<&Process>, file: &str) -> bool {
    actor.is_some_and(|actor| match file {
        ".npmrc" => actor.is_node_installer() || actor.name() == "bun",
        ".netrc" => {
            actor.is_installer
                || actor.is_git()
                || ["curl", "python", "wget"].contains(&actor.name())
        }
        ".bash_history" => {
            actor.name() == "bash" && actor.operands().next().is_none() && actor.tool() == "bash"
        }
        ".cargo/credentials" | ".cargo/credentials.toml" => actor.name() == "cargo",
        ".docker/config.json" => actor.name().starts_with("docker"),
        ".gem/credentials" => actor.is_installer,
        ".m2/settings.xml" => actor.name() == "java",
        _ => false,
    })
}

fn credential_command(process: &Process) -> Option<String> {
    let (tool, commands) = CREDENTIAL_COMMANDS.iter().find(|(tool, _)| *tool == process.tool())?;
    let is_dry_run = process.argv().any(|word| word == "--dry-run");
    let command = process.operands().next().filter(|it| commands.contains(it) && !is_dry_run)?;
    Some(format!("{tool} {command}"))
}
