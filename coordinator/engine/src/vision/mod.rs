//! Images: putting them into prompts, and turning them into rows with the model's tower.
//!
//! Nothing is read until an image needs it. The tower and the rows then borrow the expert cache's
//! RAM, and give it back when sequences need it.

mod cache;
mod encoding;
mod images;
mod loans;
mod source;
mod step;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, anyhow};
use coli_image::{Grid, Image};
use coli_models::Tower;
use coli_text::Prompt;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128;

use crate::Engine;
use cache::RowCache;
use loans::Loan;

pub(crate) use cache::Encoded;
pub(crate) use encoding::ImageEncoding;
pub use images::{Audience, Images};
pub(crate) use images::{Key, Shown};
pub(crate) use loans::Loans;
pub use source::Source;
pub(crate) use step::StepImages;

/// No format takes more than this to decode a pixel.
const BYTES_PER_PIXEL: u64 = 11;

pub(crate) struct Vision {
    source: Source,
    tower: Mutex<Option<(Arc<Tower>, Loan)>>,
    rows: Mutex<RowCache>,
    encoded: AtomicU64,
}

impl From<Source> for Vision {
    fn from(source: Source) -> Self {
        let (tower, rows, encoded) = Default::default();
        Self { source, tower, rows, encoded }
    }
}

impl Vision {
    /// The RAM that an image takes on its way through the tower, apart from its rows.
    fn working_bytes(&self, grid: Grid, band: usize) -> u64 {
        let (tower, patches) = (&self.source.described, grid.rows * grid.columns);
        patches as u64 * tower.bytes_per_patch()
            + patches.min(band) as u64 * tower.scratch_per_patch()
    }

    fn row_bytes(&self, grid: Grid) -> u64 {
        (size_of::<f32>() * grid.tokens() * self.source.described.width()) as u64
    }

    /// Frees what nothing uses at present, until `is_enough`. Rows take far longer to get back than
    /// the tower does, so they go last.
    fn give_up(&self, is_enough: impl Fn() -> bool) {
        self.drop_idle_tower_unless(&is_enough);
        self.rows.lock().evict_until(|_| is_enough());
    }

    fn drop_idle_tower_unless(&self, has_room: impl Fn() -> bool) {
        // A tower that is being read is wanted.
        if let Some(mut tower) = self.tower.try_lock() {
            tower.take_if(|(tower, _)| Arc::strong_count(tower) == 1 && !has_room());
        }
    }
}

impl Engine {
    /// Says why the model cannot be shown images, if so.
    pub fn sees(&self) -> Result<()> {
        self.vision().map(drop)
    }

    fn vision(&self) -> Result<&Vision> {
        self.vision.as_ref().map_err(|reason| anyhow!("{reason:#}"))
    }

    /// Decodes an image, unless its file is known, to learn whether the model can be shown it.
    pub(crate) fn check_image(&self, image: &Image) -> Result<()> {
        self.vision()?.source.processor.prepare(image, self).map(drop)
    }

    /// A prompt's tokens with those of its images, of which only the headers are read.
    pub fn prompt_len(&self, prompt: &Prompt) -> Result<usize> {
        self.shown_len(&prompt.tokens, &prompt.images)
    }

    /// The number of tokens that [`Self::show`] would give.
    pub(crate) fn shown_len(&self, tokens: &[u32], images: &[Image]) -> Result<usize> {
        match images {
            [] => Ok(tokens.len()),
            _ => self.vision()?.source.processor.expanded_len(tokens, images),
        }
    }

    /// Replaces each placeholder in `tokens` by all the tokens of its image. Steps that take those
    /// need the [`Images`] too. This decodes the files, which takes real time.
    pub fn show(
        &self,
        tokens: Vec<u32>,
        images: &[Image],
        audience: Audience,
    ) -> Result<(Vec<u32>, Images)> {
        if images.is_empty() {
            return Ok((tokens, Images::default()));
        }
        let Source { processor, checkpoint, tokens: own, .. } = &self.vision()?.source;
        let (mut tokens, spans) = processor.expand(&tokens, own.placeholder, images, self)?;
        // An `mmproj` file is no part of the key under which the model's prefixes are saved.
        let tower = xxh3_128(checkpoint.fingerprint()?.as_bytes());
        let images = Images::new(spans, tower, audience);
        images.spell_into(&mut tokens);
        Ok((tokens, images))
    }

    /// The token of the vocabulary that stands for this one, which may be an image's.
    pub(crate) fn in_vocabulary(&self, token: u32) -> u32 {
        self.vision.as_ref().map_or(token, |vision| vision.source.tokens.in_vocabulary(token))
    }

    /// The RAM that encoding an image takes, with the tower's weights and its rows.
    fn encoding_bytes(&self, vision: &Vision, grid: Grid) -> u64 {
        let working = vision.working_bytes(grid, self.band_for(vision, grid));
        vision.source.described.weight_bytes() + working + vision.row_bytes(grid)
    }

    /// How much of [`Self::state_budget`] sequences must leave free while an image is encoded. The
    /// expert cache lends the rest.
    pub(crate) fn state_bytes_for(&self, image: &Shown) -> u64 {
        let Ok(vision) = &self.vision else { return 0 };
        let least_cache = self.budget.cache_bytes(self.state_budget(), self.chunk());
        let lendable = least_cache.saturating_sub(self.returned_bytes.load(Ordering::Relaxed));
        self.encoding_bytes(vision, image.span.image.grid).saturating_sub(lendable)
    }

    /// How much RAM sequences would have to free for these images to be decoded and encoded.
    pub(crate) fn shortfall_for(&self, images: &[Image]) -> Result<u64> {
        let (vision, mut most) = (self.vision()?, 0_u64);
        for image in images {
            let grid = vision.source.processor.grid(image)?;
            let decoding = BYTES_PER_PIXEL * (image.width() * image.height()) as u64;
            most = most.max(self.encoding_bytes(vision, grid) + decoding);
        }
        Ok(most.saturating_sub(self.lendable_bytes()))
    }

    /// How many images have gone through the tower.
    pub fn images_encoded(&self) -> u64 {
        self.vision.as_ref().map_or(0, |vision| vision.encoded.load(Ordering::Relaxed))
    }

    /// An image's rows, if they are at hand. They stay so for as long as the result is held.
    pub(crate) fn cached_rows(&self, image: &Shown) -> Option<Arc<Encoded>> {
        self.vision.as_ref().ok()?.rows.lock().get(image.key)
    }

    /// Drops the rows of a conversation's images, and of requests that were to leave nothing behind.
    pub(crate) fn forget_rows(&self, conversation: Option<u128>) {
        self.vision.iter().for_each(|vision| vision.rows.lock().forget(conversation));
    }
}
