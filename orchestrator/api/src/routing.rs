//! The boundaries that a guest can run behind, and how one is chosen.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::encoding::word;
use crate::names::DEFAULT_TENANT;

/// From the cheapest boundary to the strictest.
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

    /// Until the operator sets another.
    pub fn first_floor_of(tenant: &str) -> Self {
        if tenant == DEFAULT_TENANT { Self::Container } else { Self::Microvm }
    }

    /// What its guests cannot report, each as `KIND` or `KIND.ACTION`.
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
    /// The cheapest that the policy allows and the host has.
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

/// Each makes the policy ask for the next stricter profile.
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
    /// For people, in the order in which they were weighed.
    pub reasons: Vec<String>,
}
