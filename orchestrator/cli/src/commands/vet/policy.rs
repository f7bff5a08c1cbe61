//! Finds the policy of a `vet`, which the code under test must never have written.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hotcell_api::{NetworkSpec, Rule};
use hotcell_protocol::TreePath;

use crate::arguments::Vet;
use crate::commands::containment::{MAX_FILE_BYTES, Policy, parse_policy, read_small};
use crate::commands::input::Input;

const USUAL_PATH: &str = ".hotcell/vet.toml";

pub fn read(options: &Vet, base: Option<&Input>) -> Result<Policy> {
    let named = options.policy.as_deref();
    let in_repository = named.and_then(|path| in_repository(options, path));
    match (base, named, in_repository) {
        (None, None, _) => Ok(Policy::default()),
        (Some(base), None, _) => Ok(of_base(base, Path::new(USUAL_PATH))?.unwrap_or_default()),
        (Some(base), Some(_), Some(path)) => of_base(base, &path)?.with_context(|| {
            format!("the base has no {}; a policy counts only once the base has it", path.display())
        }),
        (None, Some(path), Some(_)) => bail!(
            "{} is part of what is judged; name a file outside it, or give --base",
            path.display()
        ),
        (_, Some(path), None) if is_in_checkout(options, path) => bail!(
            "{} is in the change's checkout, but is no path below --repo; name one that the base has there, or a file outside the checkout",
            path.display()
        ),
        (_, Some(path), None) => {
            parse_policy(read_small(path)?).with_context(|| format!("correct {}", path.display()))
        }
    }
}

/// Returns the file's path in the repository, unless it lies outside. With a base, a relative path that
/// is no file here means one in the repository.
fn in_repository(options: &Vet, path: &Path) -> Option<PathBuf> {
    let top = options.directory().canonicalize().ok().filter(|_| options.is_local());
    let is_of_base = options.base.is_some() && path.is_relative() && !path.exists();
    let rest = top.and_then(|top| below(&top, path)).or(is_of_base.then(|| path.into()))?;
    Some(rest.components().filter(|it| it.as_os_str() != ".").collect())
}

/// The change owns all of its checkout, also where only a subdirectory is judged.
fn is_in_checkout(options: &Vet, path: &Path) -> bool {
    let directory = options.directory().canonicalize().ok().filter(|_| options.is_local());
    directory.is_some_and(|directory| {
        let top = directory.ancestors().find(|it| it.join(".git").exists()).unwrap_or(&directory);
        below(top, path).is_some() || path.canonicalize().is_ok_and(|it| it.starts_with(top))
    })
}

/// The change may have made the file or a directory above it a symlink, so each is tried unresolved.
fn below(top: &Path, path: &Path) -> Option<PathBuf> {
    let absolute = std::path::absolute(path).ok()?;
    let is_top = |directory: &&Path| directory.canonicalize().is_ok_and(|it| it == top);
    let rest = absolute.strip_prefix(absolute.ancestors().filter(is_top).last()?).ok()?;
    (!rest.starts_with("..")).then(|| rest.into())
}

fn of_base(base: &Input, path: &Path) -> Result<Option<Policy>> {
    let read = || -> Result<_> {
        let bytes = base.read_file(&TreePath::new(path.as_os_str().as_bytes())?, MAX_FILE_BYTES)?;
        bytes.map(parse_policy).transpose()
    };
    read().with_context(|| format!("correct {} in the base", path.display()))
}

/// Every rule is download-only, unless it is one for uploads.
pub fn network(options: &Vet, policy: &Policy, has_install: bool) -> Result<NetworkSpec> {
    let given = &options.network;
    if !has_install {
        ensure!(
            given.allow.is_empty() && given.allow_upload.is_empty() && given.broker.is_empty(),
            "only the install step has the network; give it with --install, or leave out the rules"
        );
        return Ok(NetworkSpec::default());
    }
    let brokers = [policy.network.brokers.as_slice(), &given.broker].concat();
    let downloads = policy.network.allow.iter().chain(&given.allow).cloned();
    let downloads =
        downloads.chain(brokers.iter().flat_map(|it| it.rule())).map(Rule::for_downloads);
    let uploads = policy.allow_upload.iter().chain(&given.allow_upload).cloned();
    Ok(NetworkSpec { allow: downloads.chain(uploads).collect(), brokers })
}
