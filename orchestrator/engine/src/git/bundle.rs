use std::sync::Arc;

use hotcell_api::{
    BundleRequest, Code, Diff, DiffNotes, Result, Routing, Sandbox, SandboxSpec, Task,
};
use hotcell_guests::{HelperJob, Planner};
use hotcell_store::{Digest, Nodes, lookup};
use hotcell_tenant::{GcPin, Tenant, WorkClass};

use super::{compose, output, path, without};

const SCRIPT: &str = concat!(include_str!("prelude.sh"), include_str!("bundle.sh"));
const MAX_TEXT_BYTES: usize = 64 << 10;

/// A result with its commits.
pub struct BundleSource {
    name: String,
    at: String,
    result: Option<Digest>,
    git_dir: Option<Digest>,
    git_result: Option<Digest>,
    notes: DiffNotes,
    routing: Routing,
}

impl BundleSource {
    pub fn of_task(task: Task) -> Self {
        let Task { task: name, run, result, git_dir, git_result, notes, routing, .. } = task;
        Self {
            name,
            at: run.finished_at.unwrap_or(run.created_at),
            result,
            git_dir,
            git_result,
            notes,
            routing,
        }
    }

    pub fn of_diff(sandbox: Sandbox, diff: Diff) -> Self {
        let Diff { diff: number, created_at: at, result, git_dir, git_result, notes, .. } = diff;
        let (name, routing) = (format!("{}@{number}", sandbox.sandbox), sandbox.routing);
        Self { name, at, result: Some(result), git_dir, git_result, notes, routing }
    }
}

/// Returns the digest of a git bundle. The same request gives the same commits.
pub async fn make_bundle(
    planner: &Arc<Planner>,
    tenant: &Arc<Tenant>,
    source: BundleSource,
    BundleRequest { branch, message, squash }: BundleRequest,
) -> Result<(Digest, GcPin)> {
    let name = &source.name;
    let branch = branch.unwrap_or_else(|| "hotcell".into());
    let message = message.unwrap_or_else(|| match squash {
        true => format!("Changes of {name}"),
        false => format!("Uncommitted changes of {name}"),
    });
    if [&branch, &message]
        .iter()
        .any(|text| text.contains('\0') || !(1..=MAX_TEXT_BYTES).contains(&text.len()))
    {
        return Err(
            Code::InvalidRequest.because("branch and message have 1 to 65,536 bytes, and no NUL")
        );
    }
    let result =
        source.result.ok_or_else(|| Code::Conflict.because(format!("{name} has no result")))?;
    let guests = source.git_result.filter(|_| !squash);
    let upstream = source.git_dir.filter(|_| squash || guests.is_some()).ok_or_else(|| {
        Code::Conflict.because(format!(
            "{name} has no commits; start work with --with-git for those, or apply its changes to a working tree"
        ))
    })?;
    let _trees = tenant.fetch_and_pin(&[result, upstream, guests.unwrap_or(upstream)], &[]).await?;
    let (git_dir, _composed) = compose(tenant, upstream, move |store| {
        let packs = lookup(store, upstream, &path("objects/pack")?)?.filter(|it| it.is_directory());
        let packs = packs.map(|it| store.node(it.digest)).transpose()?.unwrap_or_default();
        let is_upstreams = |name: &[u8], item: &_| packs.entries().get(name) == Some(item);
        let own = without(store, (guests.unwrap_or(upstream), Some("objects/pack")), is_upstreams)?;
        Ok(vec![("guest", own)])
    })
    .await?;
    let job = HelperJob {
        spec: SandboxSpec { base: Some(result), git_dir: Some(git_dir), ..SandboxSpec::default() },
        routing: Some(source.routing),
        script: SCRIPT,
        arguments: vec![branch, message, source.at],
        failure: Code::Conflict,
    };
    let is_withheld =
        !squash && source.notes.withheld.iter().any(|it| it.path.path.starts_with(".git/"));
    let (workspace, written) = planner.run_helper(tenant, job).await.map_err(|error| match error.code {
        Code::Conflict if is_withheld => Code::Conflict.because(format!(
            "some git objects of {name} are withheld, as they hold a secret or could not be searched for one\n{error}"
        )),
        _ => error,
    })?;
    let find = move |it: &Tenant| output(&it.store, workspace, ".hotcell-bundle", false);
    Ok((tenant.compute(WorkClass::Short, find).await?.digest, written))
}
