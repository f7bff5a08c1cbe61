//! Turns what a guest reports into events.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hotcell_api::{CacheUse, Denial, DenialKind, timestamp};
use hotcell_evidence::{Event, Kind, Source, Verdict};
use hotcell_protocol::export::take_record;
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::report::{MAX_TEXT_BYTES, Observation, Report};
use hotcell_protocol::{Channel, Reply, Request, SECRETS_DIR, escape_start};
use hotcell_sync::lock;

use super::LedgerRecorder;
use crate::plan::Plan;

/// The name of the `Observe` call, by which a later daemon finds it again.
const OBSERVATION: &str = "observation";
/// The last millisecond of the year 9999. Later times cannot be formatted.
const LAST_MS: u64 = 253_402_300_799_999;

impl LedgerRecorder {
    /// Records what a new guest was given, and asks it to report events.
    pub fn observe(self: &Arc<Self>, link: &Link, plan: &Plan, caches: &[CacheUse]) {
        self.note_guest(plan, caches);
        if self.has_guest_events.load(Ordering::Relaxed) {
            let with_decoys = self.decoys.as_ref().map(|it| Request::ObserveWithDecoys(it.files()));
            self.follow(link.call_named(OBSERVATION, with_decoys.unwrap_or(Request::Observe)));
        }
    }

    /// Resumes reading reports on an adopted link, and returns the link's other calls.
    pub fn take_over(self: &Arc<Self>, link: &Link) -> BTreeMap<String, Call> {
        let mut calls = link.adopted_calls();
        calls.remove(OBSERVATION).into_iter().for_each(|call| self.follow(call));
        calls
    }

    fn follow(self: &Arc<Self>, call: Call) {
        let (recorder, mut requests, known) =
            (self.clone(), self.add_source(), lock(&self.ledger).last_report);
        self.reports_ended.send_replace(false);
        self.background.spawn(async move {
            let (mut buffer, mut forked_from) = (VecDeque::new(), None);
            let problem = loop {
                // A partial record stays unacknowledged, so that a later daemon resumes at a record
                // boundary.
                tokio::select! {
                    biased;
                    () = recorder.closing.cancelled() => break None,
                    read = tokio::task::unconstrained(call.read_keeping(Channel::Main, buffer.len())) => match read {
                        Ok(Some(bytes)) => buffer.extend(bytes),
                        Ok(None) => break matches!(call.try_reply(), Some(Reply::Failed(_))).then_some("the guest cannot observe its processes"),
                        Err(_) => break None,
                    },
                    Some(ack) = requests.recv() => {
                        let _ = ack.send(());
                    }
                }
                let mut reports = Vec::new();
                let is_sound = loop {
                    match take_record::<Report>(&mut buffer) {
                        Ok(Some(report)) => reports.extend((report.number > known).then_some(report)),
                        ended => break ended.is_ok(),
                    }
                };
                recorder.record(reports.into_iter().filter_map(|report| recorder.event_of(report, &mut forked_from)));
                if !is_sound {
                    break Some("the guest sent a malformed report");
                }
                tokio::task::yield_now().await;
            };
            recorder.record(problem.map(|problem| Event { detail: Some(problem.into()), dropped: Some(1), ..Event::new(Kind::Exec, Source::Host, "lost") }));
            recorder.reports_ended.send_replace(true);
        });
    }

    /// Records the changes that the host found in a container's root filesystem.
    pub fn note_changes(&self, changes: Vec<Observation>) {
        self.record(changes.into_iter().filter_map(|observation| {
            let report = Report { number: 0, unix_ms: 0, pid: None, program: None, observation };
            Some(Event {
                at: timestamp(SystemTime::now()),
                source: Source::Host,
                report: None,
                ..self.event_of(report, &mut None)?
            })
        }));
    }

    pub(super) fn mask_reported(&self, text: &[u8]) -> Vec<u8> {
        if text.len() >= MAX_TEXT_BYTES {
            self.masker.mask_truncated(text)
        } else {
            self.masker.mask(text)
        }
    }

    /// `forked_from` carries a `Forked` report over to the one after it.
    fn event_of(
        &self,
        Report { number, unix_ms, pid, program, observation }: Report,
        forked_from: &mut Option<u32>,
    ) -> Option<Event> {
        let parent = forked_from.take();
        let text = |bytes: &[u8]| String::from_utf8_lossy(&self.mask_reported(bytes)).into_owned();
        let new = |kind, action: &str| Event::new(kind, Source::Guest, action);
        let at = |kind, action: &str, path: &[u8]| self.with_path(new(kind, action), path);
        let refused = |kind, action: &str, path: &[u8], rule: &str, flag: Option<&str>| {
            let subject = format!("{action} {}", escape_start(&self.mask_reported(path), 200));
            self.with_path(
                Event::denied(
                    Source::Guest,
                    action,
                    Denial::new(kind, subject.trim(), rule, flag.map(Into::into)),
                ),
                path,
            )
        };
        let is_below = |path: &[u8], top: &str| {
            path.strip_prefix(top.as_bytes()).is_some_and(|rest| rest.starts_with(b"/"))
        };
        let event = match observation {
            Observation::Mounted { path, description } => Event {
                detail: Some(text(description.as_bytes())),
                ..at(Kind::Mount, "table", &path)
            },
            Observation::MountCall { call, path, errno } => {
                let action = ["umount", "pivot_root"]
                    .into_iter()
                    .find(|known| *known == call)
                    .unwrap_or("mount");
                match errno {
                    0 => {
                        Event { verdict: Some(Verdict::Allowed), ..at(Kind::Mount, action, &path) }
                    }
                    1 => refused(
                        DenialKind::Mount,
                        action,
                        &path,
                        "only root may change mounts",
                        Some("--user root"),
                    ),
                    _ => {
                        let detail =
                            Some(std::io::Error::from_raw_os_error(errno.into()).to_string());
                        Event {
                            verdict: Some(Verdict::Failed),
                            detail,
                            ..at(Kind::Mount, action, &path)
                        }
                    }
                }
            }
            Observation::Exec { parent, uid, argv, is_cut } => {
                let detail = is_cut.then(|| "the arguments are cut short".into());
                Event {
                    parent: Some(parent),
                    uid: Some(uid),
                    argv: Some(self.mask_arguments(&argv, is_cut)),
                    detail,
                    ..new(Kind::Exec, "start")
                }
            }
            Observation::Exit { status } => {
                Event { status: Some(status.into()), ..new(Kind::Exit, "exit") }
            }
            Observation::Outlived => new(Kind::Exit, "outlive"),
            Observation::Read { path } if is_below(&path, SECRETS_DIR) => Event {
                name: Some(text(&path[SECRETS_DIR.len() + 1..])),
                ..at(Kind::Secret, "read", &path)
            },
            Observation::Read { path } => at(Kind::Read, "open", &path),
            Observation::Wrote { path } => at(Kind::Write, "open", &path),
            Observation::Changed { path, is_deleted } => {
                at(Kind::Write, if is_deleted { "deleted" } else { "changed" }, &path)
            }
            // `ps` is refused files of every process that is not its user's. No flag should allow
            // that, and a look at another process's secrets is on record as a lookup.
            Observation::Refused { path, .. } if is_of_a_process(&path) => return None,
            Observation::Refused { path, is_read_only } => {
                let (action, rule, flag) = match is_read_only {
                    false => {
                        ("access", "the guest's file permissions forbid it", Some("--user root"))
                    }
                    true if path == self.workspace.as_bytes()
                        || is_below(&path, &self.workspace) =>
                    {
                        ("write", "the workspace is read-only", Some("leave out --read-only"))
                    }
                    true => ("write", "its filesystem is read-only", None),
                };
                refused(DenialKind::Path, action, &path, rule, flag)
            }
            Observation::Blocked { call } => {
                let call = escape_start(&self.mask_reported(call.as_bytes()), 60);
                let rule = "a container's seccomp filter does not allow it";
                let denial = Denial::new(
                    DenialKind::Syscall,
                    format!("the system call {call}"),
                    rule,
                    Some("--profile microvm".into()),
                );
                Event { name: Some(call), ..Event::denied(Source::Guest, "syscall", denial) }
            }
            Observation::LookedUp { path } => at(Kind::Read, "lookup", &path),
            Observation::ReadDecoy { path } => at(Kind::Secret, "decoy", &path),
            Observation::Dialed { port } => {
                Event { port: Some(port), ..new(Kind::Network, "dial") }
            }
            Observation::Forked { parent } => {
                *forked_from = Some(parent);
                return None;
            }
            Observation::Lost { of_files, count } => Event {
                dropped: Some(count),
                ..new(if of_files { Kind::Write } else { Kind::Exec }, "lost")
            },
        };
        let at = timestamp(UNIX_EPOCH + Duration::from_millis(unix_ms.min(LAST_MS)));
        let (parent, program) = (event.parent.or(parent), program.as_deref().map(text));
        Some(Event { at, pid, parent, program, report: Some(number), ..event })
    }

    /// A shell splits a secret with spaces into several arguments, so they are masked as one line.
    fn mask_arguments(&self, argv: &[Vec<u8>], is_cut: bool) -> Vec<String> {
        let mut masked: Vec<_> = argv.iter().map(|word| self.masker.mask(word)).collect();
        for separator in [b' ', b'\n'] {
            let line = argv.join(&separator);
            let mut covered =
                if is_cut { self.masker.mask_truncated(&line) } else { self.masker.mask(&line) }
                    .into_iter();
            for word in &mut masked {
                word.iter_mut()
                    .zip(&mut covered)
                    .filter(|(_, cover)| *cover == b'*')
                    .for_each(|(byte, _)| *byte = b'*');
                covered.next();
            }
        }
        masked.iter().map(|word| String::from_utf8_lossy(word).into_owned()).collect()
    }
}

fn is_of_a_process(path: &[u8]) -> bool {
    path.strip_prefix(b"/proc/").and_then(<[u8]>::first).is_some_and(u8::is_ascii_digit)
}
