//! How much memory there is, how much this process holds, and where its pages go.

use std::mem::MaybeUninit;

use sysinfo::{MemoryRefreshKind, Pid, ProcessRefreshKind, ProcessesToUpdate, System};

#[cfg(target_os = "linux")]
const HUGE_PAGE: usize = 2 << 20;
/// `malloc` maps a block of this size on its own. It allows no higher limit.
#[cfg(target_os = "linux")]
const OWN_MAPPING_BYTES: usize = 32 << 20;

/// Bytes that this process could still take without swapping or passing a cgroup limit.
pub fn available_memory() -> u64 {
    system_memory().available
}

/// The machine's memory, or the cgroup limit if that is lower.
pub fn total_memory() -> u64 {
    system_memory().total
}

struct SystemMemory {
    total: u64,
    available: u64,
}

fn system_memory() -> SystemMemory {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let total = system.total_memory();
    // On macOS the library's own figure includes the pages that other programs are using. What is
    // not used, as Activity Monitor counts, is free or holds cached files.
    let available = match cfg!(target_vendor = "apple") {
        true => total.saturating_sub(system.used_memory()),
        false => system.available_memory(),
    };
    #[cfg(target_os = "linux")]
    if let Some(limit) = super::cgroup::memory_limit("/".as_ref()) {
        return SystemMemory {
            total: total.min(limit.total),
            available: available.min(limit.available),
        };
    }
    SystemMemory { total, available }
}

/// The resident size of this process now.
pub fn rss_bytes() -> u64 {
    let pid = Pid::from_u32(std::process::id());
    let mut system = System::new();
    let memory_only = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory_only);
    system.process(pid).map_or(0, |process| process.memory())
}

/// The largest resident size that this process has had.
#[cfg(target_os = "linux")]
pub fn peak_rss_bytes() -> u64 {
    // The figure of `getrusage` would start at the size of the parent that forked this process.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = field.and_then(|text| text.split_whitespace().next()?.parse::<u64>().ok());
    kib.unwrap_or(0) * 1024
}

/// The largest resident size that this process has had.
#[cfg(all(unix, not(target_os = "linux")))]
pub fn peak_rss_bytes() -> u64 {
    // SAFETY: `rusage` is plain integers, and the call writes only into it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    usage.ru_maxrss as u64 * if cfg!(target_vendor = "apple") { 1 } else { 1024 }
}

/// The largest resident size that this process has had.
#[cfg(windows)]
pub fn peak_rss_bytes() -> u64 {
    use windows_sys::Win32::System::ProcessStatus::{
        K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS,
    };
    use windows_sys::Win32::System::Threading::GetCurrentProcess;
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let size = size_of_val(&counters) as u32;
    // SAFETY: the call writes at most `size` bytes into `counters`.
    unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size) };
    counters.PeakWorkingSetSize as u64
}

/// Asks for huge pages for a page-aligned range that has not been touched yet, and that each stay on
/// the node where it is first written.
pub fn prepare_resident(bytes: &mut [u8]) {
    #[cfg(target_os = "linux")]
    {
        const MPOL_LOCAL: libc::c_long = 4;
        let (start, len) = (bytes.as_mut_ptr().cast::<libc::c_void>(), bytes.len());
        if len < HUGE_PAGE {
            return;
        }
        // SAFETY: the range is ours, and this advice leaves its contents alone.
        unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
        if crate::Topology::current().nodes() > 1 {
            // NUMA balancing passes over a range that has a policy, and would else keep faulting it.
            // SAFETY: the range is ours, and no mask is read. A refusal changes nothing.
            unsafe { libc::syscall(libc::SYS_mbind, start, len, MPOL_LOCAL, 0_usize, 0_usize, 0) };
        }
    }
    #[cfg(not(target_os = "linux"))]
    let _ = bytes;
}

/// Asks for huge pages for a new vector that is about to be filled whole, if it is large enough to
/// be a mapping of its own. Its pages are then quick to fault in, and quick for one thread to free.
pub fn prepare_scratch<T>(room: &mut [MaybeUninit<T>]) {
    #[cfg(target_os = "linux")]
    if size_of_val(room) >= OWN_MAPPING_BYTES {
        let start = room.as_mut_ptr().cast::<u8>();
        let skip = start.addr().wrapping_neg() % HUGE_PAGE;
        let len = (size_of_val(room) - skip) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies within `room`, and this advice leaves its contents alone.
        unsafe { libc::madvise(start.add(skip).cast(), len, libc::MADV_HUGEPAGE) };
    }
    #[cfg(not(target_os = "linux"))]
    let _ = room;
}

/// Where long-lived blocks of the heap fill one huge page's range after another, the block that
/// reaches a range's end has the kernel make a huge page of it. The rest of the heap keeps small
/// pages, which go back to the system one by one.
pub fn collapse_heap_behind(block: &[u8]) {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if block.as_ptr().addr() % HUGE_PAGE + block.len() >= HUGE_PAGE {
        let start = block.as_ptr().wrapping_sub(block.as_ptr().addr() % HUGE_PAGE);
        // SAFETY: this advice leaves all contents alone. A kernel that lacks it refuses it, as any
        // does if a part of the range is not mapped.
        unsafe { libc::madvise(start.cast_mut().cast(), HUGE_PAGE, libc::MADV_COLLAPSE) };
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    let _ = block;
}

/// Makes `malloc` reuse freed scratch instead of unmapping it and faulting it in again at the
/// next layer, in few enough arenas that what it keeps stays small. Call it first in `main`.
pub fn tune_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, value) in [
        (libc::M_MMAP_THRESHOLD, OWN_MAPPING_BYTES as libc::c_int),
        (libc::M_TRIM_THRESHOLD, 64 << 20),
        (libc::M_ARENA_MAX, 4),
    ] {
        // SAFETY: `mallopt` takes the allocator's lock and only changes its parameters.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Returns freed heap pages to the system, after loading or a long prompt.
pub fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` touches only memory that is already free.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn touched_memory_is_counted_and_keeps_its_contents() {
        let mut bytes = memmap2::MmapMut::map_anon(32 << 20).unwrap();
        bytes.fill(7);
        prepare_resident(&mut bytes);
        assert_eq!(bytes[5 << 20], 7);
        assert!(rss_bytes() >= 32 << 20 && peak_rss_bytes() >= 32 << 20);
        assert!((1..=total_memory()).contains(&available_memory()));
    }
}
