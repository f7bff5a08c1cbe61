//! Looks for decoys in what leaves a guest by other ways than HTTP, which the proxy searches itself.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::PathBuf;

use hotcell_api::{ChangeKind, EntryKind, Result, Task};
use hotcell_evidence::{Event, Kind, Source};

use super::LedgerRecorder;

impl LedgerRecorder {
    /// A name that is looked up may have a dot anywhere in the decoy.
    pub(super) fn leak_in_name(&self, event: &Event) -> Option<Event> {
        let host = event.host.as_ref().filter(|_| event.action == "lookup")?;
        let is_found = self.decoy_finder.finds(host.replace('.', "").as_bytes());
        is_found.then(|| Event { host: Some(host.clone()), ..leak("a name that it looked up") })
    }

    /// Searches a finished task's output, changes and artifacts. It blocks.
    pub fn note_leaks_in(
        &self,
        task: &Task,
        logs: impl IntoIterator<Item = PathBuf>,
    ) -> Result<()> {
        if self.decoy_finder.is_empty() {
            return Ok(());
        }
        for log in logs {
            match File::open(log) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                file => self.record(self.has_decoy(file?)?.then(|| leak("the output"))),
            }
        }
        let changes = task.changes.iter().flatten();
        let files = changes
            .filter(|it| it.change != ChangeKind::Deleted && it.entry.kind == EntryKind::File)
            .map(|it| (self.workspace.as_str(), &it.path, it.entry.digest));
        let artifacts = task.artifacts.iter().map(|it| ("/artifacts", &it.path, it.digest));
        for (top, path, digest) in files.chain(artifacts) {
            if self.has_decoy(self.tenant.store.blob(digest)?.1)? {
                let path = format!("{top}/{}", path.path);
                self.record([self.with_path(leak("the result"), path.as_bytes())]);
            }
        }
        Ok(())
    }

    fn has_decoy(&self, mut content: impl Read) -> Result<bool> {
        let (mut search, mut piece) = (self.decoy_finder.stream(), vec![0; 64 << 10]);
        loop {
            match content.read(&mut piece)? {
                0 => return Ok(false),
                length if search.finds_in(&piece[..length]) => return Ok(true),
                _ => {}
            }
        }
    }
}

fn leak(place: &str) -> Event {
    Event { detail: Some(format!("in {place}")), ..Event::new(Kind::Secret, Source::Host, "leak") }
}
