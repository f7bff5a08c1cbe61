//! The rules for evidence that is missing, and what a run could not have shown.

use hotcell_api::{Profile, Rule, word};
use hotcell_evidence::{Event, Kind, Source};

use crate::Work;
use crate::collector::{Collector, Sighting};
use crate::rules::{FORGED, INCOMPLETE};

#[derive(Default)]
pub struct Evidence {
    has_had_a_guest: bool,
    has_guest_events: bool,
    has_opaque_connection: bool,
    has_root: bool,
}

impl Evidence {
    pub fn check(&mut self, event: &Event, found: &mut Collector<'_>) {
        self.has_had_a_guest |= event.kind == Kind::Mount;
        self.has_guest_events |= event.source == Source::Guest;
        self.has_root |= event.uid == Some(0);
        let rule = event.rule.as_ref().filter(|_| event.action == "connect");
        self.has_opaque_connection |=
            rule.is_some_and(|it| it.parse().is_ok_and(|it: Rule| !it.download_only));
        let subject = match &*event.action {
            "flood" => format!("more {} events than the ledger holds", word(event.kind)),
            "lost" => format!("lost {} events", word(event.kind)),
            "proxy" => "the proxy failed".into(),
            _ => return,
        };
        found.add_event(INCOMPLETE, &subject, event.detail.as_deref(), event);
    }

    /// Returns the blind spots.
    pub fn finish(self, work: &Work, found: &mut Collector<'_>) -> Vec<String> {
        let is_silent =
            work.profile == Profile::Microvm && self.has_had_a_guest && !self.has_guest_events;
        for (applies, rule, subject, detail) in [
            (work.failure.is_some(), INCOMPLETE, "the run failed", work.failure.as_deref()),
            (work.is_salvaged, INCOMPLETE, "the guest stopped answering", None),
            (is_silent, INCOMPLETE, "the guest reported nothing", None),
            (work.has_misreported, FORGED, "the diff", Some("the one shown is the clean VM's")),
        ] {
            if applies {
                found.add(rule, Sighting { subject, detail, ..Sighting::default() });
            }
        }
        let blind_spots = [
            (
                work.profile == Profile::Container,
                "A container does not show which files a program looks for or reads, who wrote a file, or when a program ends.",
            ),
            (
                work.profile == Profile::Gvisor,
                "gVisor does not show which programs run, or which files they look for or read.",
            ),
            (
                work.had_root || self.has_root,
                "A program ran as root, and root can forge or suppress the guest's events. It cannot change the host's.",
            ),
            (
                self.has_opaque_connection,
                "A rule was not download-only, so what went to its host over TLS is unknown.",
            ),
        ];
        blind_spots.into_iter().filter(|it| it.0).map(|it| it.1.into()).collect()
    }
}
