//! Which experts a card has and should have. Each bank has a policy of its own; this does no I/O.
//!
//! An expert that loses its place stays on the card until another one needs the room, since
//! promotions are far slower than the policy's changes of mind.

use std::collections::{BTreeSet, VecDeque};

use crate::policy::Policy;

pub struct Plan {
    experts: Vec<Expert>,
    banks: Vec<Bank>,
    warming: VecDeque<usize>,
    held_bytes: u64,
}

struct Expert {
    /// Its bank, and its number there.
    place: Option<(usize, usize)>,
    bytes: u64,
    is_cacheable: bool,
    is_held: bool,
}

struct Bank {
    policy: Policy,
    keys: Vec<usize>,
    /// Held experts that have lost their place, and may have won it back since.
    victims: BTreeSet<usize>,
}

impl Plan {
    /// Each expert is given by its bank, if it may go on the card, and by its bytes.
    pub fn new(all: Vec<(Option<usize>, u64)>, banks: usize, heat: &[f32]) -> Self {
        let mut keys = vec![Vec::new(); banks];
        let expert = |(key, (bank, bytes)): (usize, (Option<usize>, u64))| {
            let place = bank.map(|bank| (bank, keys[bank].len()));
            bank.into_iter().for_each(|bank| keys[bank].push(key));
            Expert { place, bytes, is_cacheable: false, is_held: false }
        };
        let experts: Vec<_> = all.into_iter().enumerate().map(expert).collect();
        let bank = |keys: Vec<usize>| {
            let mut policy = Policy::new(keys.iter().map(|&key| experts[key].bytes).collect(), 0);
            policy.remember(&keys.iter().map(|&key| heat[key]).collect::<Vec<_>>());
            Bank { policy, keys, victims: BTreeSet::new() }
        };
        Self {
            banks: keys.into_iter().map(bank).collect(),
            experts,
            warming: VecDeque::new(),
            held_bytes: 0,
        }
    }

    pub fn bank_of(&self, key: usize) -> Option<usize> {
        Some(self.experts[key].place?.0)
    }

    pub fn holds(&self, key: usize) -> bool {
        self.experts[key].is_held
    }

    pub fn held(&self) -> Vec<usize> {
        (0..self.experts.len()).filter(|&key| self.held_bytes > 0 && self.holds(key)).collect()
    }

    pub fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    fn has_place(&self, key: usize) -> bool {
        self.experts[key]
            .place
            .is_some_and(|(bank, number)| self.banks[bank].policy.contains(number))
    }

    pub fn wants(&self, key: usize) -> bool {
        self.has_place(key) && !self.holds(key)
    }

    /// Caches only `wishes`, gives them the free room in order, and returns those that are to come.
    pub fn restrict(&mut self, wishes: &[usize], rooms: &[u64]) -> Vec<usize> {
        self.experts.iter_mut().for_each(|expert| expert.is_cacheable = false);
        wishes.iter().for_each(|&key| self.experts[key].is_cacheable = true);
        for (index, &room) in rooms.iter().enumerate() {
            let Bank { policy, keys, victims } = &mut self.banks[index];
            policy.retain(|number| self.experts[keys[number]].is_cacheable);
            victims.extend(
                keys.iter()
                    .filter(|&&key| self.experts[key].is_held && !self.experts[key].is_cacheable),
            );
            self.record(index, room, &[]);
        }
        let mut offer = |key: usize| {
            let Expert { place, is_held, .. } = self.experts[key];
            place.is_some_and(|(bank, number)| self.banks[bank].policy.offer(number)) && !is_held
        };
        self.warming = wishes.iter().copied().filter(|&key| offer(key)).collect();
        self.warming.iter().copied().collect()
    }

    /// Notes the experts of one call, each with a weight, when their bank has `room` bytes for experts.
    pub fn record(&mut self, bank: usize, room: u64, call: &[(usize, f64)]) {
        let cacheable = call.iter().filter(|(key, _)| self.experts[*key].is_cacheable);
        let call: Vec<_> = cacheable
            .filter_map(|&(key, weight)| Some((self.experts[key].place?.1, weight)))
            .collect();
        let (Bank { policy, keys, victims }, mut losers) = (&mut self.banks[bank], Vec::new());
        if keys.is_empty() {
            return;
        } else if room != policy.budget() {
            policy.resize(room, &mut losers);
        }
        policy.record(&call, &mut losers);
        victims.extend(
            losers.into_iter().map(|number| keys[number]).filter(|&key| self.experts[key].is_held),
        );
    }

    pub fn is_warming(&self) -> bool {
        !self.warming.is_empty()
    }

    pub fn next_to_warm(&mut self) -> Option<usize> {
        self.warming.pop_front()
    }

    pub fn cancel_warming(&mut self) -> Vec<usize> {
        self.warming.drain(..).collect()
    }

    /// A held expert that has no place, which then counts as evicted.
    pub fn take_victim(&mut self, bank: usize) -> Option<usize> {
        loop {
            let key = self.banks[bank].victims.pop_first()?;
            if self.holds(key) && !self.has_place(key) {
                self.note_evicted(&[key]);
                return Some(key);
            }
        }
    }

    pub fn note_promoted(&mut self, key: usize) {
        let expert = &mut self.experts[key];
        self.held_bytes +=
            if std::mem::replace(&mut expert.is_held, true) { 0 } else { expert.bytes };
        // It may have lost its place on its way.
        if let Some((bank, _)) = expert.place {
            self.banks[bank].victims.insert(key);
        }
    }

    pub fn note_evicted(&mut self, keys: &[usize]) {
        for &key in keys {
            let expert = &mut self.experts[key];
            self.held_bytes -= if std::mem::take(&mut expert.is_held) { expert.bytes } else { 0 };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hottest_come_first_and_a_new_favourite_replaces_a_cold_one() {
        let banks = [Some(0), Some(0), Some(0), Some(1), None];
        let mut plan =
            Plan::new(banks.map(|bank| (bank, 10)).into(), 2, &[1.0, 90.0, 50.0, 5.0, 99.0]);
        assert_eq!(plan.restrict(&[4, 1, 2, 3, 0], &[20, 10]), [1, 2, 3]);
        while let Some(key) = plan.next_to_warm() {
            plan.note_promoted(key);
        }
        assert_eq!(
            (plan.held(), plan.held_bytes(), plan.take_victim(0)),
            (vec![1, 2, 3], 30, None)
        );
        (0..200).for_each(|_| plan.record(0, 20, &[(0, 1.0), (1, 1.0)]));
        assert!(plan.wants(0) && plan.holds(2));
        assert_eq!(
            [plan.take_victim(1), plan.take_victim(0), plan.take_victim(0)],
            [None, Some(2), None]
        );
        // The KV cache has grown into the whole bank.
        plan.record(0, 0, &[]);
        assert_eq!((plan.wants(0), plan.take_victim(0), plan.held()), (false, Some(1), vec![3]));
    }
}
