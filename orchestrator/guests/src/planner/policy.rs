//! Computes the floor: the weakest profile that some work may use. `docs/profiles.md` explains the
//! rules.

use std::collections::BTreeSet;

use hotcell_api::{Profile, RiskSignal, Trust};

#[derive(Debug, Clone)]
pub struct Risks {
    pub trust: Trust,
    pub writes: bool,
    pub network: bool,
    pub root: bool,
    pub secrets: bool,
    /// The sign of native code or install scripts that the scan found, if any.
    pub native_code: Option<String>,
}

impl Risks {
    /// Returns the weakest profile allowed, and the reasons for it.
    pub fn floor(
        &self,
        of_tenant: Profile,
        waived: &BTreeSet<RiskSignal>,
    ) -> (Profile, Vec<String>) {
        let (mut floor, cause) = match self.trust {
            Trust::External => {
                return (Profile::Microvm, vec!["external code needs microvm".into()]);
            }
            Trust::Semi if self.network => (Profile::Gvisor, "semi-trusted code with a network"),
            Trust::Semi if self.writes => (Profile::Gvisor, "semi-trusted code that may write"),
            Trust::Semi => {
                (Profile::Container, "semi-trusted code that only reads, with no network,")
            }
            Trust::Internal => (Profile::Container, "internal code"),
        };
        let mut reasons = vec![format!("{cause} needs {floor}")];
        for (signal, cause) in [
            (RiskSignal::Secrets, self.secrets.then_some("access to secrets")),
            (RiskSignal::NativeCode, self.native_code.as_deref()),
            (RiskSignal::Root, self.root.then_some("running as root")),
        ] {
            let stricter = Profile::ALL.into_iter().find(|profile| *profile > floor);
            reasons.extend(cause.map(|cause| match stricter {
                _ if waived.contains(&signal) => format!("{cause} is waived for this tenant"),
                None => format!("{cause} counts too"),
                Some(stricter) => {
                    floor = stricter;
                    format!("{cause} raises that to {floor}")
                }
            }));
        }
        if of_tenant > floor {
            floor = of_tenant;
            reasons.push(format!("the tenant's floor is {floor}"));
        }
        (floor, reasons)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn risks(trust: Trust, bits: u8) -> Risks {
        let [writes, network, root, secrets, native] =
            [0, 1, 2, 3, 4].map(|bit| bits >> bit & 1 == 1);
        Risks { trust, writes, network, root, secrets, native_code: native.then(String::new) }
    }

    #[test]
    fn no_risk_lowers_the_floor_and_no_waiver_frees_external_code_or_passes_the_tenants_floor() {
        let all = BTreeSet::from([RiskSignal::Secrets, RiskSignal::NativeCode, RiskSignal::Root]);
        for (waived, of_tenant) in
            [BTreeSet::new(), all].iter().flat_map(|it| Profile::ALL.map(|floor| (it, floor)))
        {
            let floor = |trust, bits| risks(trust, bits).floor(of_tenant, waived).0;
            for bits in 0..32 {
                assert_eq!(floor(Trust::External, bits), Profile::Microvm);
                assert!(floor(Trust::Semi, bits) >= floor(Trust::Internal, bits));
                for trust in [Trust::Semi, Trust::Internal] {
                    assert!(floor(trust, bits) >= of_tenant);
                    assert!((0..5).all(|bit| floor(trust, bits | 1 << bit) >= floor(trust, bits)));
                }
            }
        }
    }
}
