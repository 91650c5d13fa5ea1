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

/// Completes on Ctrl-C or Ctrl-Break, or when the console is closed, which leaves five seconds.
#[cfg(windows)]
pub fn signal() -> Result<impl Future<Output = Stop>> {
    use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};
    let (mut interrupt, mut halt, mut close) = (ctrl_c()?, ctrl_break()?, ctrl_close()?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = halt.recv() => {}
            _ = close.recv() => {}
        }
        Stop::Now
    })
}
