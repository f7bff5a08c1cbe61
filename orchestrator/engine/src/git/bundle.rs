use std::sync::Arc;

use hotcell_api::{
    BundleRequest, Code, Diff, DiffNotes, MAX_NOTES, Result, Routing, Sandbox, SandboxSpec, Task,
};
use hotcell_guests::{HelperJob, Planner};
use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Nodes, lookup};
use hotcell_tenant::{GcPin, Tenant, WorkClass};

use super::{compose, file_changes, output, path, read_paths, store_paths, without};

const SCRIPT: &str = concat!(include_str!("prelude.sh"), include_str!("bundle.sh"));
const MAX_TEXT_BYTES: usize = 64 << 10;

/// A result with its commits.
pub struct BundleSource {
    name: String,
    at: String,
    base: Digest,
    result: Option<Digest>,
    git_dir: Option<Digest>,
    git_result: Option<Digest>,
    notes: DiffNotes,
    routing: Routing,
}

impl BundleSource {
    pub fn of_task(task: Task) -> Self {
        let Task { task: name, run, base, result, git_dir, git_result, notes, routing, .. } = task;
        Self {
            name,
            at: run.finished_at.unwrap_or(run.created_at),
            base,
            result,
            git_dir,
            git_result,
            notes,
            routing,
        }
    }

    pub fn of_diff(sandbox: Sandbox, diff: Diff) -> Self {
        let Diff { diff: number, created_at: at, base, result, git_dir, git_result, notes, .. } =
            diff;
        let (name, routing) = (format!("{}@{number}", sandbox.sandbox), sandbox.routing);
        Self { name, at, base, result: Some(result), git_dir, git_result, notes, routing }
    }
}

pub struct Bundle {
    pub blob: Digest,
    /// Changed files that the guest's git does not track, and that the bundle therefore lacks.
    pub left_out: Vec<TreePath>,
    _stored: GcPin,
}

/// The same request gives the same commits.
pub async fn make_bundle(
    planner: &Arc<Planner>,
    tenant: &Arc<Tenant>,
    source: BundleSource,
    BundleRequest { branch, message, squash }: BundleRequest,
) -> Result<Bundle> {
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
            "{name} has no commits on record; start new work with --with-git for those, or apply its changes to a working tree"
        ))
    })?;
    let (base, withheld) = (source.base, source.notes.withheld.iter().filter(|it| !it.artifact));
    let withheld = withheld.map(|it| it.path.bytes()).collect::<Result<Vec<_>>>()?;
    if !squash && withheld.len() >= MAX_NOTES {
        return Err(Code::Conflict.because(format!(
            "too many files of {name} are withheld to tell what it left uncommitted; --squash gives the others"
        )));
    }
    let _trees =
        tenant.fetch_and_pin(&[base, result, upstream, guests.unwrap_or(upstream)], &[]).await?;
    let (git_dir, _composed) = compose(tenant, upstream, move |store| {
        let packs = lookup(store, upstream, &path("objects/pack")?)?.filter(|it| it.is_directory());
        let packs = packs.map(|it| store.node(it.digest)).transpose()?.unwrap_or_default();
        let is_upstreams = |name: &[u8], item: &_| packs.entries().get(name) == Some(item);
        let own = without(store, (guests.unwrap_or(upstream), Some("objects/pack")), is_upstreams)?;
        let changed =
            file_changes(store, base, result)?.into_keys().map(|it| it.as_bytes().to_vec());
        let lists = (store_paths(store, changed)?, store_paths(store, withheld.into_iter())?);
        Ok(vec![("guest", own), ("changed", lists.0), ("withheld", lists.1)])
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
    let (workspace, _stored) = planner.run_helper(tenant, job).await.map_err(|error| match error.code {
        Code::Conflict if is_withheld => Code::Conflict.because(format!(
            "some git objects of {name} are withheld, as they hold a secret or could not be searched for one\n{error}"
        )),
        _ => error,
    })?;
    let find = move |Tenant { store, .. }: &Tenant| {
        let blob = output(store, workspace, ".hotcell-bundle", false)?.digest;
        Ok(Bundle { blob, left_out: read_paths(store, workspace, ".hotcell-left-out")?, _stored })
    };
    tenant.compute(WorkClass::Short, find).await
}
