//! The signals that end a server or a worker.

use anyhow::Result;

#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Now,
    /// Work that is under way may finish first.
    #[cfg_attr(windows, allow(dead_code, reason = "no console event leaves time for it"))]
    Gently,
}

/// Completes on Ctrl-C, or on the SIGTERM by which service managers stop a process.
#[cfg(unix)]
pub fn signal() -> Result<impl Future<Output = Stop>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => Stop::Now,
            _ = terminate.recv() => Stop::Gently,
        }
    })
}

#[cfg(windows)]
pub fn signal() -> Result<impl Future<Output = Stop>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        interrupt.recv().await;
        Stop::Now
    })
}
