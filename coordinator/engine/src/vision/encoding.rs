//! Running the tower on an image: its memory, and the device for each band.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use coli_device::Cpu;
use coli_device::gpu::Gpu;
use coli_host::progress::Progress;
use coli_image::Grid;
use coli_kernels::vector;
use coli_models::{Encoding, Tower};

use super::Vision;
use super::cache::Encoded;
use super::images::Shown;
use super::loans::Loan;
use crate::Engine;

/// Rows that no job holds may take a quarter of the spare RAM, up to this much.
const MOST_KEPT_BYTES: u64 = 2_000_000_000;

/// An image that is being encoded. Dropping it cancels that.
pub(crate) struct ImageEncoding {
    image: Shown,
    encoding: Encoding,
    /// The most patches in a band, for which there is RAM.
    band: usize,
    _working: Loan,
    /// This passes to the rows.
    for_rows: Option<Loan>,
    progress: Progress,
    percent: u64,
}

impl Engine {
    /// The tower's weights, which are read if they are not in RAM.
    fn tower(&self, vision: &Vision) -> Result<Arc<Tower>> {
        let mut slot = vision.tower.lock();
        if let Some((tower, _)) = &*slot {
            return Ok(Arc::clone(tower));
        }
        let loan = self.lend(vision.source.described.weight_bytes())?;
        let tower = Arc::new(vision.source.load(&self.cpu, self.blueprint.exact)?);
        *slot = Some((Arc::clone(&tower), loan));
        Ok(tower)
    }

    /// The card, if it multiplies faster than the CPU does with weights that pass through it.
    fn card_for_towers(&self) -> Option<&Gpu> {
        self.gpu().filter(|gpu| gpu.failure().is_none() && gpu.placement().streams_from.is_some())
    }

    fn cpu_band(&self, vision: &Vision, grid: Grid) -> usize {
        let patches = grid.rows * grid.columns;
        Encoding::cpu_band(&vision.source.described, patches, self.thread_pool.threads())
    }

    /// The longest band on any device.
    pub(super) fn band_for(&self, vision: &Vision, grid: Grid) -> usize {
        self.card_for_towers().map_or_else(|| self.cpu_band(vision, grid), |_| Encoding::MOST_BAND)
    }

    /// Reads the tower if need be, and cuts the image into patches. This waits for the disk and may
    /// decode, but needs none of the engine's threads.
    pub(crate) fn start_encoding(&self, image: Shown) -> Result<ImageEncoding> {
        let (vision, grid) = (self.vision()?, image.span.image.grid);
        let tower = self.tower(vision).context("cannot load the vision tower")?;
        let (band, tokens) = (self.band_for(vision, grid), grid.tokens());
        let lend = |bytes| {
            self.lend(bytes).with_context(|| format!("cannot encode an image of {tokens} tokens"))
        };
        let (_working, for_rows) =
            (lend(vision.working_bytes(grid, band))?, Some(lend(vision.row_bytes(grid))?));
        let patches = vision.source.processor.patches(&image.span.image, self)?;
        let encoding = Encoding::new(tower, grid.rows, grid.columns, patches);
        let progress = Progress::items(format!("encoding an image of {tokens} tokens"), 100);
        Ok(ImageEncoding { image, encoding, band, _working, for_rows, progress, percent: 0 })
    }

    /// An image's rows, which are encoded at once unless they are at hand.
    pub(super) fn rows_of(&self, image: &Shown) -> Result<Arc<Encoded>> {
        if let Some(rows) = self.cached_rows(image) {
            return Ok(rows);
        }
        let mut encoding = self.start_encoding(image.clone())?;
        loop {
            if let Some(rows) = encoding.advance(self)? {
                return Ok(rows);
            }
        }
    }
}

impl ImageEncoding {
    /// Runs one band. After the last, the rows are cached and returned.
    pub fn advance(&mut self, engine: &Engine) -> Result<Option<Arc<Encoded>>> {
        let (vision, grid) = (engine.vision()?, self.image.span.image.grid);
        let tower = &vision.source.described;
        // Steps keep tensors on the card between their layers, so what is free lies in pieces.
        let room = |gpu: &Gpu| {
            let bytes = gpu.free_scratch().saturating_sub(tower.card_bytes()) / 2;
            self.band.min((bytes / tower.scratch_per_patch()) as usize)
        };
        let card = engine.card_for_towers().map(|gpu| (gpu, room(gpu)));
        let least = Encoding::LEAST_BAND.min(grid.rows * grid.columns);
        let rows = match card.filter(|&(_, band)| band >= least) {
            Some((gpu, band)) => match self.encoding.advance(gpu, band) {
                // The CPU runs this band again.
                Err(_) if gpu.failure().is_some() => None,
                outcome => outcome?,
            },
            None => {
                // Workers have no slices of a tower, so this CPU asks none.
                let cpu = Cpu::new(Arc::clone(&engine.thread_pool), engine.blueprint.exact);
                self.encoding.advance(&cpu, engine.cpu_band(vision, grid))?
            }
        };
        let percent = (self.encoding.progress() * 100.0) as u64;
        self.progress.add(percent - std::mem::replace(&mut self.percent, percent));
        let Some(rows) = rows else { return Ok(None) };
        ensure!(
            vector::sum(rows.values()).is_finite(),
            "the vision tower gave NaN or infinite values, so some of its weights are damaged; download it again"
        );
        let loan = self.for_rows.take().context("an image is encoded once")?;
        let (encoded, kept) =
            (Arc::new(Encoded { rows, loan }), MOST_KEPT_BYTES.min(engine.lendable_bytes() / 4));
        vision.encoded.fetch_add(1, Ordering::Relaxed);
        let mut cache = vision.rows.lock();
        cache.insert(&self.image, Arc::clone(&encoded));
        cache.evict_until(|bytes| bytes <= kept);
        Ok(Some(encoded))
    }
}
