//! Putting threads on cores, and weights on memory nodes.

use std::time::Duration;

use crate::topology::{STRIPE_BYTES, Topology, node_of};

/// No system's pages are smaller.
const PAGE_BYTES: usize = 4096;

/// Keeps the calling thread on these CPUs. If the system refuses, the thread stays free to move.
/// macOS binds no thread, and is asked to prefer its performance cores for this one.
pub fn bind_thread(cpus: &[usize]) {
    #[cfg(target_os = "linux")]
    if let Some(last) = cpus.iter().max() {
        const WORD: usize = libc::c_ulong::BITS as usize;
        let mut mask = vec![0 as libc::c_ulong; last / WORD + 1];
        cpus.iter().for_each(|cpu| mask[cpu / WORD] |= 1 << (cpu % WORD));
        // SAFETY: the call reads only the given bytes of `mask`.
        unsafe {
            libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&mask[..]), mask.as_ptr())
        };
    }
    #[cfg(windows)]
    if !cpus.is_empty() {
        use std::sync::atomic::{AtomicUsize, Ordering};

        use windows_sys::Win32::System::SystemInformation::GROUP_AFFINITY;
        use windows_sys::Win32::System::Threading::{GetCurrentThread, SetThreadGroupAffinity};

        // A thread can be bound within one processor group only, so threads take the groups in turn.
        static TURN: AtomicUsize = AtomicUsize::new(0);
        let masks = crate::topology::windows::masks(cpus);
        let (group, mask) = masks[TURN.fetch_add(1, Ordering::Relaxed) % masks.len()];
        let affinity = GROUP_AFFINITY { Mask: mask as usize, Group: group, Reserved: [0; 3] };
        // SAFETY: the call only reads `affinity`.
        unsafe { SetThreadGroupAffinity(GetCurrentThread(), &affinity, std::ptr::null_mut()) };
    }
    #[cfg(target_vendor = "apple")]
    {
        let _ = cpus;
        // SAFETY: the call takes no pointer, and a refusal changes nothing.
        unsafe {
            libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_USER_INITIATED, 0)
        };
    }
}

/// How long the calling thread has had a core, where the system counts that finely.
pub fn thread_time() -> Option<Duration> {
    #[cfg(unix)]
    {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes only into `time`.
        let status = unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
        (status == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }
    #[cfg(not(unix))]
    None
}

/// Gives memory that has not been touched yet to the nodes that [`node_of`] names. The thread pool
/// then runs each task on the node that holds its weights.
///
/// A page lands on the node of the thread that first writes it, so this thread visits each node.
/// `mbind` would need a mapping for each stripe, and container profiles deny it.
pub fn place(untouched: &mut [u8]) {
    place_with(Topology::current(), untouched, bind_thread, |byte| *byte = 0);
}

fn place_with(
    topology: &Topology,
    bytes: &mut [u8],
    mut bind: impl FnMut(&[usize]),
    mut touch: impl FnMut(&mut u8),
) {
    let nodes = topology.nodes();
    if nodes == 1 || bytes.is_empty() {
        return;
    }
    let cpus = |node: Option<usize>| -> Vec<usize> {
        let groups = topology.groups.iter().filter(|group| node.is_none() || group.node == node);
        groups.flat_map(|group| &group.cpus).copied().collect()
    };
    let start = bytes.as_ptr().addr();
    let end = start + bytes.len();
    let stripes = (start / STRIPE_BYTES * STRIPE_BYTES..end).step_by(STRIPE_BYTES);
    for first in stripes.take(nodes) {
        bind(&cpus(Some(node_of(first, nodes))));
        for stripe in (first..end).step_by(nodes * STRIPE_BYTES) {
            let own = stripe.max(start / PAGE_BYTES * PAGE_BYTES)..end.min(stripe + STRIPE_BYTES);
            own.step_by(PAGE_BYTES).for_each(|page| touch(&mut bytes[page.saturating_sub(start)]));
        }
    }
    bind(&cpus(None));
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::BTreeSet;

    use super::*;
    use crate::CoreGroup;

    #[test]
    fn every_page_is_first_touched_from_its_own_node() {
        let group =
            |node| CoreGroup { node: Some(node), speed: 4, cores: 1, cpus: vec![10 + node] };
        let topology = Topology { groups: (0..3).map(group).collect() };
        let mut memory = vec![0; 16 << 20];
        for range in [100..101, 4000..9000, 12_345..15 << 20] {
            let (bound, mut touched) = (RefCell::new(Vec::new()), BTreeSet::new());
            let bytes = &mut memory[range];
            let pages = bytes.as_ptr_range();
            let pages = pages.start.addr() / PAGE_BYTES..pages.end.addr().div_ceil(PAGE_BYTES);
            let touch = |byte: &mut u8| {
                let address = std::ptr::from_mut(byte).addr();
                assert_eq!(*bound.borrow(), [10 + (address >> 21) % 3]);
                assert!(touched.insert(address / PAGE_BYTES));
            };
            place_with(&topology, bytes, |cpus| *bound.borrow_mut() = cpus.to_vec(), touch);
            assert_eq!((touched, bound.into_inner()), (pages.collect(), vec![10, 11, 12]));
        }
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_bound_thread_has_one_cpu_and_absent_cpus_change_nothing() {
        let cpu = Topology::current().groups[0].cpus.first().copied();
        let Some(cpu) = cpu else { return };
        let counts = std::thread::spawn(move || {
            [[cpu], [100_000]].map(|cpus| {
                bind_thread(&cpus);
                crate::allowed_cpus()
            })
        });
        assert_eq!(counts.join().unwrap(), [1, 1]);
    }
}
