//! Which threads share a queue, and which tasks each queue starts with. It starts no thread.

use std::ops::Range;

use coli_host::{CoreGroup, Topology};

use super::read_ahead::Seat;

/// The caller fills every queue and an idle thread looks through all of them, so they are few.
/// Past this many threads, neighbouring cores share one.
const QUEUES: usize = 16;

/// Threads are known by their rank, the caller's being 0. A region that wants only `limit` threads
/// takes the ranks below that.
pub(super) struct Layout {
    /// Those of one node are adjacent.
    pub queues: Vec<QueueLayout>,
    /// The nodes that tasks are sorted by. It is 1 where threads are not bound to any.
    pub nodes: usize,
}

pub(super) struct QueueLayout {
    pub node: Option<usize>,
    speed: usize,
    /// In rising order.
    pub ranks: Vec<usize>,
    /// Where its threads are kept; if there are none, the system chooses.
    pub cpus: Vec<usize>,
}

impl QueueLayout {
    /// How fast its threads of a rank below `limit` are together.
    pub fn strength(&self, limit: usize) -> usize {
        self.speed * self.ranks.partition_point(|&rank| rank < limit)
    }
}

impl Layout {
    pub fn new(topology: &Topology, threads: usize) -> Self {
        // A pool that leaves out part of the machine stays unbound, or several such processes
        // would all crowd into the same part.
        let (groups, seats) = (&topology.groups, topology.seats(threads));
        let is_used = |index: usize| seats.contains(&index) && !groups[index].cpus.is_empty();
        let unbound = Topology::uniform(threads);
        let (topology, seats) = match groups.len() > 1 && (0..groups.len()).all(is_used) {
            true => (topology, seats),
            false => (&unbound, vec![0; threads]),
        };
        let mut queues = Vec::new();
        for (index, CoreGroup { node, speed, cpus, .. }) in topology.groups.iter().enumerate() {
            let ranks: Vec<_> = (0..threads).filter(|&rank| seats[rank] == index).collect();
            let count = ranks.len().div_ceil(threads.div_ceil(QUEUES));
            queues.extend((0..count).map(|first| QueueLayout {
                node: *node,
                speed: *speed,
                ranks: ranks[first..].iter().copied().step_by(count).collect(),
                cpus: cpus.clone(),
            }));
        }
        queues.sort_by_key(|queue| queue.node);
        Self { queues, nodes: topology.nodes() }
    }

    pub fn queue_of(&self, rank: usize) -> usize {
        self.queues.iter().position(|queue| queue.ranks.contains(&rank)).unwrap_or(0)
    }

    pub fn seat(&self, rank: usize) -> Seat {
        let node = self.queues[self.queue_of(rank)].node;
        let near = self.queues.iter().filter(|queue| self.nodes == 1 || queue.node == node);
        let ranks: Vec<_> = near.flat_map(|queue| &queue.ranks).collect();
        let place = ranks.iter().position(|&&other| other == rank).unwrap_or(0);
        let node = node.filter(|_| self.nodes > 1).unwrap_or(0);
        Seat { place, threads: ranks.len(), node, nodes: self.nodes }
    }

    /// The queues in the order in which a thread of `home` empties them: its own, its node's, and
    /// then the others.
    pub fn visiting_order(&self, home: usize) -> Vec<usize> {
        let mut order: Vec<_> = (home..self.queues.len()).chain(0..home).collect();
        order.sort_by_key(|&queue| self.queues[queue].node != self.queues[home].node);
        order
    }

    /// Sets each queue's run of tasks. `counts` has the number of tasks on each node, which are
    /// numbered node after node, or else the one number of tasks that may run anywhere.
    pub fn share_out(&self, counts: &[usize], limit: usize, shares: &mut Vec<Range<usize>>) {
        shares.clear();
        shares.resize(self.queues.len(), 0..0);
        let mut first = 0;
        for (node, &count) in counts.iter().enumerate() {
            let is_own = |queue: &QueueLayout| counts.len() == 1 || queue.node == Some(node);
            let strengths = self.queues.iter().filter(|queue| is_own(queue));
            let total: usize = strengths.map(|queue| queue.strength(limit)).sum();
            let (mut before, mut start) = (0, first);
            for (queue, share) in self.queues.iter().zip(&mut *shares).filter(|own| is_own(own.0)) {
                before += queue.strength(limit);
                // If none of a node's threads takes part, the others steal from its first queue.
                let end = first + if total == 0 { count } else { (count * before).div_ceil(total) };
                (*share, start) = (start..end, end);
            }
            first += count;
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Groups of (node, speed, cores), with CPUs that no machine has.
    pub fn machine(groups: impl IntoIterator<Item = (usize, usize, usize)>) -> Topology {
        let group = |(node, speed, cores)| CoreGroup {
            node: Some(node),
            speed,
            cores,
            cpus: vec![100_000; cores],
        };
        Topology { groups: groups.into_iter().map(group).collect() }
    }

    pub fn two_sockets() -> Topology {
        machine((0..16).map(|die| (die / 8, 4, 8)))
    }

    fn share_sizes(layout: &Layout, counts: &[usize], limit: usize) -> Vec<usize> {
        let mut shares = Vec::new();
        layout.share_out(counts, limit, &mut shares);
        assert!(shares.iter().cloned().flatten().eq(0..counts.iter().sum()));
        shares.iter().map(Range::len).collect()
    }

    #[test]
    fn each_die_has_a_queue_and_takes_the_tasks_of_its_own_node() {
        let layout = Layout::new(&two_sockets(), 128);
        assert_eq!(share_sizes(&layout, &[80, 160], 128), [[10; 8], [20; 8]].concat());
        assert_eq!(share_sizes(&layout, &[160], 128), [10; 16]);
        assert_eq!(layout.visiting_order(6)[..9], [6, 7, 0, 1, 2, 3, 4, 5, 8]);
        let idle_node = share_sizes(&layout, &[3, 5], 1);
        assert_eq!((idle_node[0], idle_node[8]), (3, 5));
    }

    #[test]
    fn fewer_threads_still_cover_every_sub_numa_cluster() {
        let layout = Layout::new(&machine((0..4).map(|node| (node, 4, 14))), 56);
        assert_eq!(share_sizes(&layout, &[8; 4], 16), [2; 16]);
    }

    #[test]
    fn slow_cores_take_less_and_are_the_first_to_be_left_out() {
        let layout = Layout::new(&machine([(0, 2, 16), (0, 4, 8)]), 24);
        assert_eq!(share_sizes(&layout, &[160], 24), [&[10; 8][..], &[20; 4]].concat());
        assert_eq!(share_sizes(&layout, &[160], 8), [&[0; 8][..], &[40; 4]].concat());
    }

    #[test]
    fn a_small_pool_and_a_system_without_binding_are_left_free() {
        for (topology, threads) in [(two_sockets(), 8), (Topology::of_levels(8, 2), 10)] {
            let layout = Layout::new(&topology, threads);
            assert!(layout.nodes == 1 && layout.queues.iter().all(|queue| queue.cpus.is_empty()));
            assert_eq!(share_sizes(&layout, &[40], threads), vec![40 / threads; threads]);
        }
    }
}
