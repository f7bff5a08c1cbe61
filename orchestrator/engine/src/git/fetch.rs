use std::sync::Arc;

use hotcell_api::{Broker, Code, GitImport, Imported, NetworkSpec, Origin, Result, SandboxSpec};
use hotcell_guests::{HelperJob, Planner};
use hotcell_store::patch::ObjectFormat;
use hotcell_tenant::{Tenant, WorkClass};

use super::output;
use crate::urls::parse_http_url;

const SCRIPT: &str = concat!(include_str!("prelude.sh"), include_str!("fetch.sh"));
const USUAL_DEPTH: u32 = 1000;
const MAX_WORD_BYTES: usize = 1024;

/// Fetches a commit in a guest that can reach only the URL's host.
pub async fn fetch_repository(
    planner: &Arc<Planner>,
    tenant: &Arc<Tenant>,
    request: GitImport,
) -> Result<Imported> {
    let GitImport { url, revision, token, username, with_git, depth, trust, profile } = request;
    let invalid = |text: &str| Code::InvalidRequest.because(text);
    let (url, target) = parse_http_url(&url)?;
    let words = [
        revision.unwrap_or_else(|| "HEAD".into()),
        username.unwrap_or_else(|| "x-access-token".into()),
    ];
    if words
        .iter()
        .any(|it| !(1..=MAX_WORD_BYTES).contains(&it.len()) || it.contains(char::is_control))
    {
        return Err(invalid("revision and username have 1 to 1,024 bytes of plain text"));
    } else if depth.is_some_and(|depth| depth == 0 || i32::try_from(depth).is_err()) {
        return Err(invalid("depth must be from 1 to 2,147,483,647"));
    } else if token.is_some() && url.scheme() != "https" {
        return Err(invalid("a token is sent only to an https URL"));
    }
    let broker = token.as_ref().map(|_| Broker {
        secret: "TOKEN".into(),
        host: target.clone(),
        paths: vec![url.path().into()],
        ..Broker::default()
    });
    let allow =
        vec![target.parse().map_err(|problem: String| invalid(&format!("url: {problem}")))?];
    let spec = SandboxSpec {
        network: NetworkSpec { allow, brokers: Vec::from_iter(broker) },
        secrets: token.into_iter().map(|token| ("TOKEN".into(), token)).collect(),
        trust,
        profile,
        ..SandboxSpec::default()
    };
    let depth = if with_git { depth.unwrap_or(USUAL_DEPTH) } else { 1 };
    let arguments = [url.into(), depth.to_string()].into_iter().chain(words).collect();
    let job =
        HelperJob { spec, routing: None, script: SCRIPT, arguments, failure: Code::InvalidRequest };
    let (workspace, _written) = planner.run_helper(tenant, job).await?;
    let imported = tenant.compute(WorkClass::Short, move |Tenant { store, .. }| {
        let (id, mut commit) = (output(store, workspace, "commit", false)?, Vec::new());
        if id.size <= 64 {
            store.copy_blob(id.digest, &mut commit)?;
        }
        let object_format =
            if commit.len() == 64 { ObjectFormat::Sha256 } else { ObjectFormat::Sha1 };
        Ok(Imported {
            base: output(store, workspace, "tree", true)?.digest,
            git_dir: Some(output(store, workspace, "git", true)?.digest).filter(|_| with_git),
            commit: Some(hotcell_protocol::escape(&commit)),
            origin: Origin { directory: None, object_format },
            notices: Vec::new(),
        })
    });
    let imported = imported.await?;
    let trees = [imported.base].into_iter().chain(imported.git_dir).collect();
    tenant.objects().publish_trees(tenant, trees).await.map(|()| imported)
}
