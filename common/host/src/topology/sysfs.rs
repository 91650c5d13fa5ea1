//! Reading the topology from Linux's `/sys` and `/proc`.

use std::collections::BTreeMap;
use std::fs::read_to_string;
use std::path::Path;

use super::grouping::{EFFICIENCY_SPEED, Kind, Members, cache_among, topology_of};
use super::{CoreGroup, Topology};

const CPUS: &str = "sys/devices/system/cpu";
const NODES: &str = "sys/devices/system/node";

/// The cores in the affinity mask of the process, from the file tree under `root`.
pub fn read(root: &Path) -> Option<Topology> {
    let online = read_list(&root.join(CPUS).join("online"))?;
    let mut allowed = status_list(root, "Cpus_allowed_list:")?;
    allowed.retain(|cpu| online.contains(cpu));
    let file = |cpu: usize, name: &str| root.join(CPUS).join(format!("cpu{cpu}/{name}"));
    let capacity = |cpu| read_to_string(file(cpu, "cpu_capacity")).ok()?.trim().parse().ok();
    let highest: Option<usize> = online.iter().filter_map(|&cpu| capacity(cpu)).max();
    let atoms = read_list(&root.join("sys/devices/cpu_atom/cpus")).unwrap_or_default();
    let nodes = usable_nodes(root, &allowed).unwrap_or_else(|| vec![allowed.clone()]);

    let mut kinds = BTreeMap::<Kind, Members>::new();
    for &cpu in &allowed {
        let rated = capacity(cpu).zip(highest.filter(|&highest| highest > 0));
        let speed = rated.map_or(CoreGroup::FULL_SPEED, |(own, highest): (usize, usize)| {
            (own as f64 / highest as f64 * CoreGroup::FULL_SPEED as f64).round().max(1.0) as usize
        });
        let sharers = read_list(&file(cpu, "cache/index3/shared_cpu_list"));
        let kind = Kind {
            node: nodes.iter().position(|cpus| cpus.contains(&cpu)),
            cache: sharers.and_then(|cpus| cache_among(&cpus)),
            speed: if atoms.contains(&cpu) { speed.min(EFFICIENCY_SPEED) } else { speed },
            processor_group: 0,
        };
        let members = kinds.entry(kind).or_default();
        members.cores.insert(*read_list(&file(cpu, "topology/thread_siblings_list"))?.first()?);
        members.cpus.push(cpu);
    }
    topology_of(kinds)
}

/// The CPUs of each node that has memory and CPUs which the process may use. Other nodes are slow
/// expanders, accelerator memory or outside the cpuset.
fn usable_nodes(root: &Path, allowed: &[usize]) -> Option<Vec<Vec<usize>>> {
    let mut nodes = read_list(&root.join(NODES).join("has_memory"))?;
    if let Some(permitted) = status_list(root, "Mems_allowed_list:") {
        nodes.retain(|node| permitted.contains(node));
    }
    let cpus = |node| read_list(&root.join(NODES).join(format!("node{node}/cpulist")));
    let nodes = nodes.into_iter().filter_map(cpus);
    let nodes: Vec<_> = nodes.filter(|own| own.iter().any(|cpu| allowed.contains(cpu))).collect();
    (!nodes.is_empty()).then_some(nodes)
}

fn status_list(root: &Path, key: &str) -> Option<Vec<usize>> {
    let status = read_to_string(root.join("proc/self/status")).ok()?;
    parse_list(status.lines().find_map(|line| line.strip_prefix(key))?)
}

fn read_list(path: &Path) -> Option<Vec<usize>> {
    parse_list(&read_to_string(path).ok()?)
}

/// Parses the kernel's list form, such as `0-3,8`. Some kernels end it with a NUL.
pub(super) fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut members = Vec::new();
    for run in text.trim_end_matches('\0').trim().split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        members.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(members)
}
