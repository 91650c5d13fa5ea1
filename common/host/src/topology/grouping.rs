//! Sorting the CPUs that a system lists into groups of alike cores.

use std::collections::{BTreeMap, BTreeSet};

use super::{CoreGroup, Topology};

/// Some hypervisors report a cache of its own for each core, which says nothing of the hardware.
const LEAST_CPUS_TO_A_CACHE: usize = 4;
/// Intel's efficiency cores have about half the vector throughput of its performance cores.
pub const EFFICIENCY_SPEED: usize = CoreGroup::FULL_SPEED / 2;

/// What the cores of one group have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    pub node: Option<usize>,
    /// From [`cache_among`].
    pub cache: Option<usize>,
    pub speed: usize,
    /// Windows binds a thread within one such group. Other systems have only the first.
    pub processor_group: usize,
}

#[derive(Default)]
pub struct Members {
    /// The first hardware thread of each core.
    pub cores: BTreeSet<usize>,
    pub cpus: Vec<usize>,
}

/// Names a last-level cache by the first of the CPUs that share it.
pub fn cache_among(sharers: &[usize]) -> Option<usize> {
    (sharers.len() >= LEAST_CPUS_TO_A_CACHE).then(|| sharers[0])
}

pub fn topology_of(kinds: BTreeMap<Kind, Members>) -> Option<Topology> {
    let group = |(Kind { node, speed, .. }, Members { cores, cpus })| CoreGroup {
        node,
        speed,
        cores: cores.len(),
        cpus,
    };
    let groups: Vec<_> = kinds.into_iter().map(group).collect();
    (!groups.is_empty()).then_some(Topology { groups })
}
