//! The scheduler's decisions, as functions of counts and times.

use std::time::Duration;

/// Tokens that cost about as much as a decode step. So few ride in the decode batch, and are not
/// worth a wait or a file.
pub const FEW_TOKENS: usize = 32;

/// A job is admitted with room for this much of its reply. Reserving `max_tokens`, which clients
/// set to the whole context, would let in one job at a time.
pub const REPLY_RESERVE: usize = 256;

/// How long a cancelled chunk is kept for a retry. Its working memory is the expert cache's loss.
pub const RETRY_WINDOW: Duration = Duration::from_secs(900);

/// Computing that is always worth a file, however few tokens it covered.
const PRECIOUS_WORK: Duration = Duration::from_secs(10);

/// Splits a step's `budget` of tokens between `demands`. Small ones are met in full and large ones
/// share the rest evenly, so neither kind starves the other. Each gets at least one token.
pub fn share(demands: &[usize], mut budget: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..demands.len()).collect();
    order.sort_by_key(|&index| demands[index]);
    let mut shares = vec![0; demands.len()];
    for (served, &index) in order.iter().enumerate() {
        shares[index] = demands[index].min(budget / (demands.len() - served)).max(1);
        budget = budget.saturating_sub(shares[index]);
    }
    shares
}

/// Whether a job should wait for `gain` tokens that another is computing, in place of computing
/// them again. `abandoned` is the size of a cancelled chunk that would have to be finished for it.
pub fn worth_waiting(gain: usize, abandoned: usize) -> bool {
    gain >= FEW_TOKENS && gain * 2 >= abandoned
}

/// Whether to write a state of `len` tokens, of which `unsaved` are in no file and took `work` to
/// compute. A file is written whole, so the share keeps a long conversation from being rewritten
/// for every short turn on a fast model.
pub fn worth_saving(len: usize, unsaved: usize, work: Duration) -> bool {
    unsaved > 0 && (work >= PRECIOUS_WORK || unsaved >= FEW_TOKENS.max(len / 8))
}

/// Whether to read a file of `len` tokens for `gain` tokens more than memory offers.
pub fn worth_loading(len: usize, gain: usize) -> bool {
    gain >= FEW_TOKENS.min(len / 2).max(len / 64).max(1)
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
        assert_eq!(share(&[5000, 40, 9000], 512), [236, 40, 236]);
        assert_eq!(share(&[100, 40], 512), [100, 40]);
        assert_eq!(share(&[9, 9, 9], 2), [1, 1, 1]);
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

    #[test]
    fn files_are_for_much_work_or_much_growth() {
        let quick = Duration::from_millis(100);
        assert!(worth_saving(2000, 2000, quick));
        assert!(!worth_saving(2000, 100, quick));
        assert!(worth_saving(2000, 3, Duration::from_secs(60)));
        assert!(!worth_saving(2000, 0, Duration::from_secs(60)));
        assert!(worth_loading(2000, 1999) && worth_loading(20, 19));
        assert!(!worth_loading(30_000, 60));
    }

    #[test]
    fn a_shared_system_prompt_does_not_revive_a_cancelled_chunk() {
        assert!(worth_waiting(60, 0) && worth_waiting(4000, 4096));
        assert!(!worth_waiting(60, 4096) && !worth_waiting(5, 0));
    }
}
