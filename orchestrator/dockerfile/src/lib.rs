//! Turns a Dockerfile or a `devcontainer.json` into the stages of a build. Only the client reads
//! these files. The daemon uses just the expansion of variables.
//!
//! Both files may be a stranger's. They can read nothing on this machine but their build context.

mod add;
mod copy;
mod devcontainer;
mod evaluate;
mod expand;
mod instruction;
mod mounts;
mod parse;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use hotcell_api::{Stage, StageBase, TemplateSettings};
use hotcell_store::Digest;

pub use self::devcontainer::read_devcontainer;
pub use self::evaluate::{DEFAULT_PATH, read_dockerfile};
pub use self::expand::{Expander, Variables};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// What reading a file needs from the registries and the daemon.
pub trait Resources {
    /// Fetches an image, and makes its layers known to the daemon.
    fn image(&mut self, reference: &str) -> Result<(StageBase, hotcell_image::Config)>;

    fn template(&mut self, name: &str) -> Result<TemplateSettings>;

    /// Downloads what `ADD` names, if the build may reach it.
    fn download(&mut self, url: &str) -> Result<File>;

    fn store_archive(&mut self, archive: File) -> Result<Digest>;

    /// Stores a directory as git sees it.
    fn store_tree(&mut self, directory: &Path) -> Result<Digest>;
}

#[derive(Default)]
pub struct Options {
    /// By default, the directory that the file is in or names.
    pub context: Option<PathBuf>,
    pub arguments: BTreeMap<String, String>,
    /// The stage to build. By default the last.
    pub target: Option<String>,
    /// The names of the secrets that the build is given.
    pub secrets: BTreeSet<String>,
}

pub struct Build {
    pub stages: Vec<Stage>,
    pub settings: TemplateSettings,
    /// What the user should know, such as which settings have no effect.
    pub notices: Vec<String>,
    /// The labels of the image that the last stage starts from.
    labels: BTreeMap<String, String>,
}

/// Reads a text file without its byte order mark, and with Unix's line endings.
fn read_text(path: &Path) -> Result<String> {
    use std::io::Read;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    let name = path.display();
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{name} is past the limit of 1 MiB; is it the right file?"
    );
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.with_context(|| format!("{name} is not UTF-8 text; save it as such"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// Text from a file, made fit for a message.
fn shown(text: &str) -> String {
    hotcell_protocol::escape_start(text.as_bytes(), 100)
}

/// Resolves `path` against the absolute `directory`, without looking at any file.
pub fn absolute(directory: &str, path: &str) -> String {
    let mut names = Vec::new();
    for name in
        (if path.starts_with('/') { "" } else { directory }).split('/').chain(path.split('/'))
    {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}
