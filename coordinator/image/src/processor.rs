//! Preparing images for one model.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use crate::decode::Decoded;
use crate::file::{Image, check_together, digest};
use crate::limits::DEFAULT_TOKENS;
use crate::memory::{Loan, Memory};
use crate::patches;
use crate::resize::{resize, resizing_bytes};
use crate::settings::Settings;
use crate::size::{Grid, Layout, MERGE, Size};

/// So many files are known by their digests. One more, and all are forgotten.
const KNOWN_FILES: usize = 8192;
/// The most bytes of resized images that wait for the tower. Others are decoded a second time.
const WAITING_BYTES: usize = 16_000_000;

/// An image that decodes, with the size at which the model sees it.
#[derive(Clone, Debug, PartialEq)]
pub struct Prepared {
    pub grid: Grid,
    /// A name for the resized pixels and their layout, whatever file they came from.
    pub hash: u128,
    image: Image,
    layout: Layout,
}

/// An image's run of placeholders in a prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub start: usize,
    pub image: Prepared,
}

impl Span {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.image.grid.tokens()
    }
}

pub struct Processor {
    settings: Settings,
    most_tokens: usize,
    /// Held while an image is decoded, so that requests take turns and do not add up in memory.
    turn: Mutex<()>,
    /// The hash of each file's pixels, so that a replayed history decodes nothing.
    known: Mutex<HashMap<u128, u128>>,
    /// Resized images by their hashes, the oldest first. Their bytes are borrowed.
    waiting: Mutex<VecDeque<(u128, Vec<[u8; 3]>)>>,
}

impl Processor {
    /// The processor of a model's folder or of an `mmproj` file, if that has settings for one.
    pub fn open(model: &Path, most_tokens: Option<usize>) -> Result<Option<Self>> {
        Ok(Settings::find(model)?.map(|settings| Self {
            settings,
            most_tokens: most_tokens.unwrap_or(DEFAULT_TOKENS).max(1),
            turn: Mutex::default(),
            known: Mutex::default(),
            waiting: Mutex::default(),
        }))
    }

    pub fn patch_side(&self) -> usize {
        self.settings.patch_side
    }

    /// An image's grid, from its header alone.
    pub fn grid(&self, image: &Image) -> Result<Grid> {
        self.layout(image).map(|layout| self.grid_of(layout))
    }

    /// Decodes and resizes an image, unless its file is known. This takes real time.
    pub fn prepare(&self, image: &Image, memory: &dyn Memory) -> Result<Prepared> {
        let layout = self.layout(image)?;
        let known = self.known.lock().get(&image.digest()).copied();
        let hash = known.map_or_else(|| self.learn(image, layout, memory), Ok)?;
        Ok(Prepared { grid: self.grid_of(layout), hash, image: image.clone(), layout })
    }

    /// The tower's input: a row of 6 × side² values for each patch. It may have to decode the file
    /// again. `memory` is that of [`Self::prepare`], and is not charged for the result.
    pub fn patches(&self, prepared: &Prepared, memory: &dyn Memory) -> Result<Vec<f32>> {
        let cut = |pixels: &[[u8; 3]]| patches::cut(pixels, prepared.layout, &self.settings);
        let mut waiting = self.waiting.lock();
        let place = waiting.iter().position(|(hash, _)| *hash == prepared.hash);
        let kept = place.and_then(|place| waiting.remove(place));
        drop(waiting);
        let Some((_, pixels)) = kept else {
            return Ok(cut(&self.resized(&prepared.image, prepared.layout, memory)?));
        };
        let values = cut(&pixels);
        memory.give_back(size_of_val(&*pixels) as u64);
        Ok(values)
    }

    /// The length of what [`Self::expand`] gives, from the headers alone.
    pub fn expanded_len(&self, tokens: &[u32], images: &[Image]) -> Result<usize> {
        images.iter().try_fold(tokens.len(), |len, image| Ok(len + self.grid(image)?.tokens() - 1))
    }

    /// Repeats each placeholder of `tokens` for all the tokens of its image.
    pub fn expand(
        &self,
        tokens: &[u32],
        placeholder: u32,
        images: &[Image],
        memory: &dyn Memory,
    ) -> Result<(Vec<u32>, Vec<Span>)> {
        check_together(images)?;
        let placeholders = tokens.iter().filter(|&&token| token == placeholder).count();
        ensure!(
            placeholders == images.len(),
            "the prompt needs an image placeholder (token {placeholder}) for each image: it has \
             {placeholders} and needs {}",
            images.len()
        );
        let (mut expanded, mut spans) = (Vec::new(), Vec::new());
        for (index, text) in tokens.split(|&token| token == placeholder).enumerate() {
            expanded.extend_from_slice(text);
            let Some(image) = images.get(index) else { break };
            let image =
                self.prepare(image, memory).with_context(|| image.blame(index, placeholders))?;
            let span = Span { start: expanded.len(), image };
            expanded.resize(span.range().end, placeholder);
            spans.push(span);
        }
        Ok((expanded, spans))
    }

    fn layout(&self, image: &Image) -> Result<Layout> {
        let limit = self.most_tokens.saturating_mul((MERGE * self.patch_side()).pow(2));
        self.settings.rule.layout(size(image), limit)
    }

    fn grid_of(&self, Layout { canvas, .. }: Layout) -> Grid {
        Grid { rows: canvas.height / self.patch_side(), columns: canvas.width / self.patch_side() }
    }

    fn resized(&self, image: &Image, layout: Layout, memory: &dyn Memory) -> Result<Vec<[u8; 3]>> {
        let _turn = self.turn.lock();
        let bytes = image.decoding_bytes() + resizing_bytes(size(image), layout.content);
        let _loan = Loan::new(memory, bytes).with_context(|| {
            format!("cannot decode an image of {} x {} pixels", image.width(), image.height())
        })?;
        let decoded = Decoded::new(image)?;
        Ok(resize(size(image), layout.content, |y, row| decoded.row(y, row)))
    }

    /// Hashes an image's pixels, and keeps them for the tower if there is room.
    fn learn(&self, image: &Image, layout: Layout, memory: &dyn Memory) -> Result<u128> {
        let pixels = self.resized(image, layout, memory)?;
        let Layout { content, canvas } = layout;
        let sides = [content.height, content.width, canvas.height, canvas.width];
        let sides = sides.map(|side| (side as u64).to_le_bytes());
        let hash = digest(&[sides.as_flattened(), pixels.as_flattened()]);

        let mut known = self.known.lock();
        if known.len() == KNOWN_FILES {
            known.clear();
        }
        known.insert(image.digest(), hash);
        drop(known);

        let bytes = size_of_val(&*pixels);
        if bytes <= WAITING_BYTES && memory.take(bytes as u64).is_ok() {
            let mut waiting = self.waiting.lock();
            waiting.push_back((hash, pixels));
            while waiting.iter().map(|(_, one)| size_of_val(&**one)).sum::<usize>() > WAITING_BYTES
                && let Some((_, oldest)) = waiting.pop_front()
            {
                memory.give_back(size_of_val(&*oldest) as u64);
            }
        }
        Ok(hash)
    }
}

fn size(image: &Image) -> Size {
    Size { height: image.height(), width: image.width() }
}
