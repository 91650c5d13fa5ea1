//! Saves a running store's heat, so that even a killed process has learned something.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;

use super::heat::HeatFile;
use super::loader::Loader;

/// A store with no calls for this long has reached the end of a turn.
const PAUSE: Duration = Duration::from_millis(500);
/// A long turn is also saved after this many such intervals.
const LONGEST_UNSAVED: u32 = 60;

pub struct Saver {
    loader: Arc<Loader>,
    /// It is locked while saving, so that whoever saves last returns only when all is on disk.
    file: Mutex<HeatFile>,
    /// A failure is reported only once.
    warning: Once,
}

impl Saver {
    pub fn new(loader: Arc<Loader>, file: HeatFile) -> Self {
        Self { loader, file: Mutex::new(file), warning: Once::new() }
    }

    pub fn save(&self) {
        let file = self.file.lock();
        let mut state = self.loader.state.lock();
        if state.unsaved_heat.iter().all(|&uses| uses == 0.0) {
            return;
        }
        let zeros = vec![0.0; state.heat.len()];
        let uses = std::mem::replace(&mut state.unsaved_heat, zeros);
        let earlier: Vec<f32> =
            state.heat.iter().zip(&uses).map(|(all, new)| (all - new).max(0.0)).collect();
        drop(state);
        if let Err(error) = file.add(&uses, &earlier) {
            self.warning.call_once(|| {
                tracing::warn!("{error:#}; expert heat is not saved (choose another --state-dir)");
            });
        }
    }

    /// Saves in every pause until the other end of `open` is dropped.
    pub fn watch(&self, open: &Receiver<()>) {
        let (mut saved, mut seen, mut intervals) = (0, 0, 0);
        while open.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
            let uses = self.loader.state.lock().stats.uses;
            intervals += u32::from(uses != saved);
            if uses != saved && (uses == seen || intervals >= LONGEST_UNSAVED) {
                self.save();
                (saved, intervals) = (uses, 0);
            }
            seen = uses;
        }
    }
}
