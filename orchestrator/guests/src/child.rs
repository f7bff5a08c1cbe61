//! Helper processes that parse one file of a tenant's or a guest's. Each confines itself before it
//! reads a byte.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::{ChildStdout, ExitStatus, Stdio};

use hotcell_runtime::confine;
use rustix::process::{Resource, Rlimit, setrlimit};

/// Reads an archive, and writes a pack. Its argument is the most bytes that it may unpack.
pub const ARCHIVE_COMMAND: &str = "read-archive";
/// Reads the export of a `.git`, and writes its objects inflated.
pub const INFLATE_COMMAND: &str = "inflate-objects";
const MAX_MEMORY_BYTES: u64 = 2 << 30;
const MAX_CPU_SECONDS: u64 = 1800;
const MAX_REPORT_BYTES: u64 = 1 << 20;

/// A helper process, which is killed when this is dropped.
pub struct Child {
    process: std::process::Child,
    stderr: File,
}

impl Child {
    /// Starts `command` with `input` as its stdin, and returns its stdout. It blocks.
    pub fn spawn(
        (command, arguments): (&str, &[String]),
        scratch: &Path,
        mut input: File,
    ) -> io::Result<(Self, ChildStdout)> {
        input.rewind()?;
        let (mut command, stderr) =
            (confine::command(command, scratch), tempfile::tempfile_in(scratch)?);
        command.args(arguments).stdin(input).stdout(Stdio::piped()).stderr(stderr.try_clone()?);
        let mut process = command.spawn()?;
        let stdout = process.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        Ok((Self { process, stderr }, stdout))
    }

    /// Waits for its end, and returns what it wrote to stderr. It blocks.
    pub fn wait(mut self) -> io::Result<(ExitStatus, String)> {
        let (status, mut report) = (self.process.wait()?, Vec::new());
        self.stderr.rewind()?;
        (&self.stderr).take(MAX_REPORT_BYTES).read_to_end(&mut report)?;
        Ok((status, String::from_utf8_lossy(&report).into_owned()))
    }

    /// Confines the calling helper. No file that it has open may grow past `file_bytes`.
    pub fn confine(file_bytes: u64) -> anyhow::Result<()> {
        let limits = [
            (Resource::As, MAX_MEMORY_BYTES),
            (Resource::Cpu, MAX_CPU_SECONDS),
            (Resource::Fsize, file_bytes.max(MAX_REPORT_BYTES)),
            (Resource::Core, 0),
        ];
        for (resource, most) in limits {
            setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?;
        }
        confine::enter(confine::NOBODY, confine::Helper::Parser)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
