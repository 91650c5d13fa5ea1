//! Layouts of well-known machines, numbered as Linux numbers them.

use super::*;
use crate::tree;

#[derive(Default)]
struct Machine {
    /// Each core's hardware threads.
    cores: Vec<String>,
    caches: Vec<String>,
    nodes: Vec<String>,
    other_files: Vec<(String, String)>,
}

impl Machine {
    /// Second hardware threads are numbered after all first ones.
    fn server(cores: usize, per_cache: usize, per_node: usize) -> Self {
        let runs = |size: usize| {
            let run =
                |at| format!("{at}-{},{}-{}", at + size - 1, cores + at, cores + at + size - 1);
            (0..cores).step_by(size).map(run).collect()
        };
        Self { cores: runs(1), caches: runs(per_cache), nodes: runs(per_node), ..Self::default() }
    }

    /// Two EPYC 7763, each with eight dies of eight cores.
    fn epyc() -> Self {
        Self::server(128, 8, 64)
    }

    /// One Xeon 8480+ in four sub-NUMA clusters, which share one cache.
    fn xeon() -> Self {
        Self::server(56, 56, 14)
    }

    /// A Core i9-13900K, with eight performance cores of two threads and sixteen efficiency cores.
    fn raptor_lake() -> Self {
        let fast = (0..8).map(|core| format!("{}-{}", 2 * core, 2 * core + 1));
        let cores = fast.chain((16..32).map(|cpu| cpu.to_string())).collect();
        let other_files = vec![("sys/devices/cpu_atom/cpus".into(), "16-31".into())];
        Self { cores, caches: vec!["0-31".into()], nodes: vec!["0-31".into()], other_files }
    }

    /// An M1 Max under Linux, with two efficiency cores before eight performance cores.
    fn m1_max() -> Self {
        let capacity = |cpu| {
            let rating = if cpu < 2 { "485" } else { "1024" };
            (format!("sys/devices/system/cpu/cpu{cpu}/cpu_capacity"), rating.to_owned())
        };
        let cores = (0..10).map(|cpu| cpu.to_string()).collect();
        Self { cores, other_files: (0..10).map(capacity).collect(), ..Self::default() }
    }

    fn within(&self, cpus: &str, memory: &str) -> Topology {
        let mut files = self.other_files.clone();
        let mut add = |name: String, text: &str| files.push((name, format!("{text}\n")));
        let status = format!("Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{memory}");
        add("proc/self/status".into(), &status);
        add("sys/devices/system/cpu/online".into(), &self.cores.join(","));
        let lists = [
            (&self.cores, "topology/thread_siblings_list"),
            (&self.caches, "cache/index3/shared_cpu_list"),
        ];
        for (lists, name) in lists {
            for list in lists {
                for cpu in sysfs::parse_list(list).unwrap() {
                    add(format!("sys/devices/system/cpu/cpu{cpu}/{name}"), list);
                }
            }
        }
        // The last node is a memory expander.
        add("sys/devices/system/node/has_memory".into(), &format!("0-{}", self.nodes.len()));
        for (node, list) in self.nodes.iter().map(String::as_str).chain([""]).enumerate() {
            add(format!("sys/devices/system/node/node{node}/cpulist"), list);
        }
        let files: Vec<_> = files.iter().map(|(name, text)| (&name[..], &text[..])).collect();
        sysfs::read(tree(&files).path()).unwrap()
    }

    fn whole(&self) -> Topology {
        self.within("0-1023", "0-63")
    }
}

/// How many of the first `threads` threads each group gets.
fn seated(topology: &Topology, threads: usize) -> Vec<usize> {
    let seats = topology.seats(threads);
    let count = |group| seats.iter().filter(|&&seat| seat == group).count();
    (0..topology.groups.len()).map(count).collect()
}

#[test]
fn two_epyc_sockets_take_turns_and_so_do_their_dies() {
    let topology = Machine::epyc().whole();
    assert_eq!(topology.to_string(), "128 cores on 2 NUMA nodes");
    let cpus = (72..80).chain(200..208).collect();
    assert_eq!(topology.groups[9], CoreGroup { node: Some(1), speed: 4, cores: 8, cpus });
    assert_eq!(topology.seats(4), [0, 8, 1, 9]);
    assert_eq!(
        [32, 128, 256].map(|threads| seated(&topology, threads)),
        [[2; 16], [8; 16], [16; 16]]
    );
}

#[test]
fn a_cpuset_in_an_epyc_keeps_only_its_cores_and_nodes() {
    let second_socket = Machine::epyc().within("64-75,192-203", "0-1");
    assert_eq!(
        (second_socket.to_string(), seated(&second_socket, 6)),
        ("12 cores".into(), vec![4, 2])
    );
    let barred_memory = Machine::epyc().within("60-67", "1");
    assert_eq!(
        Vec::from_iter(barred_memory.groups.iter().map(|group| group.node)),
        [None, Some(0)]
    );
}

#[test]
fn sub_numa_clusters_are_nodes_though_they_share_a_cache() {
    let topology = Machine::xeon().whole();
    assert_eq!(topology.to_string(), "56 cores on 4 NUMA nodes");
    assert_eq!(seated(&topology, 28), [7; 4]);
    let cpuset = Machine::xeon().within("21-41", "0-3");
    assert_eq!(
        (cpuset.to_string(), seated(&cpuset, 9)),
        ("21 cores on 2 NUMA nodes".into(), vec![3, 6])
    );
}

#[test]
fn an_intel_hybrid_fills_its_fast_cores_and_then_its_slow_ones() {
    let topology = Machine::raptor_lake().whole();
    assert_eq!(topology.to_string(), "24 cores (8 fast, 16 slow)");
    assert_eq!(Vec::from_iter(topology.groups.iter().map(|group| group.speed)), [2, 4]);
    assert_eq!([8, 24, 32].map(|threads| seated(&topology, threads)), [[0, 8], [16, 8], [16, 16]]);
    assert_eq!(Machine::raptor_lake().within("13-19", "0").to_string(), "6 cores (2 fast, 4 slow)");
    assert_eq!(Machine::raptor_lake().within("16-23", "0").to_string(), "8 cores");
}

#[test]
fn an_apple_chip_is_hybrid_under_either_system() {
    for topology in [Machine::m1_max().whole(), Topology::of_levels(8, 2)] {
        assert_eq!(topology.to_string(), "10 cores (8 fast, 2 slow)");
        let speeds = topology.seats(10).into_iter().map(|group| topology.groups[group].speed);
        assert_eq!(speeds.take_while(|&speed| speed == CoreGroup::FULL_SPEED).count(), 8);
    }
    assert_eq!(Machine::m1_max().within("1-3", "0").to_string(), "3 cores (2 fast, 1 slow)");
}

#[test]
fn a_virtual_machine_with_a_cache_for_each_core_is_one_group() {
    assert_eq!(Machine::server(16, 1, 16).whole().groups.len(), 1);
}

#[test]
fn a_missing_or_garbled_tree_says_nothing() {
    assert_eq!(sysfs::read(tree(&[("sys/devices/system/cpu/online", "0-x\n")]).path()), None);
}

#[test]
fn a_list_may_end_with_a_nul() {
    assert_eq!(sysfs::parse_list("0-2,8\n\0"), Some(vec![0, 1, 2, 8]));
}
