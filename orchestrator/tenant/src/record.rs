//! A tenant as the database stores it.

use std::collections::BTreeSet;
use std::time::SystemTime;

use hotcell_api::{Profile, QuotaOverrides, RiskSignal, Rule, timestamp};
use hotcell_records::Record;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct TenantRecord {
    pub id: String,
    pub name: String,
    pub created_at: String,
    pub overrides: QuotaOverrides,
    pub is_being_deleted: bool,
    #[serde(default = "all_public_addresses")]
    pub ceiling: Vec<Rule>,
    /// The weakest profile allowed, if the operator has set one. [`TenantRecord::floor`] applies
    /// the default.
    #[serde(default)]
    pub floor: Option<Profile>,
    #[serde(default)]
    pub waived: BTreeSet<RiskSignal>,
}

impl TenantRecord {
    pub fn new(id: String, name: &str) -> Self {
        let (created_at, overrides) = (timestamp(SystemTime::now()), QuotaOverrides::default());
        Self {
            id,
            name: name.into(),
            created_at,
            overrides,
            is_being_deleted: false,
            ceiling: all_public_addresses(),
            floor: None,
            waived: Default::default(),
        }
    }

    pub fn floor(&self) -> Profile {
        self.floor.unwrap_or_else(|| Profile::first_floor_of(&self.name))
    }
}

pub fn all_public_addresses() -> Vec<Rule> {
    vec![Rule::PUBLIC]
}

impl Record for TenantRecord {
    const TABLE: &str = "tenants";

    fn key(&self) -> String {
        self.name.clone()
    }
}
