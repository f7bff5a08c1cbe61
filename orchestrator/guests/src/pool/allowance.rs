//! How many warm VMs the tenants' pools may have. They take only the memory that running guests
//! leave, of their tenant's quota and of the host's, and share that evenly.

pub struct PoolRequest {
    /// Its place in the list of tenants.
    pub tenant: usize,
    /// Of one VM.
    pub memory: u64,
    /// The VMs that the pool wants now, and the most that it may come to want.
    pub now: usize,
    pub most: usize,
}

/// The VMs that each pool is allowed.
pub fn share_out(
    wishes: &[PoolRequest],
    mut tenant_room: Vec<u64>,
    mut host_room: u64,
) -> Vec<usize> {
    let (mut allowed, mut taken) = (vec![0; wishes.len()], vec![0; tenant_room.len()]);
    // Room to grow comes only after all that is wanted now.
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
