//! Saves a running store's heat, so that even a killed process has learned something.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use parking_lot::Mutex;

use super::heat::HeatFile;
use super::shared::Shared;

/// A store with no calls for this long has reached the end of a turn.
const PAUSE: Duration = Duration::from_millis(500);
/// A long turn is also saved after this many such intervals.
const LONGEST_UNSAVED: u32 = 60;

pub struct Saver {
    shared: Arc<Shared>,
    /// Locked while saving, so that whoever saves last returns only when all is on disk. The flag
    /// says that a failure has been reported.
    file: Mutex<(HeatFile, bool)>,
}

impl Saver {
    pub fn new(shared: Arc<Shared>, file: HeatFile) -> Self {
        Self { shared, file: Mutex::new((file, false)) }
    }

    pub fn save(&self) {
        let (file, warned) = &mut *self.file.lock();
        let mut state = self.shared.state.lock();
        if state.unsaved_heat.iter().all(|&uses| uses == 0.0) {
            return;
        }
        let zeros = vec![0.0; state.heat.len()];
        let uses = std::mem::replace(&mut state.unsaved_heat, zeros);
        let earlier: Vec<f32> =
            state.heat.iter().zip(&uses).map(|(all, new)| (all - new).max(0.0)).collect();
        drop(state);
        if let Err(error) = file.add(&uses, &earlier)
            && !std::mem::replace(warned, true)
        {
            tracing::warn!("{error:#}; expert heat is not saved (choose another --state-dir)");
        }
    }

    /// Saves in every pause until the other end of `open` is dropped.
    pub fn watch(&self, open: &Receiver<()>) {
        let (mut saved, mut seen, mut intervals) = (0, 0, 0);
        while open.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
            let uses = self.shared.state.lock().stats.uses;
            intervals += u32::from(uses != saved);
            if uses != saved && (uses == seen || intervals >= LONGEST_UNSAVED) {
                self.save();
                (saved, intervals) = (uses, 0);
            }
            seen = uses;
        }
    }
}
