//! The machine's name, cores and memory nodes.

use std::sync::LazyLock;

use sysinfo::System;

/// The machine's host name.
pub fn name() -> String {
    System::host_name().unwrap_or_else(|| "worker".into())
}

/// The number of physical cores, bounded by the affinity mask and the CPU quota.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    #[cfg(target_os = "linux")]
    if let Some(cores) = sysfs::allowed_cores("/".as_ref()) {
        return cores.clamp(1, allowed);
    }
    System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// The memory nodes that this process may use, or none where the system does not say.
pub fn numa_nodes() -> &'static [usize] {
    static NODES: LazyLock<Vec<usize>> = LazyLock::new(|| {
        #[cfg(target_os = "linux")]
        if let Some(nodes) = sysfs::allowed_nodes("/".as_ref()) {
            return nodes;
        }
        Vec::new()
    });
    &NODES
}

#[cfg(target_os = "linux")]
mod sysfs {
    use std::collections::BTreeSet;
    use std::fs::read_to_string;
    use std::path::Path;

    /// Counts the distinct cores among the CPUs of the affinity mask.
    pub fn allowed_cores(root: &Path) -> Option<usize> {
        let online = read_list(&root.join("sys/devices/system/cpu/online"))?;
        let cores: Option<BTreeSet<_>> = status_list(root, "Cpus_allowed_list:")?
            .into_iter()
            .filter(|cpu| online.contains(cpu))
            .map(|cpu| format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
            .map(|siblings| read_list(&root.join(siblings)))
            .collect();
        Some(cores?.len()).filter(|&count| count > 0)
    }

    /// Lists the nodes with both memory and CPUs. Others are slow expanders or accelerator memory.
    pub fn allowed_nodes(root: &Path) -> Option<Vec<usize>> {
        let mut nodes = read_list(&root.join("sys/devices/system/node/has_memory"))?;
        let with_cpus = read_list(&root.join("sys/devices/system/node/has_cpu"));
        for required in [with_cpus, status_list(root, "Mems_allowed_list:")].iter().flatten() {
            nodes.retain(|node| required.contains(node));
        }
        Some(nodes)
    }

    fn status_list(root: &Path, key: &str) -> Option<Vec<usize>> {
        let status = read_to_string(root.join("proc/self/status")).ok()?;
        parse_list(status.lines().find_map(|line| line.strip_prefix(key))?)
    }

    fn read_list(path: &Path) -> Option<Vec<usize>> {
        parse_list(&read_to_string(path).ok()?)
    }

    /// Parses the kernel's list form, such as `0-3,8`.
    fn parse_list(text: &str) -> Option<Vec<usize>> {
        let mut members = Vec::new();
        for run in text.trim().split(',') {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            members.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
        }
        Some(members)
    }

    #[cfg(test)]
    mod tests {
        use super::*;
        use crate::tree;

        #[test]
        fn hyperthreads_of_one_core_count_once() {
            let root = tree(&[
                ("proc/self/status", "Name:\tcoli\nCpus_allowed_list:\t0-1,4,8-63\n"),
                ("sys/devices/system/cpu/online", "0-7\n"),
                ("sys/devices/system/cpu/cpu0/topology/thread_siblings_list", "0,4\n"),
                ("sys/devices/system/cpu/cpu1/topology/thread_siblings_list", "1,5\n"),
                ("sys/devices/system/cpu/cpu4/topology/thread_siblings_list", "0,4\n"),
            ]);
            assert_eq!(allowed_cores(root.path()), Some(2));
        }

        #[test]
        fn nodes_need_memory_cpus_and_permission() {
            let root = tree(&[
                ("proc/self/status", "Mems_allowed_list:\t1-7\n"),
                ("sys/devices/system/node/has_memory", "0-1,3-4\n"),
                ("sys/devices/system/node/has_cpu", "0-3\n"),
            ]);
            assert_eq!(allowed_nodes(root.path()), Some(vec![1, 3]));
        }

        #[test]
        fn a_missing_or_garbled_tree_says_nothing() {
            let root = tree(&[("sys/devices/system/node/has_memory", "0-x\n")]);
            assert_eq!((allowed_cores(root.path()), allowed_nodes(root.path())), (None, None));
        }
    }
}
