//! What `/metrics` shows. Counters are kept as things happen; gauges are read when they are asked for.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use hotcell_api::{Error, Run, Start, Task, word};
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::{
    Counter, GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, TextEncoder,
};

use crate::engine::Engine;
use crate::tenancy::Tenant;

pub struct Metrics {
    phases: HistogramVec,
    claims: IntCounterVec,
    failures: IntCounterVec,
    adoptions: IntCounterVec,
    requests: IntCounterVec,
    request_seconds: HistogramVec,
}

/// A tenant's own counters, which go when it does.
pub struct TenantMetrics {
    pub guest_seconds: Counter,
    runs: IntCounterVec,
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("hotcell")
}

/// From a millisecond to an hour.
fn histogram(name: &str, help: &str, label: &str) -> prometheus::Result<HistogramVec> {
    let buckets = prometheus::exponential_buckets(0.001, 2.0, 23)?;
    HistogramVec::new(HistogramOpts::from(options(name, help)).buckets(buckets), &[label])
}

impl TenantMetrics {
    pub fn new(tenant: &str) -> anyhow::Result<Self> {
        let of_tenant = |name, help| options(name, help).const_label("tenant", tenant);
        Ok(Self {
            guest_seconds: Counter::with_opts(of_tenant(
                "tenant_guest_seconds_total",
                "How long the tenant's guests ran, counted as each ends.",
            ))?,
            runs: IntCounterVec::new(
                of_tenant("tenant_runs_total", "Finished tasks and commands of sandboxes."),
                &["kind", "outcome"],
            )?,
        })
    }
}

impl Metrics {
    pub fn new() -> anyhow::Result<Self> {
        let counter = |name, help, labels: &[&str]| IntCounterVec::new(options(name, help), labels);
        Ok(Self {
            phases: histogram(
                "task_phase_seconds",
                "How long each phase of a task took.",
                "phase",
            )?,
            claims: counter(
                "claims_total",
                "VMs by where they came from.",
                &["template", "start"],
            )?,
            failures: counter(
                "failures_total",
                "Failed tasks, commands and sandboxes.",
                &["kind", "code"],
            )?,
            adoptions: counter("adoptions_total", "VMs of an earlier daemon.", &["result"])?,
            requests: counter(
                "http_requests_total",
                "Answered requests.",
                &["method", "route", "status"],
            )?,
            request_seconds: histogram(
                "http_request_seconds",
                "How long an answer took to start.",
                "route",
            )?,
        })
    }

    pub fn count_run(&self, tenant: &Tenant, kind: &str, run: &Run) {
        tenant.metrics.runs.with_label_values(&[kind, &word(run.outcome)]).inc();
        run.error.iter().for_each(|error| self.count_failure(kind, error));
    }

    pub fn count_failure(&self, kind: &str, error: &Error) {
        self.failures.with_label_values(&[kind, &word(error.code)]).inc();
    }

    pub fn count_claim(&self, template: &str, start: Start) {
        self.claims.with_label_values(&[template, &word(start)]).inc();
    }

    pub fn count_adoption(&self, is_alive: bool) {
        self.adoptions.with_label_values(&[if is_alive { "alive" } else { "lost" }]).inc();
    }

    pub fn time_phases(&self, task: &Task) {
        let timings = serde_json::to_value(task.timings_ms).and_then(serde_json::from_value);
        let phases: HashMap<String, f64> = timings.unwrap_or_default();
        for (phase, milliseconds) in phases.into_iter().filter(|&(_, took)| took > 0.0) {
            self.phases.with_label_values(&[phase]).observe(milliseconds / 1000.0);
        }
    }
}

impl Engine {
    /// `route` is a pattern of the route table, never a path from a client.
    pub fn count_request(&self, method: &str, route: &str, status: u16, took: Duration) {
        self.metrics.requests.with_label_values(&[method, route, &status.to_string()]).inc();
        self.metrics.request_seconds.with_label_values(&[route]).observe(took.as_secs_f64());
    }

    /// In Prometheus's text format. It blocks.
    pub fn metrics(&self) -> anyhow::Result<String> {
        let Metrics { phases, claims, failures, adoptions, requests, request_seconds } =
            &self.metrics;
        let kept: [&dyn Collector; 7] = [
            phases,
            claims,
            failures,
            adoptions,
            requests,
            request_seconds,
            &ProcessCollector::for_self(),
        ];
        let mut families: Vec<_> = kept.iter().flat_map(|collector| collector.collect()).collect();
        for tenant in self.tenants.all() {
            families.extend(tenant.metrics.guest_seconds.collect());
            families.extend(tenant.metrics.runs.collect());
        }
        for Reading { name, help, label, value } in self.readings() {
            let (labels, values): (Vec<_>, Vec<_>) = label.into_iter().unzip();
            let usage = GaugeVec::new(options(&name, help), &labels)?;
            usage.with_label_values(&values).set(value as f64);
            families.extend(usage.collect());
        }

        let mut merged = BTreeMap::new();
        for mut family in families.into_iter().filter(|family| !family.get_metric().is_empty()) {
            let series = family.take_metric();
            merged.entry(family.name().to_owned()).or_insert(family).mut_metric().extend(series);
        }
        Ok(TextEncoder::new().encode_to_string(&merged.into_values().collect::<Vec<_>>())?)
    }

    fn readings(&self) -> Vec<Reading> {
        let mut readings = Vec::new();
        let mut read = |name: &str, help, label: Option<(&'static str, &str)>, value| {
            let label = label.map(|(label, of)| (label, of.to_owned()));
            readings.push(Reading { name: name.to_owned(), help, label, value });
        };
        let capacity = self.admission.capacity();
        read("ready", "Whether new work is taken.", None, self.readiness().is_ok().into());
        read(
            "disk_free_bytes",
            "Room on the fullest filesystem of the home.",
            None,
            self.disk.free_bytes(),
        );
        read("capacity_sandboxes", "How many guests may run.", None, capacity.sandboxes);
        read(
            "capacity_memory_bytes",
            "How much memory they may have.",
            None,
            capacity.memory_bytes,
        );
        for template in self.templates(None) {
            let of = Some(("template", template.name.as_str()));
            read("pool_ready", "Warm VMs.", of, template.pool.ready as u64);
            read(
                "pool_target",
                "How many warm VMs are wanted now.",
                of,
                template.pool.target as u64,
            );
            read(
                "template_broken",
                "Whether its VMs fail to start.",
                of,
                template.error.is_some().into(),
            );
        }
        for tenant in self.tenants.all() {
            let (usage, quota) = (self.admission.usage(&tenant), tenant.quota());
            for (name, used, allowed) in [
                ("sandboxes", usage.sandboxes, quota.sandboxes),
                ("vcpus", usage.vcpus, quota.vcpus),
                ("memory_bytes", usage.memory_bytes, quota.memory_bytes),
                ("stored_bytes", usage.stored_bytes, quota.stored_bytes),
                ("queued", usage.queued, quota.queued),
            ] {
                let of = Some(("tenant", tenant.name.as_str()));
                read(&format!("tenant_{name}"), "What the tenant has now.", of, used);
                read(&format!("tenant_quota_{name}"), "The most that it may have.", of, allowed);
            }
        }
        readings
    }
}

struct Reading {
    name: String,
    help: &'static str,
    label: Option<(&'static str, String)>,
    value: u64,
}
