//! What `/metrics` shows. Gauges are read when they are asked for.

use std::collections::BTreeMap;

use hotcell_locks::Lock;
use hotcell_tenant::metric_options;
use prometheus::core::Collector as _;
use prometheus::process_collector::ProcessCollector;
use prometheus::{CounterVec, GaugeVec, TextEncoder};

use super::Daemon;

impl Daemon {
    /// Renders all metrics in Prometheus's text format. It blocks.
    pub fn metrics(&self) -> anyhow::Result<String> {
        let mut families = self.metrics.collect();
        families.extend(ProcessCollector::for_self().collect());
        for tenant in self.registry.all() {
            families.extend(tenant.metrics.guest_seconds.collect());
            families.extend(tenant.metrics.runs.collect());
        }
        let help = "How long each lock that all tasks share has been held.";
        let held = CounterVec::new(metric_options("lock_held_seconds_total", help), &["lock"])?;
        for lock in Lock::ALL {
            held.with_label_values(&[lock.name()]).inc_by(lock.held().as_secs_f64());
        }
        families.extend(held.collect());
        for Reading { name, help, label, value } in self.readings() {
            let (labels, values): (Vec<_>, Vec<_>) = label.into_iter().unzip();
            let usage = GaugeVec::new(metric_options(&name, help), &labels)?;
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
        for template in self.templates.templates(None) {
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
        for tenant in self.registry.all() {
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
