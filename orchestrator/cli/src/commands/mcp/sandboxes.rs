//! The tools that act on a sandbox as a whole.

use std::num::NonZeroU16;
use std::time::Duration;

use anyhow::Result;
use hotcell_api::{ForkRequest, Forks, Sandbox};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};

use super::tool::{Call, Effect, Tool};
use crate::commands::input::Input;
use crate::commands::whole_milliseconds;

/// This is longer than the daemon's default timeout for the last diff.
const CLOSE_TIMEOUT: Duration = Duration::from_mins(15);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
// Some models' APIs refuse a schema that has no `properties`.
#[schemars(extend("properties" = {}))]
pub struct Open {}

impl Tool for Open {
    const NAME: &str = "open";
    const DESCRIPTION: &str = "Start a sandbox with a copy of the user's repository, as it is now, \
        in /workspace. Returns its id, the hosts that it may reach, and when it expires.";
    const EFFECT: Effect = Effect::Contained;

    fn call(self, Call { session, client, is_cancelled }: &Call<'_>) -> Result<Value> {
        let settings = &session.settings;
        let opened = session.owned.admit(client, 1, is_cancelled, || {
            let workspace = &settings.create.workspace;
            let input =
                Input::read_with_containment(client, workspace, settings.containment.clone())?;
            let mut request = settings.create.request(&input);
            request.labels.entry("opened-by".into()).or_insert("mcp".into());
            Ok(vec![input.with_upload(client, || client.post(&["sandboxes"], &request))?])
        })?;
        let describe = |Sandbox { sandbox, template, profile, expires_at, policy, .. }| {
            let hosts: Vec<_> = policy.network.allow.iter().map(ToString::to_string).collect();
            let secrets = policy.secrets.iter().map(|name| format!("/run/secrets/{name}"));
            json!({
                "sandbox": sandbox,
                "template": template,
                "profile": profile,
                "expires_at": expires_at,
                "network": if hosts.is_empty() { "none".into() } else { hosts.join(", ") },
                "secrets": secrets.collect::<Vec<_>>(),
                "read_only": settings.create.workspace.read_only.then_some(true),
            })
        };
        Ok(opened.into_iter().map(describe).next().unwrap_or_default())
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    sandbox: String,
    /// How many copies; 1 by default.
    count: Option<NonZeroU16>,
}

impl Tool for Fork {
    const NAME: &str = "fork";
    const DESCRIPTION: &str = "Make independent copies of a sandbox, with its files and running \
        processes, to try several approaches. Returns their ids. Needs the profile microvm.";
    const EFFECT: Effect = Effect::Contained;

    fn call(self, Call { session, client, is_cancelled }: &Call<'_>) -> Result<Value> {
        let (create, count) = (&session.settings.create, self.count.map_or(1, NonZeroU16::get));
        let request = ForkRequest {
            count: Some(count.into()),
            lifetime_ms: create.lifetime.map(whole_milliseconds),
            allow_secrets: create.snapshot_flags.allow_secrets,
            ..Default::default()
        };
        let forks = session.owned.admit(client, count.into(), is_cancelled, || {
            Ok(client.post::<Forks>(&["sandboxes", &self.sandbox, "fork"], &request)?.sandboxes)
        })?;
        Ok(json!({ "sandboxes": forks.iter().map(|fork| &fork.sandbox).collect::<Vec<_>>() }))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reset {
    sandbox: String,
}

impl Tool for Reset {
    const NAME: &str = "reset";
    const DESCRIPTION: &str = "Kill a sandbox's processes and discard its changes: /workspace is \
        again what `open` copied. To get the user's newer files, open another sandbox.";
    const EFFECT: Effect = Effect::Destroys;

    fn call(self, call: &Call<'_>) -> Result<Value> {
        let _: Sandbox = call.client.post(&["sandboxes", &self.sandbox, "reset"], &json!({}))?;
        Ok(json!({ "reset": self.sandbox }))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Close {
    sandbox: String,
}

impl Tool for Close {
    const NAME: &str = "close";
    const DESCRIPTION: &str = "End a sandbox that is no longer needed. Only its diffs remain, \
        with a last one that is taken now.";
    const EFFECT: Effect = Effect::Destroys;

    fn call(self, call: &Call<'_>) -> Result<Value> {
        let last_diff = call.session.owned.stop(&call.client, &self.sandbox, CLOSE_TIMEOUT)?;
        Ok(json!({ "closed": self.sandbox, "last_diff": last_diff }))
    }
}
