//! The machine's cores and memory nodes, and where threads and weights belong among them.
//!
//! Only [`Topology::current`] asks the system. The rest is arithmetic on its answer.

mod grouping;
#[cfg(target_os = "macos")]
#[allow(unsafe_code)]
mod sysctl;
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod sysfs;
#[cfg(test)]
mod tests;
#[cfg(any(windows, test))]
#[allow(unsafe_code)]
pub(crate) mod windows;

use std::cmp::Reverse;
use std::fmt;
use std::sync::LazyLock;

use sysinfo::{CpuRefreshKind, System};

/// Weights are dealt to the memory nodes in stripes of one huge page.
pub const STRIPE_BYTES: usize = 2 << 20;

/// The cores that this process may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    pub groups: Vec<CoreGroup>,
}

/// Cores of one speed that share a memory node and a last-level cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoreGroup {
    /// Counted from 0 among the usable nodes. Cores whose own memory is absent or barred have none.
    pub node: Option<usize>,
    /// From 1 to [`Self::FULL_SPEED`].
    pub speed: usize,
    pub cores: usize,
    /// The system's numbers of the cores' hardware threads, where a thread can be bound to them.
    pub cpus: Vec<usize>,
}

impl CoreGroup {
    /// Speeds are this coarse so that a chip's slightly favoured cores count as the others do.
    pub const FULL_SPEED: usize = 4;
}

impl Topology {
    pub fn current() -> &'static Self {
        static CURRENT: LazyLock<Topology> = LazyLock::new(|| {
            #[cfg(target_os = "linux")]
            if let Some(topology) = sysfs::read("/".as_ref()) {
                return topology;
            }
            #[cfg(target_os = "macos")]
            if let [Some(fast), slow] = [0, 1].map(sysctl::cores_at_level) {
                return Topology::of_levels(fast, slow.unwrap_or(0));
            }
            #[cfg(windows)]
            if let Some(topology) = windows::read() {
                return topology;
            }
            Topology::uniform(System::physical_core_count().unwrap_or_else(parallelism))
        });
        &CURRENT
    }

    /// Equal cores on one node, which the system alone assigns.
    pub fn uniform(cores: usize) -> Self {
        Self::of_levels(cores.max(1), 0)
    }

    /// Performance and efficiency cores as macOS reports them. It lets no thread choose its core.
    pub fn of_levels(fast: usize, slow: usize) -> Self {
        let levels = [(fast, CoreGroup::FULL_SPEED), (slow, 1)].into_iter();
        let group = |(cores, speed)| CoreGroup { node: Some(0), speed, cores, cpus: Vec::new() };
        Self { groups: levels.filter(|&(cores, _)| cores > 0).map(group).collect() }
    }

    pub fn cores(&self) -> usize {
        self.groups.iter().map(|group| group.cores).sum()
    }

    /// The cores of the highest speed at hand.
    pub fn fast_cores(&self) -> usize {
        let best = self.groups.iter().map(|group| group.speed).max();
        self.groups.iter().filter(|group| Some(group.speed) == best).map(|group| group.cores).sum()
    }

    pub fn nodes(&self) -> usize {
        self.groups.iter().filter_map(|group| group.node).max().map_or(1, |last| last + 1)
    }

    /// The group of each of `threads` threads. Any first part of the list is a good choice too:
    /// fast cores come before slow ones and those before second hardware threads, and the groups
    /// and nodes take turns, since each has its own share of the memory bandwidth.
    pub fn seats(&self, threads: usize) -> Vec<usize> {
        let mut taken = vec![0; self.groups.len()];
        let mut on_node = vec![0_usize; self.nodes() + 1];
        let slot = |group: &CoreGroup| group.node.map_or(0, |node| node + 1);
        let seat = |_| {
            let order = |&(index, group): &(usize, &CoreGroup)| {
                let (cores, taken) = (group.cores, taken[index]);
                let is_full = taken >= group.cpus.len().max(cores);
                let round = taken / cores;
                (is_full, round, Reverse(group.speed), taken * 1024 / cores, on_node[slot(group)])
            };
            let (index, group) = self.groups.iter().enumerate().min_by_key(order)?;
            taken[index] += 1;
            on_node[slot(group)] += 1;
            Some(index)
        };
        (0..threads).filter_map(seat).collect()
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cores, fast) = (self.cores(), self.fast_cores());
        write!(out, "{cores} {}", if cores == 1 { "core" } else { "cores" })?;
        if fast < cores {
            write!(out, " ({fast} fast, {} slow)", cores - fast)?;
        }
        match self.nodes() {
            1 => Ok(()),
            nodes => write!(out, " on {nodes} NUMA nodes"),
        }
    }
}

/// Which of `nodes` nodes holds the weights at an address; see [`crate::place`].
pub fn node_of(address: usize, nodes: usize) -> usize {
    address / STRIPE_BYTES % nodes
}

/// The machine's host name.
pub fn name() -> String {
    System::host_name().unwrap_or_else(|| "worker".into())
}

/// The processor's model and the operating system, neither of which tells whose machine it is.
pub fn describe_machine() -> String {
    let mut system = System::new();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|name| !name.is_empty());
    let (os, architecture) = (std::env::consts::OS, std::env::consts::ARCH);
    format!("{}, {architecture}, {os}", brand.unwrap_or("an unnamed processor"))
}

/// The hardware threads within the affinity mask and the CPU quota.
pub fn allowed_cpus() -> usize {
    // The standard library counts one processor group of Windows, which has at most 64.
    match Topology::current().groups.iter().map(|group| group.cpus.len()).sum() {
        listed @ 1.. if cfg!(windows) => listed,
        _ => parallelism(),
    }
}

fn parallelism() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The number of physical cores, bounded by the affinity mask and the CPU quota.
pub fn default_threads() -> usize {
    Topology::current().cores().min(allowed_cpus())
}
