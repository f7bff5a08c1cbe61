//! Chooses the isolation profile for a task or a sandbox.

use std::sync::Arc;

use hotcell_api::{Code, DOCKER_TEMPLATE, Error, Profile, ProfileChoice, Result, Routing, Trust};
use hotcell_sync::lock;
use hotcell_tenant::{Tenant, WorkClass};

use super::Planner;
use super::policy::Risks;
use super::scan::Scans;
use crate::plan::Plan;

pub const DOCKER_NEEDS_A_MICROVM: &str = "Docker needs a microVM";

impl Planner {
    /// Chooses the profile. If the host lacks the required one, the work is refused and never gets
    /// a weaker one.
    pub async fn route(
        &self,
        tenant: &Arc<Tenant>,
        plan: &Plan,
        requested: ProfileChoice,
        root: bool,
    ) -> Result<Routing> {
        let (floor, mut reasons) = match requested {
            _ if plan.own_template.is_none() && plan.template == DOCKER_TEMPLATE => {
                (Profile::Microvm, vec![DOCKER_NEEDS_A_MICROVM.into()])
            }
            ProfileChoice::Microvm if plan.containment.policy.trust != Trust::External => (
                Profile::Microvm,
                vec!["microvm was asked for, and no policy asks for more".into()],
            ),
            _ => floor_of(&self.scans, tenant, plan, root).await?,
        };
        let profile = match requested.named() {
            Some(named) if named < floor => return Err(too_weak(named, floor, &reasons, plan)),
            Some(named) => named,
            None => {
                let mut allowed = Profile::ALL.into_iter().filter(|profile| *profile >= floor);
                allowed.find(|profile| self.profiles.has(*profile)).unwrap_or(floor)
            }
        };
        if profile > floor {
            reasons.push(match requested {
                ProfileChoice::Auto => {
                    format!("{profile} is the cheapest from there on that this host runs")
                }
                _ => format!("{profile} was asked for, which is stricter"),
            });
        }
        self.profiles
            .require(profile)
            .map_err(|lack| lack.code.because(format!("{}; but {lack}", reasons.join("; "))))?;
        Ok(Routing { requested, profile, reasons })
    }

    /// Fails unless a sandbox's profile is still strict enough after it asks for root or more
    /// network access.
    pub async fn require_fit(&self, tenant: &Arc<Tenant>, plan: &Plan, root: bool) -> Result<()> {
        self.route(tenant, plan, plan.routing.profile.into(), root).await.map(drop)
    }
}

async fn floor_of(
    scans: &Scans,
    tenant: &Arc<Tenant>,
    plan: &Plan,
    root: bool,
) -> Result<(Profile, Vec<String>)> {
    let policy = &plan.containment.policy;
    let native_code = match (policy.trust, scans.known(tenant, plan.base)) {
        (Trust::External, _) => None,
        (_, Some(known)) => known,
        (_, None) => {
            let (pin, tree, scans) = (plan.pin_inputs(tenant).await?, plan.base, scans.clone());
            let scan = move |it: &Tenant| (scans.scan(it, tree), pin).0;
            tenant.compute(WorkClass::Long, scan).await?
        }
    };
    let risks = Risks {
        trust: policy.trust,
        writes: !plan.read_only,
        network: !policy.network.allow.is_empty(),
        secrets: !policy.secrets.is_empty(),
        root,
        native_code,
    };
    let record = lock(&tenant.record);
    Ok(risks.floor(record.floor(), &record.waived))
}

fn too_weak(named: Profile, floor: Profile, reasons: &[String], plan: &Plan) -> Error {
    let is_external = plan.containment.policy.trust == Trust::External;
    Code::Forbidden.because(format!(
        "the profile {named} is weaker than the policy allows: {}; use --profile {floor}{}",
        reasons.join("; "),
        if is_external { ", or --trust internal for code that you trust" } else { "" }
    ))
}
