//! Memory limits of Linux control groups, v1 and v2.
//!
//! A limit may sit on any ancestor of the process's group, and a container sees its own group
//! at the mount's root, so every level that exists is consulted.

use std::fs::read_to_string;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub total: u64,
    /// The limit less what the group uses, with reclaimable page cache counted as free.
    pub available: u64,
}

/// The file names that one version of control groups uses.
struct Version {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    reclaimable: [&'static str; 2],
}

const V1: Version = Version {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_active_file", "total_inactive_file"],
};

const V2: Version = Version {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: ["active_file", "inactive_file"],
};

/// The tightest limit on this process in the file tree under `root`.
pub fn memory_limit(root: &Path) -> Option<Limit> {
    let membership = read_to_string(root.join("proc/self/cgroup")).ok()?;
    membership
        .lines()
        .filter_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            let version = match controllers {
                "" => &V2,
                list if list.split(',').any(|name| name == "memory") => &V1,
                _ => return None,
            };
            Some((version, Path::new(group.trim_start_matches('/'))))
        })
        .flat_map(|(version, group)| {
            let mount = root.join(version.mount);
            group.ancestors().filter_map(move |level| version.read(&mount.join(level)))
        })
        .reduce(|a, b| Limit {
            total: a.total.min(b.total),
            available: a.available.min(b.available),
        })
}

impl Version {
    fn read(&self, group: &Path) -> Option<Limit> {
        let number = |name: &str| read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
        let total = self.limits.iter().filter_map(|name| number(name)).min()?;
        let reclaimable: u64 = read_to_string(group.join("memory.stat"))
            .unwrap_or_default()
            .lines()
            .filter_map(|line| line.split_once(' '))
            .filter(|(key, _)| self.reclaimable.contains(key))
            .filter_map(|(_, value)| value.parse::<u64>().ok())
            .sum();
        let used = number(self.usage).unwrap_or(0).saturating_sub(reclaimable);
        Some(Limit { total, available: total.saturating_sub(used) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree;

    #[test]
    fn v2_takes_the_tightest_ancestor_and_frees_page_cache() {
        let root = tree(&[
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.current", "900\n"),
            ("sys/fs/cgroup/pod/memory.stat", "file 750\nactive_file 200\ninactive_file 500\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/app/memory.high", "950\n"),
            ("sys/fs/cgroup/pod/app/memory.current", "10\n"),
        ]);
        assert_eq!(memory_limit(root.path()), Some(Limit { total: 950, available: 800 }));
    }

    #[test]
    fn v1_in_a_container_finds_its_group_at_the_mount() {
        let root = tree(&[
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "450\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "400\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 380\n"),
        ]);
        assert_eq!(memory_limit(root.path()), Some(Limit { total: 450, available: 430 }));
    }

    #[test]
    fn an_unlimited_group_sets_no_limit() {
        let root = tree(&[("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")]);
        assert_eq!(memory_limit(root.path()), None);
    }
}
