//! The writes that no diff has: those outside the workspace, and those in its `.git`.

use hotcell_evidence::{Event, Kind, PathClass};
use maud::{Markup, html};

use crate::page::more_uncounted;
use crate::rows::Rows;
use crate::{count, sanitise};

#[derive(Default)]
pub struct Writes {
    /// By whether the path is temporary, so that a flood of those pushes no other off the page.
    rows: Rows<(bool, String), Write>,
    to_caches: u64,
}

#[derive(Default)]
struct Write {
    program: Option<String>,
    is_deleted: bool,
}

impl Writes {
    pub fn record(&mut self, event: &Event, workspace: &str) {
        let Some(path) = event.path.as_ref().filter(|_| event.kind == Kind::Write) else { return };
        let in_workspace = path.strip_prefix(workspace).filter(|rest| rest.starts_with('/'));
        if in_workspace
            .is_some_and(|rest| !rest.starts_with("/.git/") || rest.starts_with("/.git/objects/"))
        {
            return;
        } else if event.class == Some(PathClass::Cache) {
            self.to_caches += 1;
            return;
        }
        let is_temporary = ["/tmp/", "/var/tmp/"].iter().any(|top| path.starts_with(top));
        self.rows.update((is_temporary, path.clone()), |row| {
            row.program = row.program.take().or(event.program.clone());
            row.is_deleted = event.action == "deleted";
        });
    }

    pub fn table(&self) -> Markup {
        html! {
            @if self.rows.kept.is_empty() { p.dim { "None outside the workspace or in its .git." } } @else {
                table {
                    thead { tr { th { "Path" } th { "Program" } } }
                    @for ((is_temporary, path), Write { program, is_deleted }) in &self.rows.kept {
                        tr.dim[*is_temporary] {
                            td.text { (sanitise(path)) @if *is_deleted { " (deleted)" } }
                            td.text { (sanitise(program.as_deref().unwrap_or_default())) }
                        }
                    }
                }
                (more_uncounted(self.rows.is_truncated))
            }
            @if self.to_caches > 0 { p.dim { "Left out: " (count(self.to_caches, "write")) " to caches." } }
        }
    }
}
