//! The images' rows that one step embeds.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use coli_models::image_tokens::{BatchImages, ImageTokens, is_image, starts_image};

use super::cache::Encoded;
use super::images::Images;
use crate::Engine;

#[derive(Default)]
pub(crate) struct StepImages {
    /// This is absent if none of the step's sequences has an image.
    tokens: Option<ImageTokens>,
    /// For each of the step's rows, an image and the row of it.
    rows: Vec<Option<(Arc<Encoded>, usize)>>,
}

impl StepImages {
    /// Adds the rows of a sequence's tokens at these `positions`, and encodes what is not at hand.
    pub fn add(&mut self, engine: &Engine, images: &Images, positions: Range<usize>) -> Result<()> {
        if !images.is_empty() {
            self.tokens = Some(engine.vision()?.source.tokens);
        }
        let first = self.rows.len();
        self.rows.resize(first + positions.len(), None);
        for image in images.within(positions.clone()) {
            let (span, rows) = (image.span.range(), engine.rows_of(image)?);
            for position in span.start.max(positions.start)..span.end.min(positions.end) {
                self.rows[first + position - positions.start] =
                    Some((Arc::clone(&rows), position - span.start));
            }
        }
        Ok(())
    }

    /// Adds the rows of a drafter's `tokens` from `first` on. It only guesses, so nothing is encoded
    /// for it, and where it lacks an image's start or rows it sees the placeholder.
    pub fn add_for_drafter(&mut self, engine: &Engine, tokens: &[u32], first: usize) {
        let Ok(vision) = &engine.vision else { return };
        if tokens.iter().any(|&token| is_image(token)) {
            self.tokens = Some(vision.source.tokens);
        }
        let goes_on = |token: u32| is_image(token) && !starts_image(token);
        let start = tokens[..=first].iter().rposition(|&token| !goes_on(token)).unwrap_or(first);
        let mut current = None;
        for (position, &token) in (start..).zip(&tokens[start..]) {
            current = match current {
                _ if starts_image(token) => vision.rows.lock().guess(token).map(|rows| (rows, 0)),
                Some((rows, row)) if goes_on(token) => Some((rows, row + 1)),
                _ => None,
            }
            .filter(|(image, row): &(Arc<Encoded>, usize)| *row < image.rows.len());
            self.rows.extend((position >= first).then(|| current.clone()));
        }
    }

    pub fn of_rows(&self, rows: Range<usize>) -> Option<BatchImages<'_>> {
        let tokens = self.tokens?;
        let own = self.rows[rows].iter();
        let rows = own.map(|own| own.as_ref().map(|(image, row)| &image.rows[*row])).collect();
        Some(BatchImages { tokens, rows })
    }
}
