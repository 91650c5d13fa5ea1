//! Reading the topology from Windows, which numbers its CPUs within groups of at most 64.
//!
//! Here a CPU's number is 64 times its processor group, plus its place in that group.

use std::collections::BTreeMap;

use super::grouping::{EFFICIENCY_SPEED, Kind, Members, cache_among, topology_of};
use super::{CoreGroup, Topology};

const GROUP_CPUS: usize = 64;
const AFFINITY_BYTES: usize = 16;

/// The values of `LOGICAL_PROCESSOR_RELATIONSHIP` that matter here.
const CORE: u32 = 0;
const NODE: u32 = 1;
const CACHE: u32 = 2;

/// A `SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX`. Its length varies, so it is read as bytes.
struct Record {
    relation: u32,
    /// A core's efficiency class, which is higher for faster cores, or a cache's level.
    grade: u8,
    cpus: Vec<usize>,
}

/// The cores in the affinity mask of the process.
#[cfg(windows)]
pub(super) fn read() -> Option<Topology> {
    use windows_sys::Win32::System::SystemInformation::{
        GROUP_AFFINITY, GetLogicalProcessorInformationEx, RelationAll,
    };
    use windows_sys::Win32::System::Threading::{
        GetCurrentProcess, GetCurrentThread, GetProcessAffinityMask, GetThreadGroupAffinity,
    };

    let mut len = 0;
    // SAFETY: without a buffer, the call only writes the length that it needs.
    unsafe { GetLogicalProcessorInformationEx(RelationAll, std::ptr::null_mut(), &mut len) };
    let mut listing = crate::Buffer::zeroed(len as usize).ok()?;
    let (mut own, mut all, mut home) = (0, 0, GROUP_AFFINITY::default());
    // SAFETY: the buffer is aligned and has `len` bytes. Each call writes only into its arguments.
    let is_known = unsafe {
        GetLogicalProcessorInformationEx(RelationAll, listing.as_mut_ptr().cast(), &mut len) != 0
            && GetProcessAffinityMask(GetCurrentProcess(), &mut own, &mut all) != 0
            && GetThreadGroupAffinity(GetCurrentThread(), &mut home) != 0
    };
    // These masks are of one group. A process that nobody has confined may use the others too.
    let allowed = (own != all).then(|| cpus_of(home.Group, own as u64).collect::<Vec<_>>());
    is_known.then(|| parse(&listing[..len as usize], allowed.as_deref()))?
}

/// Each processor group that some of `cpus` are in, with their mask.
pub(crate) fn masks(cpus: &[usize]) -> Vec<(u16, u64)> {
    let mut masks = BTreeMap::<u16, u64>::new();
    for cpu in cpus {
        *masks.entry((cpu / GROUP_CPUS) as u16).or_default() |= 1 << (cpu % GROUP_CPUS);
    }
    masks.into_iter().collect()
}

fn cpus_of(group: u16, mask: u64) -> impl Iterator<Item = usize> {
    let places = (0..GROUP_CPUS).filter(move |place| mask >> place & 1 == 1);
    places.map(move |place| usize::from(group) * GROUP_CPUS + place)
}

fn parse(listing: &[u8], allowed: Option<&[usize]>) -> Option<Topology> {
    let records = records(listing)?;
    let all = |relation| records.iter().filter(move |record| record.relation == relation);
    let is_allowed = |cpu: &usize| allowed.is_none_or(|allowed| allowed.contains(cpu));
    let nodes: Vec<_> = all(NODE).filter(|node| node.cpus.iter().any(is_allowed)).collect();
    let fastest = all(CORE).map(|core| core.grade).max()?;

    let mut kinds = BTreeMap::<Kind, Members>::new();
    for core in all(CORE) {
        for &cpu in core.cpus.iter().filter(|cpu| is_allowed(cpu)) {
            let cache = all(CACHE).find(|cache| cache.grade == 3 && cache.cpus.contains(&cpu));
            let kind = Kind {
                node: nodes.iter().position(|node| node.cpus.contains(&cpu)),
                cache: cache.and_then(|cache| cache_among(&cache.cpus)),
                speed: if core.grade == fastest { CoreGroup::FULL_SPEED } else { EFFICIENCY_SPEED },
                processor_group: cpu / GROUP_CPUS,
            };
            let members = kinds.entry(kind).or_default();
            members.cores.insert(core.cpus[0]);
            members.cpus.push(cpu);
        }
    }
    topology_of(kinds)
}

fn records(mut listing: &[u8]) -> Option<Vec<Record>> {
    let mut records = Vec::new();
    while !listing.is_empty() {
        let relation = u32::from_le_bytes(field(listing, 0)?);
        let len = u32::from_le_bytes(field(listing, 4)?);
        let (record, rest) = listing.split_at_checked(len as usize)?;
        let body = record.get(8..)?;
        listing = rest;
        let (grade_at, count_at) = match relation {
            CORE | NODE => (1, 22),
            CACHE => (0, 30),
            _ => continue,
        };
        // Older versions of Windows give a node or a cache one mask, and leave its count at 0.
        let count = u16::from_le_bytes(field(body, count_at)?).max(1);
        let mut cpus = Vec::new();
        for at in (count_at + 2..).step_by(AFFINITY_BYTES).take(count.into()) {
            let (mask, group) = (field(body, at)?, field(body, at + 8)?);
            cpus.extend(cpus_of(u16::from_le_bytes(group), u64::from_le_bytes(mask)));
        }
        records.push(Record { relation, grade: body[grade_at], cpus });
    }
    Some(records)
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// A record as `winnt.h` lays it out: `head` is what precedes the count of masks.
    fn record(relation: u32, head: &[u8], cpus: Range<usize>) -> Vec<u8> {
        let masks = masks(&cpus.collect::<Vec<_>>());
        let mut body = [head, &(masks.len() as u16).to_le_bytes()].concat();
        for (group, mask) in masks {
            body.extend([&mask.to_le_bytes()[..], &group.to_le_bytes(), &[0; 6]].concat());
        }
        [&relation.to_le_bytes()[..], &(body.len() as u32 + 8).to_le_bytes(), &body].concat()
    }

    fn cores(class: u8, threads: usize, cpus: Range<usize>) -> Vec<u8> {
        let head = [&[u8::from(threads > 1), class][..], &[0; 20]].concat();
        cpus.step_by(threads).flat_map(|cpu| record(CORE, &head, cpu..cpu + threads)).collect()
    }

    fn cache(level: u8, cpus: Range<usize>) -> Vec<u8> {
        record(CACHE, &[&[level][..], &[0; 29]].concat(), cpus)
    }

    fn node(cpus: Range<usize>) -> Vec<u8> {
        record(NODE, &[0; 22], cpus)
    }

    #[test]
    fn two_sockets_of_128_threads_fill_four_processor_groups() {
        let package = record(3, &[0; 22], 0..128);
        let caches = [cache(2, 0..8), cache(3, 0..128), cache(3, 128..256)].concat();
        let listing = [package, cores(0, 2, 0..256), caches, node(0..128), node(128..256)].concat();
        let topology = parse(&listing, None).unwrap();
        assert_eq!(topology.to_string(), "128 cores on 2 NUMA nodes");
        let bound: Vec<_> = topology.groups.iter().map(|group| masks(&group.cpus)).collect();
        assert_eq!(bound, [0, 1, 2, 3].map(|group| [(group, u64::MAX)]));

        let confined = parse(&listing, Some(&[130, 131, 133])).unwrap();
        let only = CoreGroup { node: Some(0), speed: 4, cores: 2, cpus: vec![130, 131, 133] };
        assert_eq!(confined.groups, [only]);
        assert_eq!(parse(&listing[..listing.len() - 1], None), None);
    }

    #[test]
    fn the_higher_efficiency_class_is_the_faster() {
        let listing = [cores(1, 2, 0..16), cores(0, 1, 16..32), cache(3, 0..32), node(0..32)];
        let topology = parse(&listing.concat(), None).unwrap();
        assert_eq!(topology.to_string(), "24 cores (8 fast, 16 slow)");
    }

    #[cfg(windows)]
    #[test]
    fn the_system_lists_its_cpus_with_their_nodes() {
        let groups = read().unwrap().groups;
        assert!(groups.iter().all(|group| group.node.is_some() && group.cpus.len() >= group.cores));
    }
}
