//! Sharing a step's tokens between jobs, and time between the steps.

use std::time::Duration;

/// Splits a step's `budget` of tokens between `demands`. Small ones are met in full and large ones
/// share the rest evenly, so neither kind starves the other. Each gets at least one token.
pub fn split_budget(demands: &[usize], mut budget: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..demands.len()).collect();
    order.sort_by_key(|&index| demands[index]);
    let mut shares = vec![0; demands.len()];
    for (served, &index) in order.iter().enumerate() {
        shares[index] = demands[index].min(budget / (demands.len() - served)).max(1);
        budget = budget.saturating_sub(shares[index]);
    }
    shares
}

/// The steps that may be under way at once. Of two that have had the same time, the earlier goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Decode,
    /// Short prompts, while a long one is being computed.
    Express,
    Prefill,
}

impl Lane {
    pub const ALL: [Self; 3] = [Self::Decode, Self::Express, Self::Prefill];
}

/// Gives equal time to the lanes that have work.
#[derive(Default)]
pub struct TimeShare {
    /// The time that each lane has had beyond the one with the least.
    leads: [Duration; Lane::ALL.len()],
}

impl TimeShare {
    /// The lane whose next layer runs now.
    pub fn choose(&mut self, has_work: impl Fn(Lane) -> bool) -> Option<Lane> {
        let working = Lane::ALL.into_iter().filter(|&lane| has_work(lane));
        let next = working.min_by_key(|&lane| self.leads[lane as usize]);
        let least = next.map_or(Duration::ZERO, |lane| self.leads[lane as usize]);
        for (lane, lead) in Lane::ALL.into_iter().zip(&mut self.leads) {
            *lead = if has_work(lane) { *lead - least } else { Duration::ZERO };
        }
        next
    }

    pub fn charge(&mut self, lane: Lane, time: Duration) {
        self.leads[lane as usize] += time;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_prompts_are_met_in_full_and_long_ones_share_the_rest() {
        assert_eq!(split_budget(&[5000, 40, 9000], 512), [236, 40, 236]);
        assert_eq!(split_budget(&[100, 40], 512), [100, 40]);
        assert_eq!(split_budget(&[9, 9, 9], 2), [1, 1, 1]);
    }

    #[test]
    fn slow_prefill_layers_leave_decode_half_the_time() {
        let mut time = TimeShare::default();
        let mut prefill_layers = 0;
        for _ in 0..1010 {
            let lane = time.choose(|lane| lane != Lane::Express).unwrap();
            let slow = lane == Lane::Prefill;
            prefill_layers += usize::from(slow);
            time.charge(lane, Duration::from_secs(if slow { 100 } else { 1 }));
        }
        assert_eq!(prefill_layers, 10);
    }

    #[test]
    fn a_lane_that_ran_alone_owes_nothing() {
        let mut time = TimeShare::default();
        time.charge(Lane::Decode, Duration::from_secs(60));
        assert_eq!(time.choose(|lane| lane == Lane::Decode), Some(Lane::Decode));
        assert_eq!(time.choose(|_| true), Some(Lane::Decode));
        assert_eq!(time.choose(|_| false), None);
    }
}
