//! Starts and stops the daemon of a home.

use std::fs::{File, OpenOptions};
use std::io::{Read, Seek, SeekFrom};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hotcell_api::{Profile, ShutdownRequest, Status};
use hotcell_home::config::Config;
use hotcell_home::endpoint::{self, Endpoint};
use hotcell_home::{Home, create_dir};
use hotcell_runtime::assets::{self, Assets};
use hotcell_runtime::{host, remove_jails_of};
use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};

use super::status::{profile_list, show};
use super::whole_milliseconds;
use crate::arguments::{Down, Fleet, Profiles};
use crate::client::Client;
use crate::terminal::{count, note, step};
use crate::{emulator, places};

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
const START_TIMEOUT: Duration = Duration::from_mins(6);
/// How long to wait for a daemon that does not answer. One that answers times its own drain out.
const STOP_TIMEOUT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(100);
/// A log that is larger than this is rotated when the daemon starts.
const LOG_BYTES: u64 = 16 << 20;

/// `outer` is for a daemon in an emulated host: whether it is one, and its port for other hosts.
pub fn serve(
    profiles: &Profiles,
    fleet: &Fleet,
    listen: Option<SocketAddr>,
    (for_outer_owner, outer_peer_port): (bool, Option<u16>),
) -> Result<u8> {
    host::close_inherited_descriptors()
        .context("cannot close inherited descriptors; run `hotcell doctor`")?;
    let home = places::home()?;
    let mut config = configuration(&home, profiles, fleet)?;
    config.server.listen = listen.or(config.server.listen);
    if let Some(port) = outer_peer_port {
        config.fleet.listen = Some(([0; 4], emulator::PEER_PORT_INSIDE).into());
        config.fleet.advertise = Some(format!("127.0.0.1:{port}"));
    }
    let options =
        hotcell_server::Options { for_outer_owner, emulated: hotcell_runtime::host::is_emulated() };
    hotcell_server::serve(&home, &places::assets()?, AGENT, config, options).map(|()| 0)
}

fn configuration(home: &Home, profiles: &Profiles, fleet: &Fleet) -> Result<Config> {
    let mut config = Config::load(&home.config_file())?;
    config.host.profiles = profiles.profiles.clone().or(config.host.profiles);
    fleet.apply_to(&mut config);
    config.fleet.services()?;
    Ok(config)
}

pub fn up(emulate: bool, profiles: &Profiles, fleet: &Fleet, json: bool) -> Result<u8> {
    // QEMU would keep the caller's locks and pipes for as long as it runs. Linux before 5.9 cannot
    // close them, which only a daemon on this machine has to refuse.
    let _ = host::close_inherited_descriptors();
    let home = places::home()?;
    let status = start(&home, &places::assets()?, emulate, (profiles, fleet))?;
    show(&Client::of_home(&home)?, &status, json)?;
    let can_run_tasks = status.templates.iter().any(|it| it.is_tried() && it.error.is_none());
    ensure!(can_run_tasks, "the daemon runs and keeps trying, but none of its templates starts");
    Ok(0)
}

/// Starts the daemon unless it is running, and waits until its pools are full or have failed.
pub fn start(
    home: &Home,
    assets: &Assets,
    emulate: bool,
    (profiles, fleet): (&Profiles, &Fleet),
) -> Result<Status> {
    if home.is_locked() {
        let status = await_ready(home, None)?;
        ensure!(
            profiles.profiles.iter().flatten().all(|profile| status.profiles.contains(profile)),
            "a daemon runs already, with the profiles {}; run `hotcell down` first",
            profile_list(&status.profiles)
        );
        ensure!(
            status.host.is_some() || fleet.variables().iter().all(|(_, url)| url.is_empty()),
            "a daemon runs already, in no fleet; run `hotcell down` first"
        );
        return Ok(status);
    }
    let config = configuration(home, profiles, fleet)?;
    let warm = config.host.warm_profiles();
    if !emulate {
        warm.iter().try_for_each(|&profile| host::require_for(profile, &home.0))?;
    }
    if warm.contains(&Profile::Microvm) {
        assets::check_firecracker(
            &assets.require(assets::FIRECRACKER)?.stamp,
            emulate || hotcell_runtime::host::is_emulated(),
        )
        .require()?;
    }
    let flags: Vec<_> = profiles
        .profiles
        .iter()
        .map(|named| format!("--profiles={}", profile_list(named)))
        .collect();
    let images = emulate.then(|| emulator::prepare(assets)).transpose()?;
    let log = open_log(home)?;
    let log_start = log.metadata()?.len();
    let child = if let Some(images) = images {
        emulator::start_daemon(home, &config, (&flags, fleet), &images, &log)?
    } else {
        let mut serve = Command::new(std::env::current_exe()?);
        serve
            .arg("serve")
            .args(flags)
            .envs(fleet.variables())
            .env("HOTCELL_HOME", &home.0)
            .env("HOTCELL_ASSETS", &assets.0);
        serve.current_dir("/").stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        // The daemon gets its own process group, so that Ctrl-C in this terminal does not reach it.
        serve.process_group(0).spawn().context("cannot start the daemon")?
    };
    let title =
        if emulate { "starting the daemon in an emulated host" } else { "starting the daemon" };
    step(title, |_| await_ready(home, Some((child, log_start))))
}

fn await_ready(home: &Home, mut started: Option<(Child, u64)>) -> Result<Status> {
    let began = Instant::now();
    while began.elapsed() < START_TIMEOUT {
        let status = Client::of_home(home).and_then(|client| client.status(Duration::from_secs(2)));
        if let Ok(status) = status {
            ensure!(!status.draining, "the daemon is stopping; let `hotcell down` return first");
            let is_ready = |template: &hotcell_api::TemplateStatus| {
                template.error.is_some() || template.pool.ready >= template.min_pool
            };
            // Other clients' tasks could keep a pool from ever filling, so they count as ready too.
            if status.templates.iter().all(is_ready) || status.active_tasks > 0 {
                return Ok(status);
            }
        }
        let has_ended =
            started.as_mut().is_none_or(|(child, _)| !matches!(child.try_wait(), Ok(None)));
        // If two daemons were started at once, ours has exited and the other holds the lock.
        if has_ended && !home.is_locked() {
            bail!("{}", startup_error(home, started.map_or(0, |(_, log_start)| log_start)));
        }
        // Each question costs a slow host time that it needs for its start.
        sleep((began.elapsed() / 8).clamp(POLL / 5, POLL * 10));
    }
    bail!("the daemon is not ready after {START_TIMEOUT:?}; see {}", log_file(home).display())
}

/// Explains why the daemon did not start, with its own error message if its log has one.
fn startup_error(home: &Home, log_start: u64) -> String {
    let mut bytes = Vec::new();
    if let Ok(mut log) = File::open(log_file(home)) {
        let _ = log.seek(SeekFrom::Start(log_start)).and_then(|_| log.read_to_end(&mut bytes));
    }
    bytes.extend(emulator::console(home));
    match String::from_utf8_lossy(&bytes)
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix("hotcell: "))
    {
        Some(message) => message.to_owned(),
        None => format!(
            "the daemon ended; {} says:\n{}",
            log_file(home).display(),
            host::last_lines(&bytes, 12)
        ),
    }
}

pub fn down(options: &Down) -> Result<u8> {
    let home = places::serving_home()?;
    note(match (stop(&home, options)?, options.keep_running) {
        (true, true) => "stopped; tasks and sandboxes run on, and `hotcell up` takes them over",
        (true, false) => "stopped",
        (false, _) => "no daemon was running",
    });
    Ok(0)
}

/// Stops the daemon, removes what a killed one left, and returns whether one was running.
pub fn stop(home: &Home, options: &Down) -> Result<bool> {
    if !home.run().exists() {
        return Ok(false);
    }
    ensure!(
        rustix::fs::access(home.run(), rustix::fs::Access::WRITE_OK).is_ok(),
        "the daemon of {} belongs to another user; stop it with sudo",
        home.0.display()
    );
    let was_running = home.is_locked();
    let endpoint = Endpoint::read(home).filter(|_| was_running);
    ensure!(
        !options.keep_running
            || endpoint.as_ref().is_none_or(|it| it.url.starts_with(endpoint::UNIX_SCHEME)),
        "an emulated host ends with its daemon, so nothing can keep running; use plain `hotcell down`"
    );
    let process = endpoint.map(|it| format!("/proc/{}", it.pid));
    await_stop(
        home,
        ShutdownRequest {
            timeout_ms: options.timeout.map(whole_milliseconds),
            keep_running: options.keep_running,
        },
    );
    if home.is_locked() {
        note("the daemon does not stop, so it is killed");
        let pid =
            Endpoint::read(home).and_then(|endpoint| Pid::from_raw(endpoint.pid.cast_signed()));
        kill_process(pid.context("cannot tell which process it is")?, Signal::KILL)?;
        sleep(POLL * 10);
    }
    // The daemon releases the lock a moment before its process exits.
    for _ in (0..20).take_while(|_| process.as_ref().is_some_and(|path| Path::new(path).exists())) {
        sleep(POLL);
    }
    let _lock = home.lock()?;
    if places::is_root() && !options.keep_running {
        remove_jails_of(&home.0)?;
    }
    endpoint::withdraw(home)?;
    Ok(was_running)
}

/// Asks the daemon to stop, and returns when it has gone or has not answered for `STOP_TIMEOUT`.
fn await_stop(home: &Home, request: ShutdownRequest) {
    let ask = || -> Result<()> {
        let client = Client::of_home(home)?;
        client
            .send(
                client.request(Method::POST, &["shutdown"], &[]).json(&request).timeout(POLL * 100),
            )
            .map(drop)
    };
    let (mut last_response, mut asked, mut has_announced_wait) = (Instant::now(), false, false);
    while home.is_locked() && last_response.elapsed() < STOP_TIMEOUT {
        asked = asked || ask().is_ok();
        sleep(POLL * 2);
        let Ok(status) = Client::of_home(home).and_then(|client| client.status(POLL * 20)) else {
            continue;
        };
        last_response = Instant::now();
        if status.draining
            && status.active_tasks > 0
            && request.timeout_ms.is_none()
            && !std::mem::replace(&mut has_announced_wait, true)
        {
            let tasks = count(status.active_tasks, "task");
            note(format_args!("waiting for {tasks}; `hotcell down --timeout 0s` cuts that short"));
        }
    }
}

fn log_file(home: &Home) -> PathBuf {
    home.0.join("daemon.log")
}

fn open_log(home: &Home) -> Result<File> {
    let path = log_file(home);
    let open = || -> Result<File> {
        create_dir(&home.0, 0o755)?;
        if path.metadata().is_ok_and(|log| log.len() > LOG_BYTES) {
            std::fs::rename(&path, path.with_extension("log.old"))?;
        }
        Ok(OpenOptions::new().create(true).append(true).mode(0o600).open(&path)?)
    };
    open().context("set HOTCELL_HOME to a directory that you can write")
}
