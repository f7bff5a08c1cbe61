//! The isolation profiles that a guest can run under, and how one is chosen.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::encoding::word;
use crate::names::DEFAULT_TENANT;

/// How a guest is isolated from the host. The profiles go from the cheapest to the strictest.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Profile {
    Container,
    Gvisor,
    #[default]
    Microvm,
}

impl Profile {
    pub const ALL: [Self; 3] = [Self::Container, Self::Gvisor, Self::Microvm];

    /// The weakest profile that a tenant may use, until the operator sets another floor.
    pub fn first_floor_of(tenant: &str) -> Self {
        if tenant == DEFAULT_TENANT { Self::Container } else { Self::Microvm }
    }

    /// The ledger events that this profile cannot report, each as `KIND` or `KIND.ACTION`.
    pub fn absent_events(self) -> Vec<String> {
        const NEED_A_KERNEL: [&str; 6] =
            ["denied.path", "exit.exit", "mount.table", "read", "secret.read", "write.open"];
        let absent = match self {
            Self::Container => NEED_A_KERNEL.to_vec(),
            Self::Gvisor => [&NEED_A_KERNEL[..], &["denied.syscall", "exec"]].concat(),
            Self::Microvm => Vec::new(),
        };
        absent.into_iter().map(Into::into).collect()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&word(self))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProfileChoice {
    /// The cheapest profile that the policy allows and the host offers.
    Auto,
    Container,
    Gvisor,
    #[default]
    Microvm,
}

impl ProfileChoice {
    pub fn named(self) -> Option<Profile> {
        Profile::ALL.into_iter().find(|profile| Self::from(*profile) == self)
    }
}

impl From<Profile> for ProfileChoice {
    fn from(profile: Profile) -> Self {
        match profile {
            Profile::Container => Self::Container,
            Profile::Gvisor => Self::Gvisor,
            Profile::Microvm => Self::Microvm,
        }
    }
}

/// A risk in the work. Each one that applies raises the required profile by one step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RiskSignal {
    Secrets,
    NativeCode,
    Root,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Routing {
    pub requested: ProfileChoice,
    pub profile: Profile,
    /// The reasons for the choice, as text for people, in the order in which they were applied.
    pub reasons: Vec<String>,
}
