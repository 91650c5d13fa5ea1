//! Ctrl-C: the first stops the answer that is being written, and any other ends the program.

use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};

type Stop = Box<dyn FnOnce() + Send>;

static STOP: Mutex<Option<Stop>> = Mutex::new(None);

fn swap(stop: Option<Stop>) -> Option<Stop> {
    std::mem::replace(&mut STOP.lock().unwrap_or_else(PoisonError::into_inner), stop)
}

pub fn install() -> Result<()> {
    ctrlc::set_handler(|| swap(None).map_or_else(|| exit(), |stop| stop()))
        .context("cannot watch for Ctrl-C")
}

/// Ends the program with the status that shells give to an interrupted one.
pub fn exit() -> ! {
    coli_host::exit(130)
}

/// While this value lives, the next Ctrl-C calls `stop` instead of ending the program.
pub struct Armed(());

impl Armed {
    pub fn new(stop: impl FnOnce() + Send + 'static) -> Self {
        swap(Some(Box::new(stop)));
        Self(())
    }
}

impl Drop for Armed {
    fn drop(&mut self) {
        swap(None);
    }
}
