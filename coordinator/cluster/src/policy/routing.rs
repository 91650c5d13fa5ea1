//! Which copy computes each expert of one call.
//!
//! A layer waits for its busiest member, so the aim is the earliest last answer.

use super::least;
use super::member::{COORDINATOR, Member, Standing};
use super::speed::Load;

/// A read away from an expert's home splits its history between two caches.
const AWAY_FROM_HOME: f64 = 1.3;
/// The part of a hinted expert that is taken to be still unread.
const HINTED_UNREAD: f64 = 0.4;
/// The first pass is greedy; the others revisit each choice knowing all the rest.
const PASSES: usize = 3;

/// One expert of a call.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub expert: usize,
    pub bytes: u64,
    pub rows: usize,
    /// The size of one row of its output.
    pub row_bytes: usize,
}

impl Need {
    pub fn load_on(&self, member: &Member) -> Load {
        let unread = if member.resident.contains(self.expert) {
            0.0
        } else if member.hinted.contains(&self.expert) {
            HINTED_UNREAD
        } else {
            1.0
        };
        Load::of_expert(self.bytes, self.rows, self.row_bytes, unread)
    }
}

/// A member for each need, or `None` where no allowed member can serve it.
///
/// `allowed` takes an index into `needs` and a member.
pub fn choose(
    members: &[Member],
    needs: &[Need],
    allowed: impl Fn(usize, usize) -> bool,
) -> Vec<Option<usize>> {
    let options: Vec<Vec<(usize, f64)>> = (needs.iter().enumerate())
        .map(|(index, need)| options(members, need, |member| allowed(index, member)))
        .collect();
    let mut order: Vec<usize> = (0..needs.len()).collect();
    order.sort_by_key(|&need| options[need].len());

    let mut finish: Vec<f64> =
        members.iter().map(|m| m.speed.round_trip() + m.backlog + m.overdue).collect();
    let mut chosen: Vec<Option<(usize, f64)>> = vec![None; needs.len()];
    for &need in order.iter().cycle().take(PASSES * needs.len()) {
        if let Some((member, cost)) = chosen[need] {
            finish[member] -= cost;
        }
        // Cost counts more than once, or an idle disk would reread what a busy member has in RAM.
        chosen[need] =
            least(&options[need], |(member, cost)| finish[*member] + 1.5 * cost).copied();
        if let Some((member, cost)) = chosen[need] {
            finish[member] += cost;
        }
    }
    chosen.into_iter().map(|choice| choice.map(|(member, _)| member)).collect()
}

/// The members to choose between, each with its cost in seconds.
fn options(members: &[Member], need: &Need, allowed: impl Fn(usize) -> bool) -> Vec<(usize, f64)> {
    let holds = |index: usize| members[index].held.contains(need.expert) && allowed(index);
    let workers = (COORDINATOR + 1..members.len())
        .filter(|&index| members[index].standing == Standing::Ready && holds(index));
    let mut able: Vec<usize> =
        workers.clone().filter(|&index| members[index].share.contains(need.expert)).collect();
    if able.is_empty() {
        able.extend(workers);
    }
    if holds(COORDINATOR) && (able.is_empty() || members[COORDINATOR].standing == Standing::Ready) {
        able.push(COORDINATOR);
    }
    let cost = |index: usize| {
        let member = &members[index];
        let mut load = need.load_on(member);
        if !member.home.contains(need.expert) {
            load.read *= AWAY_FROM_HOME;
        }
        (index, member.speed.seconds(load))
    };
    able.into_iter().map(cost).collect()
}

/// Decides who should prefetch each expert that the next call is likely to need, and notes it in
/// the members, so that the call then goes where the prefetch went.
pub fn hint(members: &mut [Member], likely: &[Need]) {
    members.iter_mut().for_each(|member| member.hinted.clear());
    let is_ready = |_, member: usize| members[member].standing == Standing::Ready;
    for (need, choice) in likely.iter().zip(choose(members, likely, is_ready)) {
        if let Some(member) = choice.filter(|&m| !members[m].resident.contains(need.expert)) {
            members[member].hinted.push(need.expert);
        }
    }
}
