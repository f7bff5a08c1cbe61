//! Makes a branch of a bundle in the user's repository. The bundle is hostile, so git checks every
//! object before any enters the repository. The working tree, the index and `HEAD` stay as they are.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use gix::ObjectId;
use gix::bstr::ByteSlice;
use hotcell_protocol::{escape, escape_start};

use super::remote::plain_git;
use crate::error::{Error, Result, show};

const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_PACK_BYTES: u64 = 2 << 30;

/// A branch that a repository does not have yet.
pub struct NewBranch<'a> {
    repository: &'a Path,
    reference: String,
    packs: PathBuf,
}

impl<'a> NewBranch<'a> {
    /// Fails unless the branch could be made.
    pub fn check(repository: &'a Path, name: &str) -> Result<Self> {
        let (reference, shown) = (format!("refs/heads/{name}"), escape(name.as_bytes()));
        let mut branch = Self { repository, reference, packs: PathBuf::new() };
        let packs =
            branch.git(&["rev-parse", "--git-path", "objects/pack"], None).map_err(|cause| {
                Error::Invalid(format!(
                    "no branch can be made in {}: {cause}; name a git repository",
                    show(repository)
                ))
            })?;
        branch.packs =
            std::path::absolute(repository.join(OsStr::from_bytes(packs.trim_ascii_end())))
                .map_err(Error::Temporary)?;
        if name.starts_with('-')
            || name == "HEAD"
            || branch.git(&["check-ref-format", &branch.reference], None).is_err()
        {
            return Err(Error::Invalid(format!(
                "\"{shown}\" is no name for a branch; choose another"
            )));
        } else if branch.git(&["show-ref", "--verify", &branch.reference], None).is_ok() {
            return Err(Error::Invalid(format!(
                "the branch \"{shown}\" exists already; choose another name, or delete it first"
            )));
        }
        Ok(branch)
    }

    /// Returns the commit that the branch is at, and how many commits it has brought.
    pub fn make_from(&self, mut bundle: File) -> Result<(String, u64)> {
        let refused = |cause: &str| {
            Error::Git(format!(
                "the commits are refused, and no branch is made: {cause}; `hotcell apply` without --branch still gives the changes"
            ))
        };
        let (tip, needed) =
            read_header(&mut bundle).ok_or_else(|| refused("the bundle is damaged"))?;
        if let Some(absent) =
            needed.iter().find(|id| self.git(&["cat-file", "-e", id], None).is_err())
        {
            return Err(Error::Invalid(format!(
                "{} lacks the commit {absent}, which the new ones build on; fetch it, or name the repository that the work came from",
                show(self.repository)
            )));
        }
        // Git looks for no pack in a directory below, and `git gc` removes one that is left by this name.
        let quarantine = tempfile::Builder::new().prefix("tmp_").tempdir_in(&self.packs);
        let quarantine = quarantine.map_err(Error::Temporary)?;
        let (pack, limit) =
            (quarantine.path().join("new.pack"), format!("--max-input-size={MAX_PACK_BYTES}"));
        let index = ["index-pack", "--strict", "--stdin", "--fix-thin", &limit].map(OsStr::new);
        let indexed = self.git(&[&index[..], &[pack.as_os_str()]].concat(), Some(bundle));
        let indexed = indexed.map_err(|cause| refused(&cause))?;
        let checksum = indexed.fields().last().unwrap_or_default().to_str_lossy();
        for extension in ["pack", "idx"] {
            let target = self.packs.join(format!("pack-{checksum}.{extension}"));
            fs::rename(pack.with_extension(extension), target).map_err(Error::Temporary)?;
        }
        let (commit, older) = (format!("{tip}^{{commit}}"), needed.iter().map(String::as_str));
        let count =
            Vec::from_iter(["rev-list", "--count", &commit, "--not"].into_iter().chain(older));
        let count = self.git(&count, None).map_err(|cause| refused(&cause))?;
        // The empty old value makes git refuse a branch that has appeared meanwhile.
        let made =
            self.git(&["update-ref", "-m", "hotcell apply", &self.reference, &tip, ""], None);
        made.map_err(|cause| {
            Error::Git(format!("cannot make the branch: {cause}; choose another name"))
        })?;
        Ok((tip, count.trim().to_str_lossy().parse().unwrap_or(0)))
    }

    /// Returns git's output, or its complaint.
    fn git(&self, arguments: &[impl AsRef<OsStr>], input: Option<File>) -> Result<Vec<u8>, String> {
        let mut git = plain_git();
        // A partial clone must not ask its remote for whatever a guest's commits name.
        git.env("GIT_NO_LAZY_FETCH", "1").arg("-C").arg(self.repository).args(arguments);
        let output = git.stdin(input.map_or_else(Stdio::null, Stdio::from)).output();
        let output = output.map_err(|cause| format!("cannot run git: {cause}"))?;
        match output.status.success() {
            true => Ok(output.stdout),
            false => Err(escape_start(&output.stderr.trim().replace("\n", "; "), 600)),
        }
    }
}

/// Returns a bundle's one commit and the commits that it builds on, and moves to its pack.
fn read_header(bundle: &mut File) -> Option<(String, Vec<String>)> {
    let (mut tip, mut needed, mut length) = (None, Vec::new(), 0);
    for line in BufReader::new((&*bundle).take(MAX_HEADER_BYTES)).split(b'\n') {
        let line = line.ok()?;
        length += line.len() as u64 + 1;
        let id = |text: &[u8]| Some(ObjectId::from_hex(text.fields().next()?).ok()?.to_string());
        match &line[..] {
            [] => {
                return bundle.seek(SeekFrom::Start(length)).ok().and(tip).map(|tip| (tip, needed));
            }
            [b'#' | b'@', ..] => {}
            [b'-', prerequisite @ ..] => needed.push(id(prerequisite)?),
            reference => tip = Some(id(reference)?),
        }
    }
    None
}
