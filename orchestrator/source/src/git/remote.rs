//! Fetches a commit into a temporary bare repository. This runs the `git` binary, so that the
//! user's credentials, proxies and SSH settings apply.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gix::bstr::{BString, ByteSlice};
use hotcell_protocol::escape;

use super::describe::{self, MAX_COMMITS, TagKind};
use super::git_dir::PendingGitDir;
use super::history::USUAL_COMMITS;
use super::options::Depth;
use super::redact::redact;
use super::repository::{self, Location};
use super::revision;
use crate::error::{Error, Result};
use crate::{Capture, Options, Provenance};

const FETCHED: &str = "refs/hotcell/fetched";
/// Git takes this depth for the whole history.
const FULL_DEPTH: usize = i32::MAX as usize;
const MAX_SHOWN_CHARACTERS: usize = 1000;
const SETTINGS: [&str; 6] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "protocol.ext.allow=never",
    "protocol.fd.allow=never",
    "maintenance.auto=false",
    "gc.auto=0",
];
/// Git sets these for its hooks. If we run in one, they would point git at the user's repository.
const REPOSITORY_VARIABLES: [&str; 10] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_GRAFT_FILE",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_QUARANTINE_PATH",
    "GIT_SHALLOW_FILE",
    "GIT_WORK_TREE",
];

pub(crate) fn read(url: &str, revision: Option<&str>, options: &Options) -> Result<Capture> {
    let revision = revision.unwrap_or("HEAD");
    check(url, revision)?;
    let temporary = tempfile::Builder::new()
        .prefix("hotcell-fetch-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .map_err(Error::Temporary)?;
    let mut fetcher = Fetcher { url, revision, git_dir: temporary.path().join("sha1") };
    let tags = if options.git.is_some() { Tags::Follow } else { Tags::Skip };
    let depth = options.git.as_ref().map_or(1, |git| match git.depth {
        // The usual history ends at the first cut past its length.
        Depth::Usual => 2 * USUAL_COMMITS,
        Depth::Commits(count) => count.get().min(FULL_DEPTH),
        Depth::Full => FULL_DEPTH,
    });
    fetcher.init(&[])?;
    if let Err(error) = fetcher.fetch(depth, tags) {
        // A fetch needs a repository with the remote's hash function. A clone would choose that
        // itself, but cannot ask for a single commit.
        if !fetcher.remote_uses_sha256() {
            return Err(error);
        }
        fetcher.git_dir = temporary.path().join("sha256");
        fetcher.init(&["--object-format=sha256"])?;
        fetcher.fetch(depth, tags)?;
    }
    let branch = options.git.as_ref().map(|git| fetcher.prepare_git_dir(git.depth));
    let branch = branch.transpose()?.flatten();

    let location =
        Location { repository: fetcher.open()?, top: None, subdirectory: PathBuf::new() };
    let repository = &location.repository;
    let commit = repository::resolve(repository, FETCHED)?;
    let git_dir = |options| PendingGitDir::start(repository, (commit, branch), options, None);
    let git_dir = options.git.as_ref().map(git_dir).transpose()?;
    let provenance = Provenance { repository: redact(url, url), commit: Some(commit.to_string()) };
    let capture = revision::capture(&location, commit, git_dir, Some(temporary))?;
    Ok(Capture { provenance: Some(provenance), ..capture })
}

fn check(url: &str, revision: &str) -> Result<()> {
    if url.is_empty() || url.starts_with('-') || url.starts_with("ext::") || url.starts_with("fd::")
    {
        return Err(Error::Invalid(format!(
            "\"{}\" is refused as a git URL; use one such as https://HOST/PATH or USER@HOST:PATH",
            escape(redact(url, url).as_bytes())
        )));
    }
    // Anything else could be read as an option or as a refspec.
    if revision.starts_with(['-', '+'])
        || gix::validate::reference::name_partial(revision.into()).is_err()
    {
        return Err(Error::Invalid(format!(
            "\"{}\" cannot be fetched; name a branch, a tag or a full commit id",
            escape(revision.as_bytes())
        )));
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Tags {
    Skip,
    /// Also fetch the tags of the fetched commits.
    Follow,
}

struct Fetcher<'a> {
    url: &'a str,
    revision: &'a str,
    git_dir: PathBuf,
}

impl Fetcher<'_> {
    fn init(&self, options: &[&str]) -> Result<()> {
        self.git(&[&["init", "--quiet", "--bare", "--template="], options].concat()).map(drop)
    }

    fn fetch(&self, depth: usize, tags: Tags) -> Result<()> {
        let depth = format!("--depth={depth}");
        let refspec = format!("+{}:{FETCHED}", self.revision);
        let mut arguments = vec!["fetch", "--quiet", "--no-recurse-submodules", &depth];
        if tags == Tags::Skip {
            arguments.push("--no-tags");
        }
        arguments.extend(["--", self.url, &refspec]);
        self.git(&arguments).map(drop)
    }

    /// By default, fetches back to the nearest tag. Returns the branch that the revision is, if any.
    fn prepare_git_dir(&self, depth: Depth) -> Result<Option<BString>> {
        let listed =
            self.git(&["ls-remote", "--symref", "--", self.url, self.revision, "refs/tags/*"])?;
        let references: Vec<_> = listed.lines().filter_map(|l| l.split_once_str("\t")).collect();
        let tags = references.iter().filter(|(_, name)| name.starts_with(b"refs/tags/"));
        let wanted = tags
            .map(|(_, name)| name.ends_with(b"^{}"))
            .map(|peeled| if peeled { TagKind::Annotated } else { TagKind::Lightweight })
            .max();
        // In a shallow fetch, commits below the depth can look like part of a merged branch.
        if matches!(depth, Depth::Commits(_))
            && !self.git(&["rev-list", "--merges", FETCHED])?.is_empty()
        {
            self.fetch(FULL_DEPTH, Tags::Follow)?;
        }
        if depth == Depth::Usual && self.git_dir.join("shallow").exists() {
            let repository = self.open()?;
            let head = repository::resolve(&repository, FETCHED)?;
            let needed =
                describe::find_needed(&repository, &describe::tags_by_commit(&repository)?, head)?;
            if !needed.gave_up && (needed.reaches < wanted || needed.met_shallow_end) {
                self.fetch(MAX_COMMITS, Tags::Follow)?;
            }
        }

        // The order in which git tries a short name.
        let branch = ["", "refs/", "refs/tags/", "refs/heads/"].into_iter().find_map(|prefix| {
            let full = format!("{prefix}{}", self.revision);
            let (value, name) = references.iter().find(|(_, name)| *name == full.as_bytes())?;
            Some(BString::from(value.strip_prefix(b"ref: ").unwrap_or(name)))
        });
        Ok(branch.filter(|name| {
            name.starts_with(b"refs/heads/")
                && gix::validate::reference::name(name.as_ref()).is_ok()
        }))
    }

    /// Reads what the remote advertised in the last fetch. To ask it again could prompt the user for
    /// a password a second time.
    fn remote_uses_sha256(&self) -> bool {
        let packets = fs::read(packet_trace(&self.git_dir)).unwrap_or_default();
        packets.lines().any(|packet| packet.ends_with(b"< object-format=sha256"))
    }

    fn open(&self) -> Result<gix::Repository> {
        repository::open_if_present(&self.git_dir)?.ok_or_else(|| self.failure("nothing arrived"))
    }

    fn git(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let output = git_command(&self.git_dir).args(arguments).output().map_err(|cause| {
            Error::Git(format!("cannot run git, which --git needs: {cause}; install git"))
        })?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let stderr = output.stderr.trim().to_str_lossy();
        Err(self.failure(&if stderr.is_empty() {
            output.status.to_string().into()
        } else {
            stderr
        }))
    }

    fn failure(&self, cause: &str) -> Error {
        let cause = redact(cause, self.url).split_whitespace().collect::<Vec<_>>().join(" ");
        let cause: String = cause.chars().take(MAX_SHOWN_CHARACTERS).collect();
        Error::Git(format!(
            "cannot fetch \"{}\" from \"{}\": {}; check the URL and your access with \
             `git ls-remote`, and name a branch, a tag or a full commit id",
            escape(self.revision.as_bytes()),
            escape(redact(self.url, self.url).as_bytes()),
            escape(cause.as_bytes())
        ))
    }
}

/// The file in which git logs the protocol's packets, without those of the pack itself.
fn packet_trace(git_dir: &Path) -> PathBuf {
    git_dir.with_extension("packets")
}

/// A git that runs no hook, whatever the settings say and wherever we were started.
pub(super) fn plain_git() -> Command {
    let mut command = Command::new("git");
    for variable in REPOSITORY_VARIABLES {
        command.env_remove(variable);
    }
    command.envs([
        ("LC_ALL", "C"),
        ("GIT_DEFAULT_HASH", "sha1"),
        ("GIT_DEFAULT_REF_FORMAT", "files"),
    ]);
    command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
    command
}

fn git_command(git_dir: &Path) -> Command {
    let mut command = plain_git();
    command.env("GIT_TRACE_PACKET", packet_trace(git_dir));
    // Standard input belongs to the task; git asks for passwords on the terminal itself.
    command.arg("--git-dir").arg(git_dir).stdin(Stdio::null());
    command
}
