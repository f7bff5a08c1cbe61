//! The counters and histograms of `/metrics`.

use std::collections::HashMap;
use std::time::Duration;

use hotcell_api::{Error, Run, Start, Task, word};
use hotcell_tenant::{Tenant, metric_options};
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{HistogramOpts, HistogramVec, IntCounterVec};

pub struct Metrics {
    phases: HistogramVec,
    claims: IntCounterVec,
    failures: IntCounterVec,
    adoptions: IntCounterVec,
    requests: IntCounterVec,
    request_seconds: HistogramVec,
}

/// Creates a histogram whose buckets range from a millisecond to about an hour.
fn histogram(name: &str, help: &str, label: &str) -> prometheus::Result<HistogramVec> {
    let buckets = prometheus::exponential_buckets(0.001, 2.0, 23)?;
    HistogramVec::new(HistogramOpts::from(metric_options(name, help)).buckets(buckets), &[label])
}

impl Metrics {
    pub fn new() -> anyhow::Result<Self> {
        let counter =
            |name, help, labels: &[&str]| IntCounterVec::new(metric_options(name, help), labels);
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

    /// `route` is a pattern of the route table, never a path from a client.
    pub fn count_request(&self, method: &str, route: &str, status: u16, took: Duration) {
        self.requests.with_label_values(&[method, route, &status.to_string()]).inc();
        self.request_seconds.with_label_values(&[route]).observe(took.as_secs_f64());
    }

    pub fn collect(&self) -> Vec<MetricFamily> {
        let Self { phases, claims, failures, adoptions, requests, request_seconds } = self;
        let all: [&dyn Collector; 6] =
            [phases, claims, failures, adoptions, requests, request_seconds];
        all.iter().flat_map(|collector| collector.collect()).collect()
    }
}
