//! The only home of operating-system calls: limits, memory placement and positioned file I/O.
//!
//! Linux, macOS and Windows each have a counterpart of every function. Advice that a system
//! does not take (huge pages, NUMA, allocator settings) is a no-op there.

#![allow(unsafe_code)]

mod buffer;
#[cfg(target_os = "linux")]
mod cgroup;
mod files;
pub mod json;
mod memory;
mod pages;
pub mod progress;
mod topology;
pub mod trace;

pub use buffer::Buffer;
pub use files::{
    DIRECT_ALIGN, default_state_dir, drop_cached, free_space, open_direct, read_at_least,
    read_exact_at, read_uncached, write_all_at, write_atomic,
};
pub use memory::{
    available_memory, peak_rss_bytes, prepare_resident, release_free_memory, rss_bytes,
    total_memory, tune_allocator,
};
pub use pages::Pages;
pub use topology::{default_threads, name, numa_nodes};
