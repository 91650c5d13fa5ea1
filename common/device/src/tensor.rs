//! Activations as layers see them.

use std::sync::OnceLock;

use coli_kernels::{Activations, Form, Rows};
use parking_lot::Mutex;

use crate::gpu::memory::CardRows;

/// A row of f32 values for each token, which only a device can read or change.
#[derive(Default)]
pub struct Tensor {
    /// These are empty if a card has the only copy.
    pub(crate) rows: Rows,
    pub(crate) card: OnceLock<CardTensor>,
}

pub(crate) struct CardTensor {
    pub rows: CardRows,
    /// The forms to which it has been rounded since it last changed.
    pub rounded: Mutex<Vec<Rounded>>,
}

/// Activations on a card, in the words that the CPU has for them.
#[derive(Clone)]
pub struct Rounded {
    pub(crate) words: CardRows,
    pub(crate) form: Form,
}

/// What one wait for a device brings back.
pub struct Readout {
    pub tensors: Vec<Rows>,
    pub input: Option<ExpertInput>,
}

/// What routed experts multiply.
pub struct ExpertInput {
    pub rows: Activations,
    /// The same rows, where a card has them.
    pub on_card: Option<Rounded>,
}

impl From<Rows> for Tensor {
    fn from(rows: Rows) -> Self {
        Self { rows, card: OnceLock::new() }
    }
}

impl From<CardRows> for CardTensor {
    fn from(rows: CardRows) -> Self {
        Self { rows, rounded: Mutex::default() }
    }
}

impl Tensor {
    pub(crate) fn on_card(rows: CardRows) -> Self {
        Self { rows: Rows::default(), card: CardTensor::from(rows).into() }
    }

    pub fn width(&self) -> usize {
        self.card.get().map_or(self.rows.width(), |card| card.rows.width)
    }

    /// Its rows on a card, unless the host has them too.
    pub(crate) fn only_on_card(&self) -> Option<&CardRows> {
        self.card.get().map(|card| &card.rows).filter(|_| self.rows.is_empty())
    }
}
