//! What every crate needs of the machine: files, memory, cores, progress and tracing.
//!
//! This is the only home of operating-system calls, and it knows nothing of models. Every function
//! works on Linux, macOS and Windows. Advice that a system does not take (huge pages, NUMA,
//! allocator settings) does nothing there.

mod buffer;
#[cfg(target_os = "linux")]
mod cgroup;
#[allow(unsafe_code)]
mod console;
#[cfg_attr(unix, allow(unsafe_code))]
mod exit;
mod files;
pub mod json;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod pages;
#[allow(unsafe_code)]
mod placement;
#[allow(unsafe_code)]
mod power;
pub mod progress;
#[allow(unsafe_code)]
mod replace;
#[allow(unsafe_code)]
mod space;
#[cfg_attr(windows, allow(unsafe_code))]
mod stamp;
pub mod text;
mod topology;
pub mod trace;

pub use buffer::Buffer;
pub use console::{before_console_closes, prepare_console};
pub use exit::exit;
pub use files::{
    DIRECT_ALIGN, canonical, default_state_dir, drop_cached, open_direct, open_scattered,
    raise_descriptor_limit, read_at_least, read_exact_at, read_uncached, write_all_at,
};
pub use memory::{
    available_memory, collapse_heap_behind, peak_rss_bytes, prepare_resident, prepare_scratch,
    release_free_memory, rss_bytes, total_memory, tune_allocator,
};
pub use pages::Pages;
pub use placement::{bind_thread, place, thread_time};
pub use power::stay_awake;
pub use replace::{rename, sync, write_atomic, write_private, write_private_with};
pub use space::{ensure_space, free_space};
pub use stamp::Stamp;
pub use topology::{
    CoreGroup, STRIPE_BYTES, Topology, allowed_cpus, default_threads, describe_machine, name,
    node_of,
};

/// A temporary folder with these files and texts.
#[cfg(test)]
fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    root
}
