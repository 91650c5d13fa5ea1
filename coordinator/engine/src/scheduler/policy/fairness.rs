//! Sharing a step's tokens between jobs, and time between the decode and prefill steps.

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

/// The two steps that may be under way at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Decode,
    Prefill,
}

/// Gives the lanes equal time while both have work.
#[derive(Default)]
pub struct TimeShare {
    /// Seconds that decode has had more than prefill.
    decode_lead: f64,
}

impl TimeShare {
    /// The lane whose next layer runs now.
    pub fn choose(&mut self, decode: bool, prefill: bool) -> Option<Lane> {
        if decode && prefill {
            return Some(if self.decode_lead > 0.0 { Lane::Prefill } else { Lane::Decode });
        }
        self.decode_lead = 0.0;
        decode.then_some(Lane::Decode).or(prefill.then_some(Lane::Prefill))
    }

    pub fn charge(&mut self, lane: Lane, time: Duration) {
        self.decode_lead += match lane {
            Lane::Decode => time.as_secs_f64(),
            Lane::Prefill => -time.as_secs_f64(),
        };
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
            let lane = time.choose(true, true).unwrap();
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
        assert_eq!(time.choose(true, false), Some(Lane::Decode));
        assert_eq!(time.choose(true, true), Some(Lane::Decode));
        assert_eq!(time.choose(false, false), None);
    }
}
