//! Ending the process.

/// Ends the process without running the exit handlers of C libraries. A GPU driver's handlers free
/// its state under any thread that is still calling it, which turns a clean exit into a crash.
///
/// Standard output is not flushed, since another thread may be blocked on it.
pub fn exit(status: i32) -> ! {
    // SAFETY: the call takes no pointer and never returns.
    #[cfg(unix)]
    unsafe {
        libc::_exit(status)
    }
    #[cfg(windows)]
    {
        let _finished = crate::console::LAST_TASK.lock();
        // Windows stops the other threads before it runs any handler.
        std::process::exit(status)
    }
}
