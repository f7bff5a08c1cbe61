//! Decides which work runs next. Tenants take turns, and each tenant's work runs in order of
//! arrival.

use std::collections::{BTreeMap, HashMap};

use hotcell_tenant::Load;

pub type TicketId = u64;

#[derive(Default)]
pub struct TenantQueue {
    pub limit: Load,
    pub running: Load,
    /// The waiting tickets, each with its load and the number of queue places that it takes.
    waiting: BTreeMap<TicketId, (Load, u64)>,
    pub places: u64,
    last_turn: u64,
}

impl TenantQueue {
    /// Returns the total load of running and waiting work.
    pub fn demand(&self) -> Load {
        self.waiting.values().fold(self.running, |sum, (load, _)| sum.plus(*load))
    }
}

#[derive(Default)]
pub struct Queue {
    pub limit: Load,
    pub running: Load,
    pub places: u64,
    pub lanes: HashMap<String, TenantQueue>,
    turn: u64,
}

impl Queue {
    pub fn lane(&mut self, tenant: &str) -> &mut TenantQueue {
        self.lanes.entry(tenant.to_owned()).or_default()
    }

    /// Adds a waiter. Ticket ids must increase, because they define the order of arrival.
    pub fn join(&mut self, tenant: &str, ticket: TicketId, load: Load, places: u64) {
        self.places += places;
        let lane = self.lane(tenant);
        lane.places += places;
        lane.waiting.insert(ticket, (load, places));
    }

    /// Counts work as running, whatever the limits say.
    pub fn occupy(&mut self, tenant: &str, load: Load) {
        self.running = self.running.plus(load);
        let lane = self.lane(tenant);
        lane.running = lane.running.plus(load);
    }

    /// Removes a ticket, whether it is waiting or running.
    pub fn leave(&mut self, tenant: &str, ticket: TicketId, load: Load) {
        if !self.stop_waiting(tenant, ticket) {
            self.running = self.running.combine(load, u64::saturating_sub);
            if let Some(lane) = self.lanes.get_mut(tenant) {
                lane.running = lane.running.combine(load, u64::saturating_sub);
            }
        }
    }

    /// Starts the first waiter of the tenant that has gone longest without a turn, among those
    /// within their quota. If the host has no room for that waiter, nothing starts, so that smaller
    /// guests cannot starve it.
    pub fn start_next(&mut self, host_has_room: impl FnOnce(Load) -> bool) -> Option<TicketId> {
        let candidates = self.lanes.iter().filter_map(|(tenant, lane)| {
            let (&ticket, &(load, _)) = lane.waiting.first_key_value()?;
            lane.running.takes(load, lane.limit).then_some((lane.last_turn, ticket, tenant, load))
        });
        let (_, ticket, tenant, load) =
            candidates.min_by_key(|&(turn, ticket, ..)| (turn, ticket))?;
        if !self.running.takes(load, self.limit) || !host_has_room(load) {
            return None;
        }
        let tenant = tenant.clone();
        self.stop_waiting(&tenant, ticket);
        self.occupy(&tenant, load);
        self.turn += 1;
        self.lane(&tenant).last_turn = self.turn;
        Some(ticket)
    }

    fn stop_waiting(&mut self, tenant: &str, ticket: TicketId) -> bool {
        let Some(lane) = self.lanes.get_mut(tenant) else { return false };
        let Some((_, places)) = lane.waiting.remove(&ticket) else { return false };
        lane.places -= places;
        self.places -= places;
        true
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const ONE: Load = Load { sandboxes: 1, vcpus: 1, memory_bytes: 1 };

    fn times(count: u64) -> Load {
        Load { sandboxes: count, vcpus: count, memory_bytes: count }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default()
        })]

        /// Tenant 0 floods the queue. Each step either adds a tenant's task or ends a running one.
        #[test]
        fn limits_hold_and_no_tenant_gets_two_turns_while_another_waits(
            host in 1..6u64,
            quotas in [1..8u64, 1..8u64, 1..8u64],
            steps in vec((0..6usize, any::<prop::sample::Index>()), 0..300),
        ) {
            let mut queue = Queue { limit: times(host), ..Queue::default() };
            for (tenant, quota) in quotas.into_iter().enumerate() {
                queue.lane(&tenant.to_string()).limit = times(quota);
            }
            let mut owners = vec![0; 200];
            (0..200).for_each(|ticket| queue.join("0", ticket, ONE, 1));
            let (mut running, mut overtaken) = (Vec::<usize>::new(), [[0; 3]; 3]);
            for (step, pick) in steps {
                if step < 3 {
                    queue.join(&step.to_string(), owners.len() as u64, ONE, 1);
                    owners.push(step);
                } else if !running.is_empty() {
                    let ticket = running.swap_remove(pick.index(running.len()));
                    queue.leave(&owners[ticket].to_string(), ticket as u64, ONE);
                }
                loop {
                    let count = |tenant| running.iter().filter(|&&it| owners[it] == tenant).count() as u64;
                    let could_run = [0, 1, 2].map(|tenant| {
                        queue.lanes[&tenant.to_string()].places > 0 && count(tenant) < quotas[tenant]
                    });
                    let Some(ticket) = queue.start_next(|_| true) else {
                        prop_assert!(running.len() as u64 == host || could_run == [false; 3]);
                        break;
                    };
                    let winner = owners[ticket as usize];
                    prop_assert!(could_run[winner] && (running.len() as u64) < host);
                    running.push(ticket as usize);
                    overtaken[winner] = [0; 3];
                    for waiter in (0..3).filter(|&tenant| tenant != winner && could_run[tenant]) {
                        overtaken[waiter][winner] += 1;
                        prop_assert!(overtaken[waiter][winner] <= 1);
                    }
                }
                prop_assert_eq!(queue.running, times(running.len() as u64));
            }
        }
    }
}
