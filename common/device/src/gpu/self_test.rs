//! Holding a driver's kernels to the CPU's bits, on ties, cancellation, tiny values and ragged sizes.

mod cases;
pub mod samples;

use std::sync::Arc;

use anyhow::Result;
use coli_kernels::format::Format;
use coli_kernels::{Activations, Form, Matrix, Rows, ThreadPool};
use serde::{Deserialize, Serialize};

use super::card::{Card, same_bits};
use super::device::Gpu;
use super::driver::Driver;
use super::kernel::{Kernel, Matmul, Variant};
use super::placement::{Placement, SharedBank};
use super::queue::Sizes;
use crate::{Cpu, Device};
use samples::Samples;

/// So little work fits a submission that long operations are cut into waves.
const WORK_LIMIT: usize = 1 << 19;

/// Some kernels that are tested together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    /// The operations on single rows.
    Rows,
    Recurrences,
    /// Attention over KV caches of this float format.
    Attention(Format),
    Indexer(Format),
    /// What only a vision tower needs.
    Vision,
    Matmul(Format, Form),
}

impl Check {
    pub(super) fn kernels(self) -> Vec<Kernel> {
        let number =
            |format: Format| format.element().map_or(super::codes::Number::F32, Into::into);
        let own = match self {
            Self::Rows => vec![],
            Self::Recurrences => vec![Kernel::DeltaRule, Kernel::CopyState],
            Self::Attention(format) => {
                vec![Kernel::Attention(number(format)), Kernel::FoldRuns, Kernel::CopyState]
            }
            Self::Indexer(format) => vec![Kernel::IndexScores(number(format)), Kernel::CopyState],
            Self::Vision => vec![Kernel::UnmaskedAttention],
            Self::Matmul(format, form) => {
                [Kernel::Gemv, Kernel::Gemm].map(|kernel| kernel(Matmul::new(format, form))).into()
            }
        };
        [vec![Kernel::Rows], own].concat()
    }

    /// The name of the first operation whose result differs from the CPU's.
    pub(super) fn run(self, driver: &Arc<Driver>, variant: Variant) -> Result<Option<String>> {
        let threads = Arc::new(ThreadPool::new(1));
        let (cpu, gpu) = (
            Cpu::new(Arc::clone(&threads), false),
            small_card(driver, &self.kernels(), variant, &threads)?,
        );
        let (expected, found) = match self {
            Self::Matmul(format, form) => matmuls(&gpu, &threads, format, form)?,
            _ => (self.cases(&cpu)?, self.cases(&gpu)?),
        };
        let bits = |rows: &Rows| bytemuck::cast_slice(rows.values()).to_vec();
        let differing =
            expected.iter().zip(&found).find(|(a, b)| !same_bits(&bits(&a.rows), &bits(&b.rows)));
        Ok(differing.map(|(case, _)| case.name.clone()))
    }

    fn cases(self, device: &dyn Device) -> Result<Vec<Outcome>> {
        match self {
            Self::Recurrences => cases::recurrences(device),
            Self::Attention(format) => cases::attention(device, format),
            Self::Indexer(format) => cases::indexer(device, format),
            Self::Vision => cases::vision(device),
            _ => cases::rows(device),
        }
    }
}

/// An operation's name and result.
struct Outcome {
    name: String,
    rows: Rows,
}

/// A card with room for one layer's state, through which all weights pass.
fn small_card(
    driver: &Arc<Driver>,
    kernels: &[Kernel],
    variant: Variant,
    threads: &Arc<ThreadPool>,
) -> Result<Gpu> {
    let sizes = Sizes { scratch: 4 << 20, parcel: 512 << 10, parcels: 2, banks: Vec::new() };
    let banks = vec![SharedBank { parts: 0..1, bytes: 1 << 20 }];
    let placement = Placement { sizes, parts: 1, all_parts: 1, banks, ..Placement::default() };
    let card = Card::new(driver, placement.all_sizes(), kernels, variant, WORK_LIMIT)?;
    Ok(Gpu::new(card, placement, Cpu::new(Arc::clone(threads), false), false))
}

/// The widest matrix takes a GEMV's workgroup twice round its blocks, and the last tile of a GEMM is
/// partly empty each way.
fn matmuls(
    gpu: &Gpu,
    threads: &ThreadPool,
    format: Format,
    form: Form,
) -> Result<(Vec<Outcome>, Vec<Outcome>)> {
    let (mut samples, mut expected, mut found) = (Samples::new(), Vec::new(), Vec::new());
    let whole_groups = |cols: usize| match format {
        Format::Planar(planar) => cols.next_multiple_of(planar.layout().group),
        _ => cols,
    };
    for (rows, cols, tokens) in [(19, 4200, 2), (70, 203, 67)] {
        let (weight, x) = (
            samples.weight(format, rows, whole_groups(cols))?,
            samples.rows(tokens, whole_groups(cols)),
        );
        let name = format!("a matmul of {format} with {tokens} tokens");
        let rows =
            Matrix::matmul_all(threads, &[(weight.matrix(), &Activations::new(threads, &x, form))])
                .remove(0);
        expected.push(Outcome { name: name.clone(), rows });
        let product = gpu.multiply_as(&[(&weight, &gpu.write(x))], |_| form).remove(0);
        found.push(Outcome { name, rows: (gpu as &dyn Device).read(product)? });
    }
    Ok((expected, found))
}

/// Whether the driver's `fma` rounds once. A GEMV of f32 is the smallest kernel that shows it.
pub(super) fn fuses(driver: &Arc<Driver>, variant: Variant) -> Result<bool> {
    let (threads, form, mut samples) =
        (Arc::new(ThreadPool::new(1)), Format::F32.input_form(true), Samples::new());
    let gpu =
        small_card(driver, &[Kernel::Gemv(Matmul::new(Format::F32, form))], variant, &threads)?;
    let (weight, x) = (samples.weight(Format::F32, 64, 256)?, samples.rows(1, 256));
    let devices: [&dyn Device; 2] = [&gpu, &Cpu::new(threads, true)];
    let [found, expected] =
        devices.map(|device| device.read(device.linear(&weight, &device.write(x.clone()))));
    Ok(found? == expected?)
}
