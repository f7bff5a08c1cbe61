//! What stands out in a ledger, and the verdict on a stranger's change.

use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::origin::Revision;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    High,
    Medium,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    /// It is the same in every run in which the same program does the same to the same subject.
    pub id: String,
    /// The rule's id, such as `persistence.git`.
    pub rule: String,
    pub severity: Severity,
    pub title: String,
    /// The path, host or program that it is about. The code under test chose this text.
    pub subject: String,
    pub detail: Option<String>,
    /// The process that did it, and then its parents. It is empty if that is not known.
    pub processes: Vec<FindingProcess>,
    /// The `seq` of the first of the ledger's lines that show it.
    pub lines: Vec<u64>,
    /// The policy's reason, if it accepts the finding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accepted_because: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct FindingProcess {
    pub pid: u32,
    /// The start of its arguments.
    pub argv: Vec<String>,
}

/// A package, as the URL of its download names it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct Package {
    /// Such as `npm` or `pypi`.
    pub ecosystem: String,
    pub name: String,
    pub version: String,
    pub url: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct FindingList {
    /// The most severe come first, and at most 20 of each rule.
    pub findings: Vec<Finding>,
    /// How many more there are.
    pub unlisted: u64,
    /// What this run could not have shown.
    pub blind_spots: Vec<String>,
}

/// Asks for a verdict on a task. It needs a microVM, and implies `decoys`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct VetRequest {
    /// A task with `decoys` that runs the same commands on the base revision. What it does too is no
    /// finding. It may still be running, and then the verdict waits for it.
    pub base_task: Option<String>,
    /// Compare with that task even if its command fails. Its `install` must still succeed.
    pub base_may_fail: bool,
    pub accept: Vec<Acceptance>,
}

/// Accepts one finding by its `id`, or those of a `rule` whose subject matches.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Acceptance {
    pub id: Option<String>,
    pub rule: Option<String>,
    /// `*` in it stands for any text.
    pub subject: Option<String>,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum VetVerdict {
    Pass,
    Findings,
    /// There is no finding, but the install step failed, so the command did not run.
    InstallFailed,
    /// There is no finding, but the command failed.
    TestsFailed,
    /// No verdict was possible, and `error` says why.
    Error,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct VetResult {
    pub verdict: VetVerdict,
    pub error: Option<String>,
    pub base: Option<VetBase>,
    /// The findings that the base lacks, and that the policy does not accept.
    #[serde(flatten)]
    pub new: FindingList,
    pub accepted: Vec<Finding>,
    /// How many findings the base has too.
    pub in_base: u64,
    /// The first 200 of the packages that only this task has downloaded.
    pub new_packages: Vec<Package>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct VetBase {
    pub task: String,
    #[schema(value_type = String)]
    pub tree: Digest,
    pub revision: Option<Revision>,
}

impl FindingList {
    pub fn total(&self) -> u64 {
        self.findings.len() as u64 + self.unlisted
    }
}
