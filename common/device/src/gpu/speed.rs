//! Timing a card, and the CPU beside it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use coli_kernels::format::{Format, PANEL};
use coli_kernels::{Activations, Matrix, ThreadPool};

use super::adapter::Kind;
use super::card::{Card, Recording};
use super::driver::Driver;
use super::instructions::Heads;
use super::kernel::{Kernel, Matmul, Variant};
use super::matmul::{Panels, Product, Strided};
use super::memory::{CardRows, TRANSIT};
use super::placement::{Rates, Speeds};
use super::queue::Sizes;
use super::schedule::{Access, Job};
use super::self_test::samples::Samples;

const COLS: usize = 4096;
const PREFILL_TOKENS: usize = 256;
const BANK: usize = TRANSIT + 1;
/// What a workgroup of `read_bank.wgsl` reads.
const READ_BYTES: u64 = 16 << 10;
/// A measurement is repeated for this long, which also lets the card's clock rise.
const DURATION: Duration = Duration::from_millis(200);

/// The seconds of the quickest run.
fn quickest(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let (start, mut best, mut runs) = (Instant::now(), f64::INFINITY, 0);
    while runs < 2 || start.elapsed() < DURATION {
        let begun = Instant::now();
        run()?;
        (best, runs) = (best.min(begun.elapsed().as_secs_f64()), runs + 1);
    }
    Ok(best)
}

/// A card with one bank of weights, larger than its caches.
pub struct Stopwatch {
    card: Arc<Card>,
    /// The rows of the matrix that prefill is timed on.
    prefill_rows: usize,
}

impl Stopwatch {
    pub fn new(driver: &Arc<Driver>, variant: Variant, formats: &[Format]) -> Result<Self> {
        let device = &driver.description;
        let (bytes, prefill_rows) =
            if device.kind == Kind::Software { (1 << 20, 64) } else { (512 << 20, 8192) };
        let bank = (device.free_bytes / 4).min(bytes).min(device.binding_bytes).max(1 << 20)
            / READ_BYTES
            * READ_BYTES;
        let sizes =
            Sizes { scratch: 32 << 20, parcel: bank.min(16 << 20), parcels: 3, banks: vec![bank] };
        let matmuls = formats.iter().map(|&format| Matmul::new(format, format.input_form(false)));
        let matmuls = matmuls.flat_map(|matmul| [Kernel::Gemv(matmul), Kernel::Gemm(matmul)]);
        let kernels: Vec<_> = matmuls.chain([Kernel::Rows, Kernel::ReadBank]).collect();
        Ok(Self {
            card: Card::new(driver, sizes, &kernels, variant, usize::MAX / 2)?,
            prefill_rows,
        })
    }

    fn bank_bytes(&self) -> usize {
        self.card.sizes.banks[0] as usize
    }

    /// The seconds of one recording's work, without the round trip.
    fn time(&self, repeats: usize, record: impl Fn(&mut Recording, &CardRows)) -> Result<f64> {
        let run = |repeats: usize| {
            quickest(|| {
                let mut recording = self.card.record();
                let out = recording.rows(PREFILL_TOKENS, 8192);
                (0..repeats).for_each(|_| record(&mut recording, &out));
                recording.finish()
            })
        };
        let (once, often) = (run(1)?, run(1 + repeats)?);
        Ok((often - once).max(often / 8.0 / repeats as f64) / repeats as f64)
    }

    fn read(&self, repeats: usize, groups: usize) -> Result<f64> {
        self.time(repeats, |recording, out| {
            let jobs = vec![Job { groups, args: vec![out.address as u32, 1] }];
            recording.dispatch(
                Kernel::ReadBank,
                Some(BANK),
                jobs,
                0,
                Access { reads: &[], writes: &[&out.block] },
            );
        })
    }

    pub fn read_bytes_per_s(&self) -> Result<f64> {
        self.fill(Format::INT8)?;
        Ok(self.bank_bytes() as f64 / self.read(4, self.bank_bytes() / READ_BYTES as usize)?)
    }

    /// Fills the bank with panels, and returns the bytes a second at which they went up.
    fn fill(&self, format: Format) -> Result<f64> {
        let (panel, parcel) =
            (Samples::new().panels(format, PANEL, COLS), self.card.sizes.parcel as usize);
        let panels = panel.repeat(parcel / panel.len());
        let count = self.bank_bytes() / panels.len();
        let seconds = quickest(|| {
            for index in 0..count {
                let mut parcel = self.card.parcel();
                parcel.push(&panels);
                let mut recording = self.card.record();
                recording.deliver(parcel, BANK, index * panels.len() / 4, &[]);
                recording.submit();
            }
            self.card.record().finish()
        })?;
        Ok((count * panels.len()) as f64 / seconds)
    }

    fn multiply(&self, format: Format, rows: usize, tokens: usize) -> Result<f64> {
        let (form, mut recording) = (format.input_form(false), self.card.record());
        let x = recording
            .uploaded(COLS, bytemuck::cast_slice(Samples::new().rows(tokens, COLS).values()));
        let input = recording.round(&x, Heads::whole(&x), form);
        drop(recording);
        self.time(2, |recording, out| {
            let product = Product {
                matmul: Matmul::new(format, form),
                weights: Panels { bank: BANK, address: 0, rows },
                cols: COLS,
                input: Strided { address: input.address, stride: input.width },
                tokens,
                listed: None,
                out: Strided { address: out.address, stride: rows },
                flushes: true,
            };
            recording
                .multiply(&[product], Access { reads: &[&input.block], writes: &[&out.block] });
        })
    }

    /// A format's speeds, and the speed of uploads.
    pub fn speeds(&self, format: Format) -> Result<(Speeds, f64)> {
        let upload = self.fill(format)?;
        let rows = self.bank_bytes() / format.panel_bytes(COLS) * PANEL;
        let prefill_rows = self.prefill_rows.min(rows);
        let speeds = Speeds {
            decode_bytes_per_s: format.matrix_bytes(rows, COLS) as f64
                / self.multiply(format, rows, 1)?,
            prefill_multiply_adds_per_s: (prefill_rows * COLS * PREFILL_TOKENS) as f64
                / self.multiply(format, prefill_rows, PREFILL_TOKENS)?,
        };
        Ok((speeds, upload))
    }

    pub fn rates(&self, threads: &ThreadPool) -> Result<Rates> {
        let (card, upload_bytes_per_s) = self.speeds(Format::INT4)?;
        let round_trip_s = quickest(|| self.card.record().finish())?;
        Ok(Rates {
            card,
            cpu: cpu_speeds(threads)?,
            upload_bytes_per_s,
            dispatch_s: self.read(32, 1)?,
            round_trip_s,
        })
    }
}

/// The matrix for decode is 280 MB, which no cache holds.
fn cpu_speeds(threads: &ThreadPool) -> Result<Speeds> {
    let (format, mut samples) = (Format::INT4, Samples::new());
    let panels = samples.panels(format, PANEL, COLS).repeat(8192);
    let matrix = Matrix::new(format, 8192 * PANEL, COLS, &panels);
    let mut time = |matrix: Matrix, tokens| {
        let input =
            Activations::new(threads, &samples.rows(tokens, COLS), format.input_form(false));
        quickest(|| {
            Matrix::matmul_all(threads, &[(matrix, &input)]);
            Ok(())
        })
    };
    let rows = 256 * threads.threads();
    Ok(Speeds {
        decode_bytes_per_s: panels.len() as f64 / time(matrix, 1)?,
        prefill_multiply_adds_per_s: (rows.min(matrix.rows()) * COLS * PREFILL_TOKENS) as f64
            / time(matrix.slice(0, rows.min(matrix.rows())), PREFILL_TOKENS)?,
    })
}
