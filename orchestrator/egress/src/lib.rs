//! Network rules, and the proxy that enforces them, which is a guest's only way out.
//! `docs/network.md` describes it for users.

mod address;
mod broker;
pub mod control;
mod headers;
mod identity;
mod outside;
mod policy;
pub mod proxy;
mod route;
mod rule;
mod tls;
mod upstream;

pub use broker::Broker;
pub use headers::HeaderRules;
pub use identity::Identity;
pub use ipnet::IpNet;
pub use policy::{Policy, Refusal};
pub use route::Route;
pub use rule::{Rule, RuleSets};
pub use upstream::{Uplink, Upstream};

/// Seeded, so that a failure can be repeated.
#[cfg(test)]
fn cases(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(11);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
