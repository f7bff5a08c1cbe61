//! Sums the rows of usage by tenant, period and label.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use hotcell_api::{Code, Labels, Period, Result, UsageReport, UsageRow, add_seconds, has_label};
use hotcell_records::{Record, Records, UsageRecord, tenant_name};
use hotcell_store::supervision;
use hotcell_tenant::Caller;

use crate::sandbox::Sandboxes;

/// A report is refused once its rows take this much memory, which is at about 100,000 of them.
const MAX_REPORT_BYTES: usize = 48 << 20;
const BYTES_PER_ROW: usize = 400;

#[derive(Default)]
pub struct UsageQuery {
    /// The first hour, and the first one after the last, as [`UsageRecord::hour`] writes them.
    pub from: Option<String>,
    pub to: Option<String>,
    /// A tenant's name. It also finds the usage of a deleted tenant.
    pub tenant: Option<String>,
    /// Each is `NAME=VALUE`, or `NAME` for any value.
    pub labels: Vec<String>,
    pub period: Option<Period>,
    pub by_work: bool,
    pub by_labels: Vec<String>,
}

pub struct UsageReports {
    pub(crate) records: Records,
    pub(crate) sandboxes: Arc<Sandboxes>,
}

impl UsageReports {
    /// An operator gets the usage of all tenants.
    pub async fn report(&self, caller: &Caller, query: UsageQuery) -> Result<UsageReport> {
        let (reach, sandboxes) = (caller.reach().map(str::to_owned), self.sandboxes.clone());
        let sum = move |records: &Records| {
            // These replace their saved versions, so a save during the scan changes nothing.
            let unsaved = sandboxes.unsaved_usage(reach.as_deref()).into_iter();
            let unsaved: HashMap<_, _> = unsaved.map(|row| (row.1.key(), row)).collect();
            let hours =
                query.from.clone().unwrap_or_default()..query.to.clone().unwrap_or("~".into());
            let (mut sums, mut after) = (Sums::new(query), (hours.start.clone(), String::new()));
            for (tenant, row) in unsaved.values().filter(|(_, row)| hours.contains(&row.hour)) {
                sums.add(tenant, row)?;
            }
            loop {
                supervision::before_step(0)?;
                let rows = records.peek(|it| {
                    it.usage_after(reach.as_deref(), (&after.0, &after.1), &hours.end)
                })?;
                if rows.is_empty() {
                    return Ok(UsageReport {
                        rows: sums.groups.into_values().map(|it| it.row).collect(),
                    });
                }
                for (tenant, text) in rows {
                    let row: UsageRecord = serde_json::from_str(&text)?;
                    after = (row.hour.clone(), row.key());
                    if !unsaved.contains_key(&after.1) {
                        sums.add(&tenant, &row)?;
                    }
                }
            }
        };
        self.records.scanning(&caller.tenant.id, sum).await
    }
}

struct Sums {
    query: UsageQuery,
    /// By tenant, period, work and labels.
    groups: BTreeMap<(String, Option<String>, Option<String>, Labels), Group>,
    bytes: usize,
}

struct Group {
    row: UsageRow,
    sandboxes: HashSet<String>,
}

impl Sums {
    fn new(query: UsageQuery) -> Self {
        Self { query, groups: BTreeMap::new(), bytes: 0 }
    }

    fn add(&mut self, tenant: &str, record: &UsageRecord) -> Result<()> {
        let (query, tenant) = (&self.query, tenant_name(tenant));
        if query.tenant.as_ref().is_some_and(|wanted| wanted != tenant)
            || !query.labels.iter().all(|wanted| has_label(&record.labels, wanted))
        {
            return Ok(());
        }
        let mut labels = record.labels.clone();
        labels.retain(|name, _| query.by_work || query.by_labels.contains(name));
        let period = query.period.map(|period| period_of(&record.hour, period));
        let key = (tenant.to_owned(), period, query.by_work.then(|| record.work.clone()), labels);
        let Group { row, sandboxes } = self.groups.entry(key).or_insert_with_key(|key| {
            let (tenant, period, work, labels) = key.clone();
            self.bytes += BYTES_PER_ROW
                + labels.iter().map(|(name, value)| 2 * (name.len() + value.len())).sum::<usize>();
            let (vcpus, memory_mib) =
                query.by_work.then_some((record.vcpus, record.memory_mib)).unzip();
            let row =
                UsageRow { tenant, period, work, labels, vcpus, memory_mib, ..UsageRow::default() };
            Group { row, sandboxes: HashSet::new() }
        });
        match record.work.starts_with('s') {
            true => row.sandboxes += u64::from(sandboxes.insert(record.work.clone())),
            false => row.tasks += 1,
        }
        let running = record.usage.running_seconds;
        row.vcpu_seconds = add_seconds(row.vcpu_seconds, running * f64::from(record.vcpus));
        row.memory_gib_seconds =
            add_seconds(row.memory_gib_seconds, running * f64::from(record.memory_mib) / 1024.0);
        row.usage += record.usage;
        if self.bytes > MAX_REPORT_BYTES {
            return Err(Code::LimitExceeded.because(
                "the report is past the limit of about 100,000 rows; ask for a shorter time, or for fewer groups",
            ));
        }
        Ok(())
    }
}

fn period_of(hour: &str, period: Period) -> String {
    match period {
        Period::Hour => format!("{hour}:00Z"),
        Period::Day => hour.chars().take("2030-01-31".len()).collect(),
        Period::Month => hour.chars().take("2030-01".len()).collect(),
    }
}
