//! `hotcell doctor`: checks whether this machine can run tasks.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use hotcell_api::{Profile, Status};
use hotcell_home::Home;
use hotcell_home::config::Config;
use hotcell_runtime::assets::{self, Assets};
use hotcell_runtime::host::{self, Finding, Severity};
use serde_json::json;

use crate::arguments::Profiles;
use crate::client::Client;
use crate::terminal::{print_json, print_line};
use crate::{emulator, places, setup};

/// Exits with 1 if something prevents tasks.
pub fn run(Profiles { profiles }: Profiles, json: bool) -> Result<u8> {
    let (home, assets) = (places::serving_home()?, places::assets()?);
    let emulating = host::virtualisation().severity == Severity::Error;
    // A user who only talks to the system's daemon needs no assets or host features.
    let is_own = home.0 == places::home()?.0;
    let status = Client::of_home(&home).and_then(|it| it.status(Duration::from_secs(5)));
    let profiles = profiles.or_else(|| status.as_ref().ok().map(|status| status.profiles.clone()));
    let mut findings =
        if is_own { host_findings(&home, &assets, profiles, emulating)? } else { Vec::new() };
    findings.push(disk_space(&home));
    findings.extend(daemon_findings(status));

    let healthy = findings.iter().all(|finding| finding.severity != Severity::Error);
    if json {
        print_json(
            &json!({ "healthy": healthy, "assets": assets.0.to_string_lossy(), "needs_emulation": emulating, "findings": findings }),
        )?;
    } else {
        for Finding { check, severity, message, fix } in &findings {
            let severity = format!("{severity:?}").to_lowercase();
            message.lines().try_for_each(|line| {
                print_line(format_args!("{severity:<8} {check:<18} {line}"))
            })?;
            fix.iter().try_for_each(|fix| print_line(format_args!("{:<27} fix: {fix}", "")))?;
        }
    }
    Ok(u8::from(!healthy))
}

fn host_findings(
    home: &Home,
    assets: &Assets,
    profiles: Option<Vec<Profile>>,
    emulating: bool,
) -> Result<Vec<Finding>> {
    let config = Config::load(&home.config_file());
    let configured = config.as_ref().map(|config| config.host.warm_profiles());
    let wanted = profiles.unwrap_or(configured.unwrap_or(vec![Profile::Microvm]));
    let has_microvms = wanted.contains(&Profile::Microvm);
    let mut findings = match (has_microvms, emulating) {
        (false, _) => Vec::new(),
        (true, true) => {
            let virtualisation = Finding { severity: Severity::Warning, ..host::virtualisation() };
            vec![virtualisation, host::tool(emulator::QEMU), host::tool("mke2fs")]
        }
        (true, false) => [host::microvm_findings(&home.0), tenant_separation()].concat(),
    };
    for (check, profile) in
        [("profile container", Profile::Container), ("profile gvisor", Profile::Gvisor)]
    {
        let severity = if wanted.contains(&profile) { Severity::Error } else { Severity::Warning };
        let problems = host::findings_for(profile, &home.0)
            .into_iter()
            .filter(|it| it.severity == Severity::Error);
        // For a profile that nobody asked for, one problem is enough to show.
        let shown = problems.take(if severity == Severity::Error { usize::MAX } else { 1 });
        let shown: Vec<_> = shown.map(|problem| Finding { check, severity, ..problem }).collect();
        findings.extend(if shown.is_empty() {
            vec![Finding::ok(check, "available")]
        } else {
            shown
        });
    }
    findings.extend(asset_findings(assets, has_microvms, emulating)?);
    findings.push(match config {
        Ok(_) => Finding::ok("configuration", "valid"),
        Err(error) => {
            Finding::error("configuration", error.root_cause().to_string(), error.to_string())
        }
    });
    Ok(findings)
}

fn asset_findings(assets: &Assets, has_microvms: bool, emulating: bool) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    let base = assets::template("base");
    for (check, name) in [
        ("firecracker", assets::FIRECRACKER),
        ("guest kernel", assets::GUEST_KERNEL),
        ("template", &base),
    ] {
        if !has_microvms && name != base {
            continue;
        }
        findings.push(match assets.find(name)? {
            None => Finding::error(check, format!("{name} is not set up"), "run `hotcell setup`"),
            Some(asset) if name == assets::FIRECRACKER => {
                assets::check_firecracker(&asset.stamp, emulating || host::is_emulated())
            }
            Some(asset) => Finding::ok(check, format!("{name}, {}", asset.stamp.version)),
        });
    }
    if findings.iter().any(|finding| finding.severity == Severity::Error) {
        let tools = setup::TOOLS.into_iter().map(host::tool);
        findings.extend(tools.filter(|finding| finding.severity != Severity::Ok));
    }
    Ok(findings)
}

/// Checks for host settings through which one guest could learn about another.
fn tenant_separation() -> Vec<Finding> {
    let is_on = |path| fs::read_to_string(path).is_ok_and(|value| value.trim() == "1");
    let mut findings = Vec::new();
    if is_on("/sys/devices/system/cpu/smt/active") {
        let fix = "if tenants distrust each other, boot with nosmt";
        findings.push(Finding::warning("smt", "guests can share a core's threads", fix));
    }
    if is_on("/sys/kernel/mm/ksm/run") {
        let fix = "write 0 to /sys/kernel/mm/ksm/run";
        findings.push(Finding::warning("ksm", "the kernel merges equal pages", fix));
    }
    findings
}

fn disk_space(home: &Home) -> Finding {
    let free = ByteSize(host::free_bytes(&home.0));
    if free < ByteSize::gib(5) {
        let fix = "free some space, or run `hotcell gc`";
        return Finding::warning("disk", format!("only {free} is free"), fix);
    }
    Finding::ok("disk", format!("{free} free"))
}

fn daemon_findings(status: Result<Status>) -> Vec<Finding> {
    let status = match status {
        Ok(status) => status,
        Err(error) => {
            let error = error.to_string();
            let (message, fix) =
                error.rsplit_once("; ").unwrap_or((&error, "see `hotcell status`"));
            return vec![Finding::warning("daemon", message, fix)];
        }
    };
    let broken = status.templates.into_iter().filter_map(|template| template.error);
    let broken = broken.map(|error| Finding::error("pool", error, "run `hotcell setup --refresh`"));
    [Finding::ok("daemon", "running")].into_iter().chain(broken).collect()
}
