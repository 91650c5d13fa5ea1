//! Seeded inputs and weights that are hard on arithmetic.

use anyhow::Result;
use coli_host::Buffer;
use coli_kernels::format::{Column, Format, MXFP8_GROUP, PANEL, Scale};
use coli_kernels::{Rows, vector};
use rand::{Rng, RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::weights::{Arena, Region, Vector, Weight};

/// The columns that share a scale in FP8.
const FP8_GROUP: usize = 128;

pub struct Samples(ChaCha8Rng);

fn region(bytes: &[u8]) -> Result<Region> {
    let mut arena = Arena::default();
    let region = arena.reserve(bytes.len());
    let mut buffer = Buffer::zeroed(arena.bytes())?;
    buffer[region.range()].copy_from_slice(bytes);
    arena.fill(buffer);
    Ok(region)
}

impl Samples {
    pub fn new() -> Self {
        Self(ChaCha8Rng::seed_from_u64(1))
    }

    /// Mostly plain, and otherwise a tie, a zero, a subnormal f16, one around the flush, or large.
    fn value(&mut self) -> f32 {
        let plain: f32 = self.0.random_range(-2.0..2.0);
        vector::flush(match self.0.random_range(0..32) {
            0..4 => (plain * 8.0).round() / 8.0,
            4 => 0.0,
            5 => plain * 1e-5,
            6 | 7 => plain * 1e-12,
            8 => plain * 30.0,
            _ => plain,
        })
    }

    pub fn rows(&mut self, count: usize, width: usize) -> Rows {
        Rows::from_values(width, (0..count * width).map(|_| self.value()).collect())
    }

    pub fn vector(&mut self, len: usize) -> Result<Vector> {
        Ok(Vector(region(bytemuck::cast_slice(self.rows(1, len).values()))?))
    }

    pub fn weight(&mut self, format: Format, rows: usize, cols: usize) -> Result<Weight> {
        Ok(Weight { region: region(&self.panels(format, rows, cols))?, format, rows, cols })
    }

    /// Any codes, with scales that are finite.
    pub fn panels(&mut self, format: Format, rows: usize, cols: usize) -> Vec<u8> {
        let mut bytes = vec![0; format.matrix_bytes(rows, cols)];
        self.0.fill_bytes(&mut bytes);
        for panel in bytes.chunks_mut(format.panel_bytes(cols)) {
            match format {
                Format::Fp8 => panel
                    .chunks_mut((4 + FP8_GROUP) * PANEL)
                    .for_each(|group| tame(&mut group[..4 * PANEL], Scale::F32)),
                Format::Mxfp8 => panel
                    .chunks_mut((1 + MXFP8_GROUP) * PANEL)
                    .for_each(|group| tame(&mut group[..PANEL], Scale::E8m0)),
                Format::Integer(integer) => {
                    let (header, groups) = panel.split_at_mut(integer.scale.header_bytes());
                    tame(header, Scale::F32);
                    for group in groups.chunks_mut(integer.group_bytes(cols)) {
                        tame(&mut group[..integer.scale.group_bytes()], integer.scale);
                    }
                }
                Format::Planar(planar) => {
                    let layout = planar.layout();
                    panel
                        .chunks_mut(layout.group_bytes())
                        .for_each(|group| tame(&mut group[..layout.scales_at()], Scale::F16));
                }
                Format::F32 | Format::F16 | Format::Bf16 => {
                    let columns: Vec<Column> =
                        (0..cols).map(|_| std::array::from_fn(|_| self.value())).collect();
                    format.encode_panel(&columns, panel);
                }
            }
        }
        format.flush_tiny(cols, &mut bytes);
        bytes
    }
}

/// Narrows the exponents of random scales.
fn tame(scales: &mut [u8], kind: Scale) {
    match kind {
        Scale::F16 => scales.iter_mut().skip(1).step_by(2).for_each(|top| *top &= 0xbb),
        Scale::F32 => {
            scales.iter_mut().skip(3).step_by(4).for_each(|top| *top = *top & 0x83 | 0x38)
        }
        Scale::E8m0 => scales.iter_mut().for_each(|power| *power = 112 + *power % 16),
        Scale::E4m3 => {}
    }
}
