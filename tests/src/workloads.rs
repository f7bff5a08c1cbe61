//! Workloads that depend on how a tree's drives are made, for the tests of every profile.

use crate::{Directory, Instance, changes, text};

/// A Makefile that builds two files into `$OUT`, and prints the name of each one that it builds.
pub const MAKEFILE: &str =
    "all: $(OUT)/one $(OUT)/two\n$(OUT)/%: src/%\n\t@mkdir -p $(OUT); cp $< $@; echo built $*\n";

/// One process maps `app.db` read-only, and three others then insert 150 rows.
const SHARE_A_DATABASE: &str = r#"
import os, sqlite3
def connect(mode):
    database = sqlite3.connect(f"file:app.db?mode={mode}", uri=True, timeout=60, isolation_level=None)
    database.execute("pragma mmap_size = 100000000")
    database.execute("pragma synchronous = off")
    return database
go, release = os.pipe()
for _ in range(3):
    if os.fork() == 0:
        os.read(go, 1)
        writer = connect("rw")
        for _ in range(50):
            writer.execute("insert into rows values (zeroblob(500))")
        writer.execute("pragma wal_checkpoint")
        os._exit(0)
reader = connect("ro")
count = lambda: reader.execute("select count(*) from rows").fetchall()[0][0]
before = count()
os.write(release, b"123")
for _ in range(3):
    os.wait()
print(before, count(), reader.execute("pragma integrity_check").fetchall()[0][0])
"#;

/// A repository with an empty SQLite database in WAL mode, and `share.py`.
pub fn with_database() -> Directory {
    let repository = Directory::with(&[("share.py", SHARE_A_DATABASE)]);
    repository.sh(r#"python3 -c 'import sqlite3; database = sqlite3.connect("app.db")
database.executescript("pragma journal_mode = wal; create table rows (a)"); database.close()'"#);
    repository
}

pub fn check_shared_database(daemon: &Instance, options: &[&str]) {
    let result = daemon.result(&with_database(), options, "python3 share.py", 0);
    assert_eq!(text(&result["stdout"]), "0 150 ok\n");
    assert!(changes(&result).contains(&"modified app.db".into()), "{result}");
}
