//! Decides how many warm VMs the tenants' pools may have. Pools share evenly the memory that
//! running guests leave free, both in their tenant's quota and on the host.

pub struct PoolRequest {
    /// The index of the pool's tenant in `tenant_room`.
    pub tenant: usize,
    /// The memory of one VM, in bytes.
    pub memory: u64,
    /// The pool's current target. `most` is the highest that the target can grow.
    pub now: usize,
    pub most: usize,
}

/// Returns the number of VMs that each pool is allowed.
pub fn share_out(
    wishes: &[PoolRequest],
    mut tenant_room: Vec<u64>,
    mut host_room: u64,
) -> Vec<usize> {
    let (mut allowed, mut taken) = (vec![0; wishes.len()], vec![0; tenant_room.len()]);
    // Every current target is met before any pool gets room to grow.
    for wanted in [|wish: &PoolRequest| wish.now, |wish: &PoolRequest| wish.most] {
        loop {
            let unmet = wishes.iter().enumerate().filter(|(at, wish)| {
                allowed[*at] < wanted(wish)
                    && wish.memory <= tenant_room[wish.tenant].min(host_room)
            });
            let next = unmet.min_by_key(|(at, wish)| (taken[wish.tenant], allowed[*at]));
            let Some((at, wish)) = next else { break };
            allowed[at] += 1;
            taken[wish.tenant] += wish.memory;
            tenant_room[wish.tenant] -= wish.memory;
            host_room -= wish.memory;
        }
    }
    allowed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pools_stay_within_both_limits_and_a_greedy_tenant_gets_only_its_share() {
        let wish = |tenant, now, most| PoolRequest { tenant, memory: 10, now, most };
        let wishes = [wish(0, 8, 32), wish(0, 8, 32), wish(1, 2, 8)];
        assert_eq!(share_out(&wishes, vec![1000, 1000], 1000), [32, 32, 8]);
        assert_eq!(share_out(&wishes, vec![45, 1000], 1000), [2, 2, 8]);
        assert_eq!(share_out(&wishes, vec![1000, 1000], 40), [1, 1, 2]);
        assert_eq!(share_out(&wishes, vec![1000, 1000], 190), [8, 8, 3]);
        assert_eq!(share_out(&wishes, vec![0, 1000], 9), [0, 0, 0]);
    }
}
