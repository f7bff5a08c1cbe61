//! A journal for a task's small files. Their content is committed with the task's result, so they
//! are durable without an `fsync` of their own. A row goes once its file has been synced.

use hotcell_api::Result;

use crate::Tables;

pub struct UnsyncedFile {
    pub sequence: i64,
    pub tenant: String,
    /// The file's name in the directory of the tenant's logs.
    pub name: String,
}

impl Tables<'_> {
    /// The row is deleted with the task.
    pub fn journal_file(&self, tenant: &str, task: &str, name: &str, content: &[u8]) -> Result<()> {
        let insert = "INSERT INTO unsynced_files (tenant, task, name, content) VALUES (?, ?, ?, ?)";
        self.execute(insert, (tenant, task, name, content))
    }

    /// Lists up to `limit` files after the position `after`, oldest first.
    pub fn unsynced_files(&self, after: i64, limit: u32) -> Result<Vec<UnsyncedFile>> {
        let query = "SELECT sequence, tenant, name FROM unsynced_files WHERE sequence > ? ORDER BY 1 LIMIT ?";
        let rows = self.rows(query, (after, limit))?.into_iter();
        Ok(rows.map(|(sequence, tenant, name)| UnsyncedFile { sequence, tenant, name }).collect())
    }

    /// Returns `None` if the file's task has been deleted since it was listed.
    pub fn journalled_content(&self, file: &UnsyncedFile) -> Result<Option<Vec<u8>>> {
        let query = "SELECT content FROM unsynced_files WHERE sequence = ?";
        Ok(self.row(query, [file.sequence])?.map(|(content,)| content))
    }

    /// Forgets `file` and all that came before it.
    pub fn mark_synced(&self, file: &UnsyncedFile) -> Result<()> {
        self.execute("DELETE FROM unsynced_files WHERE sequence <= ?", [file.sequence])
    }
}
