//! Writes the ledger of one task or sandbox across all of its guests, and runs their proxies.

mod decoys;
mod denials;
mod egress;
mod reports;

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use hotcell_api::{
    Artifact, CacheUse, Change, Code, CommandSpec, Error, JsonPath, Policy, Result, Run, Withheld,
    from_base64, text_and_base64, word,
};
use hotcell_evidence::ledger::{Head, Ledger, Traffic};
use hotcell_evidence::{Denial, Denials, Event, Kind, Masker, PathClass, Source, Verdict};
use hotcell_home::config::Config;
use hotcell_protocol::{Provisions, escape_start};
use hotcell_records::Durability;
use hotcell_sync::{blocking, lock};
use hotcell_tenant::Tenant;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::denials::Announced;
pub use self::egress::serve_egress;
use crate::agent::GRACE;
use crate::containment::{DecoyPlan, NetworkRules, Secrets};
use crate::plan::Plan;

/// At most this many failed connections are reported as notices.
const MAX_FAILURES: usize = 5;
/// A flood rules out a pass, so the ledger of a task with decoys must hold a whole `npm ci`.
const ROOM_FACTOR_WITH_DECOYS: u64 = 8;

pub struct LedgerRecorder {
    pub(crate) config: Arc<Config>,
    /// The working directory of its proxies.
    scratch: PathBuf,
    pub tenant: Arc<Tenant>,
    pub id: String,
    workspace: String,
    /// The policy at the start. `rules` has the current network rules.
    policy: Policy,
    rules: watch::Sender<NetworkRules>,
    secrets: Secrets,
    pub masker: Masker,
    decoys: Option<DecoyPlan>,
    decoy_finder: Masker,
    /// The error from loading the secrets or resuming the ledger. If it is set, no guest may run.
    fault: Option<Error>,
    ledger: Mutex<Ledger>,
    has_guest_events: AtomicBool,
    problem_logs: Mutex<Vec<Weak<Mutex<Problems>>>>,
    announced: Mutex<Announced>,
    /// Flush channels to the proxies and report readers. Each answers once it has recorded its
    /// pending events.
    sources: Mutex<Vec<mpsc::UnboundedSender<FlushAck>>>,
    background: TaskTracker,
    closing: CancellationToken,
    reports_ended: watch::Sender<bool>,
}

type FlushAck = oneshot::Sender<()>;

#[derive(Default)]
struct Problems {
    denials: Denials,
    failures: Vec<String>,
}

/// Collects the denials and network failures that occur while one command runs.
pub struct ProblemLog(Arc<Mutex<Problems>>);

impl LedgerRecorder {
    /// Sends the host's events to `/dev/null`, and asks the guest for none. Benchmarks use this.
    pub fn discard_events(&self) {
        *lock(&self.ledger) = Ledger::new("/dev/null".into(), "", 0);
        self.has_guest_events.store(false, Ordering::Relaxed);
    }

    /// Awaits `register`, and deletes the ledger if it fails, since no record would refer to it.
    pub async fn discard_unless<T>(&self, register: impl Future<Output = Result<T>>) -> Result<T> {
        let enrolled = register.await;
        if enrolled.is_err() {
            self.stop().await;
            let _ = hotcell_runtime::remove_path(&self.tenant.paths.ledger_of(&self.id));
        }
        enrolled
    }

    /// Creates a recorder. With `has_file`, it blocks to resume the ledger of an earlier daemon.
    pub(crate) fn open(
        config: &Arc<Config>,
        scratch: PathBuf,
        tenant: &Arc<Tenant>,
        id: &str,
        plan: &Plan,
        has_file: bool,
    ) -> Arc<Self> {
        let decoys = plan.containment.decoys.clone();
        let factor = if decoys.is_some() { ROOM_FACTOR_WITH_DECOYS } else { 1 };
        let class_bytes = config.ledger.class_size.0.saturating_mul(factor);
        let mut ledger = Ledger::new(tenant.paths.ledger_of(id), id, class_bytes);
        let mut prepare = || {
            has_file.then(|| ledger.resume()).transpose()?;
            let secrets = plan.containment.secrets(tenant)?;
            let finder = Masker::of_decoy(decoys.as_ref().map(|it| it.marker.as_str()));
            let finder = finder.map_err(anyhow::Error::from)?;
            Ok::<_, Error>((
                secrets.masker()?,
                finder,
                secrets,
                plan.containment.network_rules(tenant)?,
            ))
        };
        let ((masker, decoy_finder, secrets, reach), fault) =
            prepare().map_or_else(|error| (Default::default(), Some(error)), |parts| (parts, None));
        let policy = plan.containment.policy.clone();
        Arc::new(Self {
            config: config.clone(),
            scratch,
            tenant: tenant.clone(),
            id: id.into(),
            workspace: plan.workspace().into(),
            rules: watch::Sender::new(reach),
            policy,
            secrets,
            masker,
            decoys,
            decoy_finder,
            fault,
            ledger: Mutex::new(ledger),
            has_guest_events: config.ledger.guest_events.into(),
            problem_logs: Mutex::default(),
            announced: Mutex::default(),
            sources: Mutex::default(),
            background: TaskTracker::new(),
            closing: CancellationToken::new(),
            reports_ended: watch::Sender::new(true),
        })
    }

    pub fn traffic(&self) -> Traffic {
        lock(&self.ledger).traffic
    }

    pub fn has_seen_root(&self) -> bool {
        lock(&self.ledger).has_seen_root
    }

    /// The digest of the ledger's file, as `sha256:HEX`.
    pub fn sha256(&self) -> String {
        lock(&self.ledger).sha256.digest()
    }

    pub fn require_sound(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), Err)
    }

    /// Fails if the command contains a secret, because arguments and variables are stored and shown
    /// unmasked.
    pub fn require_no_secret_in(&self, command: &CommandSpec) -> Result<()> {
        let exact = command.argv_base64.iter().flatten().flat_map(|word| from_base64("", word));
        let texts = command
            .argv
            .iter()
            .chain(command.env.iter().flat_map(<[_; 2]>::from))
            .chain(&command.directory);
        let masker = self.secrets.masker_with_brokered()?;
        if masker.is_empty()
            || !texts.cloned().map(Vec::from).chain(exact).any(|text| masker.finds(&text))
        {
            return Ok(());
        }
        Err(Code::InvalidRequest.because(
            "the command or its variables hold a secret's value; have it read /run/secrets/NAME",
        ))
    }

    /// Returns the secrets and variables for a guest. The caller adds the caches.
    pub fn provisions(&self) -> Provisions {
        let mut provisions = self.secrets.provisions();
        // Later variables win, and a brokered secret may have a decoy's name.
        provisions.variables.splice(..0, self.decoys.iter().flat_map(DecoyPlan::variables));
        provisions
    }

    pub(crate) fn rules(&self) -> NetworkRules {
        self.rules.borrow().clone()
    }

    /// Replaces the network rules, and returns once the proxy enforces them.
    pub async fn set_rules(&self, rules: NetworkRules) {
        self.rules.send_replace(rules);
        self.record([self.rules_event()]);
        self.flush_sources().await;
    }

    /// Takes the network from a guest that is about to be adopted, as an earlier daemon had done.
    pub fn keep_network_closed(&self) {
        self.rules.send_replace(NetworkRules::default());
    }

    pub fn record(&self, events: impl IntoIterator<Item = Event>) {
        let mut ledger = lock(&self.ledger);
        for event in events {
            if event.denial.is_some()
                || (event.verdict == Some(Verdict::Failed) && event.kind == Kind::Network)
            {
                lock(&self.problem_logs)
                    .iter()
                    .filter_map(Weak::upgrade)
                    .for_each(|log| lock(&log).add(&event));
            }
            event.denial.iter().for_each(|denial| self.announce(denial));
            ledger.append(event);
        }
        // The flush only reaches the page cache. If the disk is full, the next flush retries.
        self.tenant.count_bytes(ledger.flush().unwrap_or(0));
    }

    /// Records the drives, secrets and network rules that a new guest was given.
    fn note_guest(&self, plan: &Plan, caches: &[CacheUse]) {
        let drive = |path: &str, digest: Option<String>, detail: String| Event {
            path: Some(path.into()),
            digest,
            detail: Some(detail),
            ..Event::new(Kind::Mount, Source::Host, "attach")
        };
        let access = if plan.read_only { "the base tree, read-only" } else { "the base tree" };
        let drives = [
            drive(
                "/",
                plan.template_digest.map(|digest| digest.to_string()),
                format!("the template {}", plan.template),
            ),
            drive(&self.workspace, Some(plan.base.to_string()), access.into()),
        ];
        let caches = caches.iter().map(|cache| {
            let detail = cache.read.map_or("an empty cache".into(), |trust| {
                format!("a cache of the level {}", word(trust))
            });
            drive(&cache.path, cache.digest.clone(), detail)
        });
        let volumes = plan.containment.policy.volumes.iter().map(|volume| {
            let access = if volume.read_only { ", read-only" } else { "" };
            drive(
                &volume.path,
                Some(volume.tree.to_string()),
                format!("the volume {}{access}", volume.name),
            )
        });
        let absent = plan.routing.profile.absent_events();
        let absent = (!absent.is_empty()).then(|| Event {
            name: Some(plan.routing.profile.to_string()),
            detail: Some(format!("this profile cannot record {}", absent.join(", "))),
            ..Event::new(Kind::Mount, Source::Host, "absent")
        });
        let given =
            drives.into_iter().chain(caches).chain(volumes).chain(self.secret_events("grant"));
        self.record(given.chain(absent).chain([self.rules_event()]));
    }

    /// Records the secrets and the network rules that a build's steps may get.
    pub fn note_build(&self) {
        self.record(self.secret_events("grant").chain([self.rules_event()]));
    }

    fn rules_event(&self) -> Event {
        let NetworkRules { allow, filters } = &*self.rules.borrow();
        let denied = filters.denied.iter().map(|range| format!("deny={range}"));
        let headers = filters.headers.0.keys().map(|host| format!("headers={host}"));
        let rules: Vec<_> =
            allow.iter().map(ToString::to_string).chain(denied).chain(headers).collect();
        let detail = if rules.is_empty() { "none".into() } else { rules.join(" ") };
        Event { detail: Some(detail), ..Event::new(Kind::Network, Source::Host, "rules") }
    }

    fn secret_events(&self, action: &str) -> impl Iterator<Item = Event> {
        self.policy.secrets.iter().map(move |name| {
            let detail = if self.policy.is_brokered(name) { "brokered" } else { "file" };
            Event {
                name: Some(name.clone()),
                detail: Some(detail.into()),
                ..Event::new(Kind::Secret, Source::Host, action)
            }
        })
    }

    /// Records the changes and artifacts that the host stored, and those that it withheld.
    pub fn note_result(&self, changes: &[Change], artifacts: &[Artifact], withheld: &[Withheld]) {
        let at = |top: &str, path: &JsonPath, event: Event| {
            self.with_path(
                event,
                &[top.as_bytes(), b"/", &path.bytes().unwrap_or_default()].concat(),
            )
        };
        let changes = changes.iter().map(|change| {
            let event = Event {
                digest: Some(change.entry.digest.to_string()),
                ..Event::new(Kind::Write, Source::Host, &word(change.change))
            };
            at(&self.workspace, &change.path, event)
        });
        let artifacts = artifacts.iter().map(|artifact| {
            at(
                "/artifacts",
                &artifact.path,
                Event {
                    digest: Some(artifact.digest.to_string()),
                    ..Event::new(Kind::Artifact, Source::Host, "store")
                },
            )
        });
        let withheld = withheld.iter().map(|file| {
            let event = Event::new(Kind::Secret, Source::Host, "withhold");
            match file.path.path.starts_with('/') {
                // It lies in a volume.
                true => self.with_path(event, &file.path.bytes().unwrap_or_default()),
                false => at(
                    if file.artifact { "/artifacts" } else { &self.workspace },
                    &file.path,
                    event,
                ),
            }
        });
        self.record(changes.chain(artifacts).chain(withheld));
    }

    /// Adds the masked path to `event`, and the path's class if the event is a write.
    fn with_path(&self, event: Event, path: &[u8]) -> Event {
        let (path, path_base64) = text_and_base64(&self.mask_reported(path));
        let class = (event.kind == Kind::Write).then(|| PathClass::of(&path, &self.policy.caches));
        Event { path: Some(path), path_base64, class, ..event }
    }

    pub fn new_problem_log(&self) -> ProblemLog {
        let (log, mut problem_logs) = (Arc::default(), lock(&self.problem_logs));
        problem_logs.retain(|log| log.strong_count() > 0);
        problem_logs.push(Arc::downgrade(&log));
        ProblemLog(log)
    }

    /// Starts a problem log that includes all denials recorded so far.
    pub fn problem_log_with_history(&self) -> ProblemLog {
        let (log, denials) = (self.new_problem_log(), lock(&self.ledger).denials.clone());
        lock(&log.0).denials = denials;
        log
    }

    /// Adds the denials to a finished run, records the limits that it hit, and masks its messages.
    pub async fn explain(&self, log: &ProblemLog, run: &mut Run) {
        self.flush_sources().await;
        run.error
            .iter_mut()
            .for_each(|error| error.message = self.masker.mask_text(&error.message));
        run.note_refusing_limit();
        self.record(
            std::mem::take(&mut run.denials)
                .into_iter()
                .map(|denial| Event::denied(Source::Host, "limit", denial)),
        );
        let Problems { denials, failures } = std::mem::take(&mut *lock(&log.0));
        run.denials = denials.0;
        run.notices = run
            .notices
            .iter()
            .chain(&failures)
            .map(|notice| self.masker.mask_text(notice))
            .collect();
    }

    /// Returns the denials so far, and a notice for each allowed connection that failed.
    pub(crate) async fn problems_of(&self, log: &ProblemLog) -> (Vec<Denial>, Vec<String>) {
        self.flush_sources().await;
        let Problems { denials, failures } = std::mem::take(&mut *lock(&log.0));
        (denials.0, failures)
    }

    fn add_source(&self) -> mpsc::UnboundedReceiver<FlushAck> {
        let (source, requests) = mpsc::unbounded_channel();
        let mut sources = lock(&self.sources);
        sources.retain(|source| !source.is_closed());
        sources.push(source);
        requests
    }

    async fn flush_sources(&self) {
        let sources = lock(&self.sources).clone();
        for source in sources {
            let (ack, answer) = oneshot::channel();
            let _ = source.send(ack);
            let _ = timeout(GRACE, answer).await;
        }
    }

    /// Waits up to [`GRACE`] for the guest's last report. Call this after `Finish`, which ends the
    /// reports.
    pub async fn await_last_report(&self) {
        let _ = timeout(GRACE, self.reports_ended.subscribe().wait_for(|has_ended| *has_ended))
            .await
            .map(drop);
    }

    /// Stops the proxies and the report readers, and waits for them.
    pub async fn stop(&self) {
        self.closing.cancel();
        self.background.close();
        self.background.wait().await;
    }

    /// Completes and saves the ledger, and returns its head.
    pub async fn close(self: &Arc<Self>, durability: Durability) -> Result<Head> {
        self.stop().await;
        self.record(self.secret_events("revoke"));
        let write = || {
            let recorder = self.clone();
            blocking(move || {
                let (mut ledger, path) =
                    (lock(&recorder.ledger), recorder.tenant.paths.ledger_of(&recorder.id));
                let head = ledger.summarise();
                recorder.tenant.count_bytes(ledger.flush()?);
                if head.events > 0 && matches!(durability, Durability::PowerLoss) {
                    [path.clone(), path.with_file_name(".")]
                        .into_iter()
                        .try_for_each(|path| File::open(path)?.sync_all())?;
                }
                Ok(head)
            })
        };
        let written = timeout(
            self.config.tasks.diff_timeout.max(Duration::from_mins(1)),
            self.tenant.disk().retry_while_full(write),
        );
        written.await.unwrap_or_else(|_| {
            Err(Code::HostDiskFull.because("the host's disk stayed too full for the ledger"))
        })
    }
}

impl Problems {
    fn add(&mut self, event: &Event) {
        if let Some(denial) = &event.denial {
            return self.denials.add(denial);
        }
        let target = event.host.as_ref().or(event.address.as_ref()).zip(event.port);
        let target = target.map_or("the network".into(), |(host, port)| format!("{host}:{port}"));
        let cause = escape_start(event.detail.as_deref().unwrap_or_default().as_bytes(), 300);
        let notice = format!("{target} was allowed, but failed: {cause}");
        if self.failures.len() < MAX_FAILURES && !self.failures.contains(&notice) {
            self.failures.push(notice);
        }
    }
}
