//! Runs one command, from its spawn to its exit.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::path::Path;
use std::pin::Pin;
use std::process::{self, Stdio};
use std::rc::Rc;
use std::time::Duration;

use hotcell_protocol::guest::Stream;
use hotcell_protocol::{Command, Exit, Reply, RequestId, Status, escape};
use rustix::pipe::{PipeFlags, pipe_with};
use tokio::net::unix::pipe;
use tokio::sync::{oneshot, watch};
use tokio::task::{spawn_blocking, spawn_local};

use crate::cgroup::LimitHits;
use crate::clock::Clock;
use crate::control::Control;
use crate::drive_errors::DriveErrors;
use crate::observer::Observer;
use crate::process_set::ProcessSet;
use crate::reaper::Reaper;
use crate::user::User;
use crate::{Platform, etc, terminal, workspace};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Helpers such as Python's resource tracker end just after their parent. A vetted command's get this
/// long, so that they are no finding.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// An upper bound on the output that a terminal can buffer.
const TERMINAL_BYTES: usize = 128 << 10;
const KILLED: Status = Status::Signal(hotcell_protocol::SIGKILL);

/// Where one of a command's streams goes. The stream ends when this is dropped.
pub trait Output {
    fn write<'a>(&'a self, bytes: &'a [u8]) -> Pin<Box<dyn Future<Output = ()> + 'a>>;
}

impl Output for Stream {
    /// Errors are ignored so that the command does not block if the host stops reading.
    fn write<'a>(&'a self, bytes: &'a [u8]) -> Pin<Box<dyn Future<Output = ()> + 'a>> {
        Box::pin(async move { _ = Stream::write(self, bytes).await })
    }
}

/// What all commands of a guest share.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub platform: Platform,
    pub reaper: &'a Reaper,
    pub observer: &'a Observer,
    pub clock: &'a Clock,
    pub drive_errors: &'a Rc<DriveErrors>,
}

#[derive(Default)]
pub struct Started {
    pub control: Rc<Control>,
    /// There are none if the command did not start.
    pub processes: Option<Rc<ProcessSet>>,
}

struct Running {
    processes: Rc<ProcessSet>,
    status: oneshot::Receiver<Status>,
    control: Rc<Control>,
    /// The pipes of stdout and stderr, or only the terminal if the command has one.
    output: Vec<pipe::Receiver>,
}

/// The agent's ends of a command's standard streams.
struct StdioEnds {
    stdin: Option<pipe::Sender>,
    output: Vec<pipe::Receiver>,
    terminal: Option<OwnedFd>,
}

enum SpawnError {
    Refused(String),
    /// The program cannot be run, which a shell reports with 126 or 127.
    Program(io::Error),
    Failed(io::Error),
}

impl From<io::Error> for SpawnError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

/// Starts the command, and calls `reply` when it has ended.
pub fn start(
    Context { platform, reaper, observer, clock, drive_errors }: Context<'_>,
    (id, command): (RequestId, Command),
    streams: [Box<dyn Output>; 2],
    reply: impl FnOnce(Reply) + 'static,
) -> Started {
    let before = LimitHits::count(platform);
    let spawned = spawn(platform, &command, id, reaper);
    let started = spawned.as_ref().map_or_else(
        |_| Started::default(),
        |it| Started { control: it.control.clone(), processes: Some(it.processes.clone()) },
    );
    if let Err(SpawnError::Refused(reason)) = spawned {
        // Replying here, before any await, means that the host sees the refusal before the reply to
        // any later request.
        reply(Reply::Refused(reason));
        return started;
    }
    let (observer, clock, drive_errors) = (observer.clone(), clock.clone(), drive_errors.clone());
    spawn_local(async move {
        let ended = match spawned {
            Ok(running) => supervise(running, &command, streams, &observer, &clock).await,
            Err(SpawnError::Program(error)) => {
                Ok(report_exec_failure(&command, &error, streams).await)
            }
            Err(SpawnError::Refused(reason)) => Err(io::Error::other(reason)),
            Err(SpawnError::Failed(error)) => Err(error),
        };
        let after = LimitHits::count(platform);
        // No `Finish` follows a sandbox's command, so the observer is flushed here to get the
        // command's denials into its result.
        if command.leave_descendants {
            let _ = spawn_blocking(move || observer.flush()).await;
        }
        reply(match ended {
            _ if drive_errors.any() => Reply::DriveFailed,
            Ok((status, timed_out)) => Reply::Exited(Exit {
                status,
                timed_out,
                // In a sandbox, the process that was killed may belong to another command.
                out_of_memory: after.out_of_memory_kills > before.out_of_memory_kills
                    && (!command.leave_descendants || matches!(status, KILLED | Status::Code(137))),
                hit_process_limit: after.forks > before.forks,
                workspace_full: workspace::is_full(workspace::directory()),
                root_full: workspace::is_full("/"),
            }),
            Err(error) => Reply::Failed(format!("cannot run the command: {error}")),
        });
    });
    started
}

fn spawn(
    platform: Platform,
    command: &Command,
    id: RequestId,
    reaper: &Reaper,
) -> Result<Running, SpawnError> {
    let user = User::find_on(platform, &command.user).map_err(SpawnError::Refused)?;
    let directory = Path::new(workspace::directory()).join(OsStr::from_bytes(&command.directory));
    if !directory.is_dir() {
        return Err(SpawnError::Refused(format!(
            "the working directory \"{}\" is not in the guest; name one of the repository",
            escape(&command.directory)
        )));
    }
    let mut argv = command.argv.iter().map(|argument| OsStr::from_bytes(argument));
    let mut child = process::Command::new(argv.next().unwrap_or_default());
    child.args(argv).current_dir(directory).env_clear();
    child.envs([("PATH", PATH), ("LANG", "C.UTF-8"), ("HOME", &user.home)]);
    child.envs([("USER", &user.name), ("LOGNAME", &user.name)]);
    child.env("HOSTNAME", etc::HOSTNAME);
    child.envs(command.terminal.map(|_| ("TERM", "xterm-256color")));
    for (name, value) in &command.env {
        child.env(OsStr::from_bytes(name), OsStr::from_bytes(value));
        if name == b"PATH" {
            child.env(etc::PATH_VARIABLE, OsStr::from_bytes(value));
        }
    }

    let StdioEnds { stdin, output, terminal } = connect(&mut child, command, &user)?;
    let processes = ProcessSet::create(platform, (id, command), &mut child, &user)?.into();
    let pid = child.spawn().map_err(SpawnError::Program)?.id();
    let control = Rc::new(Control::new(stdin, Some(pid), terminal));
    Ok(Running { processes, status: reaper.watch(pid), control, output })
}

fn connect(child: &mut process::Command, command: &Command, user: &User) -> io::Result<StdioEnds> {
    if let Some(size) = command.terminal {
        let (master, peer) = terminal::open(size, user)?;
        child.stdin(peer.try_clone()?).stdout(peer.try_clone()?).stderr(peer);
        // Tokio's pipe types only read and write the descriptor, so they work for a terminal too.
        return Ok(StdioEnds {
            stdin: Some(pipe::Sender::from_owned_fd_unchecked(master.try_clone()?)?),
            output: vec![pipe::Receiver::from_owned_fd_unchecked(master.try_clone()?)?],
            terminal: Some(master),
        });
    }
    let (stdout, child_stdout) = pipe_for(user)?;
    let (stderr, child_stderr) = pipe_for(user)?;
    child.stdin(Stdio::null()).stdout(child_stdout).stderr(child_stderr);
    let mut stdin = None;
    if command.stdin {
        let (child_stdin, ours) = pipe_for(user)?;
        child.stdin(child_stdin);
        stdin = Some(pipe::Sender::from_owned_fd(ours)?);
    }
    let output =
        vec![pipe::Receiver::from_owned_fd(stdout)?, pipe::Receiver::from_owned_fd(stderr)?];
    Ok(StdioEnds { stdin, output, terminal: None })
}

/// Creates a pipe that `user` owns, so that the command can reopen it through `/dev/stdout`.
fn pipe_for(user: &User) -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    fchown(&reader, Some(user.uid), Some(user.gid))?;
    Ok((reader, writer))
}

/// Waits for the command to end. Returns its status and whether it timed out.
async fn supervise(
    running: Running,
    command: &Command,
    streams: [Box<dyn Output>; 2],
    observer: &Observer,
    clock: &Clock,
) -> io::Result<(Status, bool)> {
    let Running { processes, mut status, output, control } = running;
    // Dropping the sender tells the `pump` tasks that the command has ended.
    let (_alive, command_ended) = watch::channel(());
    for (pipe, stream) in output.into_iter().zip(streams) {
        spawn_local(pump(pipe, stream, command_ended.clone(), command.terminal.is_some()));
    }
    let (status, timed_out, was_stopped) = tokio::select! {
        biased;
        status = &mut status => (status.unwrap_or(KILLED), false, false),
        () = clock.sleep(command.timeout.unwrap_or(Duration::MAX)) => (KILLED, true, true),
        () = control.killed.notified() => (KILLED, false, true),
    };
    if !was_stopped {
        if observer.has_decoys() {
            let _ = tokio::time::timeout(GRACE_PERIOD, processes.wait_until_empty()).await;
        }
        observer.report_outlived(processes.processes());
    }
    if was_stopped || !command.leave_descendants {
        processes.kill_all().await?;
    } else {
        // Their cgroup is removed once the last has exited.
        spawn_local(async move { processes.wait_until_empty().await });
    }
    Ok((status, timed_out))
}

/// Copies a pipe to its stream. After the command has ended, only the bytes already in the pipe are
/// copied, so a stray process that keeps the pipe open delays nothing.
async fn pump(
    mut pipe: pipe::Receiver,
    stream: Box<dyn Output>,
    mut command_ended: watch::Receiver<()>,
    is_terminal: bool,
) {
    let mut buffer = Vec::with_capacity(64 << 10);
    loop {
        tokio::select! {
            biased;
            _ = command_ended.changed() => break,
            _ = pipe.readable() => {}
        }
        buffer.clear();
        match pipe.try_read_buf(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // Waiting for the exit lets the end of the stream share a packet with the reply.
            Ok(0) | Err(_) => return drop(command_ended.changed().await),
            Ok(_) => stream.write(&buffer).await,
        }
    }
    // On a terminal, `FIONREAD` misses output that is still passing through the kernel.
    let buffered =
        if is_terminal { Ok(TERMINAL_BYTES as u64) } else { rustix::io::ioctl_fionread(&pipe) };
    let (mut rest, mut length) = (vec![0; buffered.unwrap_or(0) as usize], 0);
    while length < rest.len()
        && let Ok(count @ 1..) = rustix::io::read(&pipe, &mut rest[length..])
    {
        length += count;
    }
    stream.write(&rest[..length]).await;
    drop((stream, rest, buffer));
    // Later output of descendants is discarded. Closing the pipe would kill them with SIGPIPE.
    let _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
}

async fn report_exec_failure(
    command: &Command,
    error: &io::Error,
    [_, stderr]: [Box<dyn Output>; 2],
) -> (Status, bool) {
    let (code, problem) = match error.kind() {
        io::ErrorKind::NotFound => (127, "command not found".into()),
        _ => (126, format!("cannot execute: {error}")),
    };
    let program = escape(command.argv.first().map_or(&[], Vec::as_slice));
    stderr.write(format!("hotcell: {program}: {problem}\n").as_bytes()).await;
    (Status::Code(code), false)
}
