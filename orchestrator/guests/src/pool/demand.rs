//! Decides which repositories are claimed often enough to be pre-mounted in warm VMs. Such a VM can
//! serve only that repository, so at most half of a pool is pre-mounted.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

/// The history holds this many claims, or the pool's size if that is larger.
const LEAST_MEMORY: usize = 8;

/// The repositories of the last claims, newest first.
pub struct Demand<R>(VecDeque<R>);

impl<R> Default for Demand<R> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<R: Eq + Hash + Clone> Demand<R> {
    pub fn note_claim(&mut self, repository: R, pool_size: usize) {
        self.0.push_front(repository);
        self.0.truncate(pool_size.max(LEAST_MEMORY));
    }

    pub fn remembers(&self, repository: &R) -> bool {
        self.0.contains(repository)
    }

    /// Picks the repository to pre-mount in a new VM, given those that other VMs have (`expected`).
    /// A repository gets one VM for each recent claim after its first.
    pub fn next(&self, expected: &[R], pool_size: usize) -> Option<R> {
        if expected.len() >= pool_size / 2 {
            return None;
        }
        let mut lacking = HashMap::<&R, isize>::new();
        self.0.iter().for_each(|claim| *lacking.entry(claim).or_insert(-1) += 1);
        expected.iter().for_each(|premounted| *lacking.entry(premounted).or_insert(0) -= 1);
        self.0.iter().find(|claim| lacking[claim] > 0).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(claims: &str, expected: &str, pool_size: usize) -> Option<char> {
        let mut demand = Demand::default();
        claims.chars().for_each(|claim| demand.note_claim(claim, pool_size));
        demand.next(&expected.chars().collect::<Vec<_>>(), pool_size)
    }

    #[test]
    fn only_a_repository_that_returns_gets_vms_and_never_more_than_half() {
        assert_eq!(next("abc", "", 4), None);
        assert_eq!(next("abac", "", 4), Some('a'));
        assert_eq!(next("abac", "a", 4), None);
        assert_eq!(next("aabb", "b", 4), Some('a'));
        assert_eq!(next("aaaaaa", "a", 4), Some('a'));
        assert_eq!(next("aaaaaa", "aa", 5), None);
        assert_eq!(next("aaaaaa", "", 1), None);
        assert_eq!(next("aabcdefgh", "", 4), None);
    }
}
