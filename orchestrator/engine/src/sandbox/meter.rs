//! Turns readings of a sandbox into rows of usage. The meter is saved in one transaction with those
//! rows, so after any crash it goes on from what they hold.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hotcell_api::{Sandbox, WorkUsage};
use hotcell_evidence::ledger::Traffic;
use hotcell_records::UsageRecord;
use serde::{Deserialize, Serialize};

const HOUR: Duration = Duration::from_hours(1);
/// Past this, new labels count from the next hour on. A tenant is not charged for the rows.
const MAX_RELABELS_PER_HOUR: u32 = 20;

/// A sandbox's counters at one moment.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reading {
    pub at: SystemTime,
    /// The id and the CPU time of its guest, if it has one.
    pub guest: Option<(String, Duration)>,
    pub traffic: Traffic,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Meter {
    last: Reading,
    /// The newest row, which may still grow.
    row: UsageRecord,
    relabels: u32,
}

impl Meter {
    pub fn start(sandbox: &Sandbox, now: Reading) -> Self {
        let row = UsageRecord {
            work: sandbox.sandbox.clone(),
            part: 0,
            hour: UsageRecord::hour_of(now.at),
            labels: sandbox.labels.clone(),
            vcpus: sandbox.vcpus,
            memory_mib: sandbox.memory_mib,
            usage: WorkUsage::default(),
        };
        Self { last: now, row, relabels: 0 }
    }

    /// Adds all since the last reading to the sandbox's usage, and returns the rows that have
    /// changed. `sandbox` must have been as it is for all that time.
    pub fn advance(&mut self, sandbox: &mut Sandbox, mut now: Reading) -> Vec<UsageRecord> {
        // A clock that was set back must count no time twice.
        now.at = now.at.max(self.last.at);
        let last = std::mem::replace(&mut self.last, now.clone());
        let whole = now.at.duration_since(last.at).unwrap_or_default();
        let cpu = match (&last.guest, &now.guest) {
            (Some((earlier, before)), Some((id, after))) if earlier == id => {
                after.saturating_sub(*before)
            }
            (_, guest) => guest.as_ref().map_or(Duration::ZERO, |(_, cpu)| *cpu),
        };
        let (mut rows, mut from) = (Vec::new(), last.at);
        loop {
            let (length, hour) = (until_next_hour(from), UsageRecord::hour_of(from));
            let left = now.at.duration_since(from).unwrap_or_default();
            let seconds = length.min(left).as_secs_f64();
            let mut usage = WorkUsage {
                cpu_seconds: cpu.as_secs_f64()
                    * if whole.is_zero() { 1.0 } else { seconds / whole.as_secs_f64() },
                stored_byte_seconds: sandbox.stored_bytes as f64 * seconds,
                ..WorkUsage::default()
            };
            *if now.guest.is_some() {
                &mut usage.running_seconds
            } else {
                &mut usage.paused_seconds
            } = seconds;
            if left < length {
                usage.sent_bytes = now.traffic.sent.saturating_sub(last.traffic.sent);
                usage.received_bytes = now.traffic.received.saturating_sub(last.traffic.received);
            }
            let is_relabelled =
                sandbox.labels != self.row.labels && self.relabels < MAX_RELABELS_PER_HOUR;
            if hour != self.row.hour || is_relabelled {
                self.relabels = if hour == self.row.hour { self.relabels + 1 } else { 0 };
                let (part, labels) = (self.row.part + 1, sandbox.labels.clone());
                self.row = UsageRecord {
                    part,
                    hour,
                    labels,
                    usage: WorkUsage::default(),
                    ..self.row.clone()
                };
            }
            rows.push(self.add(sandbox, usage));
            if left < length {
                return rows;
            }
            from += length;
        }
    }

    /// Adds to the sandbox's usage and to the newest row, and returns that row.
    pub fn add(&mut self, sandbox: &mut Sandbox, usage: WorkUsage) -> UsageRecord {
        sandbox.usage += usage;
        self.row.usage += usage;
        self.row.clone()
    }
}

pub fn until_next_hour(time: SystemTime) -> Duration {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    HOUR - Duration::new(since.as_secs() % HOUR.as_secs(), since.subsec_nanos())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::json;

    use super::*;

    fn sandbox() -> Sandbox {
        let record = json!({
            "sandbox": "s1", "state": "running", "labels": {}, "profile": "microvm", "emulated": false,
            "template": "base", "vcpus": 2, "memory_mib": 512, "start": "pool", "created_at": "",
            "expires_at": "", "base": hotcell_store::Node::empty_digest(), "stored_bytes": 10,
        });
        serde_json::from_value(record).unwrap()
    }

    #[test]
    fn a_flood_of_labels_makes_few_rows() {
        let (mut sandbox, now) =
            (sandbox(), Reading { at: UNIX_EPOCH, guest: None, traffic: Traffic::default() });
        let mut meter = Meter::start(&sandbox, now.clone());
        for label in 0..100 {
            sandbox.labels.insert("n".into(), label.to_string());
            meter.advance(&mut sandbox, now.clone());
        }
        let rows = meter.advance(&mut sandbox, Reading { at: UNIX_EPOCH + HOUR, ..now });
        assert_eq!(
            Vec::from_iter(rows.iter().map(|it| (it.part, &*it.labels["n"]))),
            [(20, "19"), (21, "99")]
        );
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(18), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_rows_hold_each_second_once_in_its_own_hour(
            steps in prop::collection::vec((0..9000_u64, any::<bool>(), 0..2_u8), 1..20),
        ) {
            let (mut sandbox, mut rows) = (sandbox(), BTreeMap::new());
            let mut now = Reading { at: UNIX_EPOCH + HOUR / 2, guest: None, traffic: Traffic::default() };
            let (mut meter, mut running, mut all) = (Meter::start(&sandbox, now.clone()), 0, 0);
            for (seconds, runs, label) in &steps {
                (running, all) = (running + seconds * u64::from(*runs), all + seconds);
                // A guest uses one core, and each pause brings a new guest.
                let cpu = now.guest.take().map_or(Duration::ZERO, |(_, cpu)| cpu) + Duration::from_secs(*seconds);
                now.guest = runs.then(|| ("vm".into(), cpu));
                (now.at, now.traffic.sent) = (now.at + Duration::from_secs(*seconds), now.traffic.sent + 7);
                sandbox.labels.insert("team".into(), label.to_string());
                rows.extend(meter.advance(&mut sandbox, now.clone()).into_iter().map(|row| (row.part, row)));
            }
            let (mut sum, mut by_hour) = (WorkUsage::default(), BTreeMap::<_, f64>::new());
            for UsageRecord { hour, usage, .. } in rows.into_values() {
                sum += usage;
                *by_hour.entry(hour).or_default() += usage.running_seconds + usage.paused_seconds;
            }
            let expected = WorkUsage {
                running_seconds: running as f64,
                paused_seconds: (all - running) as f64,
                cpu_seconds: running as f64,
                sent_bytes: 7 * steps.len() as u64,
                stored_byte_seconds: 10.0 * all as f64,
                ..WorkUsage::default()
            };
            prop_assert_eq!([sum, sandbox.usage], [expected; 2]);
            by_hour.pop_last();
            by_hour.pop_first().inspect(|(_, seconds)| assert_eq!(*seconds, 1800.0));
            prop_assert!(by_hour.values().all(|seconds| *seconds == 3600.0));
        }
    }
}
