//! Every listed encoding is held to its reference decoder. The other tests of the crate get their
//! random matrices here too.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::Matrix;
use crate::format::Element;

/// The whole-matrix factor of every test matrix.
pub const FACTOR: f32 = 3.0;

pub struct StoredRow<'a> {
    pub weights: &'a [u8],
    pub scales: &'a [u8],
}

pub fn encodings() -> Vec<Encoding> {
    let colibri = [(8, 0), (4, 0), (4, 16), (4, 48), (4, 64), (4, 96), (4, 128), (3, 64), (2, 0)];
    let others = [
        Encoding::F32,
        Encoding::F16,
        Encoding::Bf16,
        Encoding::Fp8(BlockScale::F32),
        Encoding::Fp8(BlockScale::Bf16),
        Encoding::Fp8(BlockScale::E8m0),
        Encoding::Fp8Rows(BlockScale::F32),
        Encoding::Mxfp8,
        Encoding::CompressedInt4 { group: 32 },
        Encoding::Mxfp4,
        Encoding::Nvfp4,
        Encoding::E8,
    ];
    let ours = [Format::INT4, Format::INT8].map(Encoding::Packed);
    colibri
        .map(|(bits, group)| Encoding::Colibri { bits, group })
        .into_iter()
        .chain(others)
        .chain(ours)
        .chain(Ggml::all().map(Encoding::Ggml))
        .collect()
}

/// The `index`th field of `bits` bits, counting from the low bits of each byte.
pub fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    bytes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1)
}

/// A float with a sign bit, `exponent_bits` and `mantissa_bits`, subnormals and no infinity.
fn minifloat(code: u8, exponent_bits: u32, mantissa_bits: u32) -> f64 {
    let fraction = f64::from(code % (1 << mantissa_bits)) / f64::from(1 << mantissa_bits);
    let exponent = i32::from(code >> mantissa_bits) % (1 << exponent_bits);
    let bias = (1 << (exponent_bits - 1)) - 1;
    let magnitude = (fraction + f64::from(exponent.min(1))) * 2_f64.powi(exponent.max(1) - bias);
    if code >> (exponent_bits + mantissa_bits) == 1 { -magnitude } else { magnitude }
}

pub fn e2m1(nibble: u8) -> f64 {
    minifloat(nibble, 2, 1)
}

pub fn e4m3(byte: u8) -> f64 {
    minifloat(byte, 4, 3)
}

pub fn e8m0(byte: u8) -> f64 {
    2_f64.powi(i32::from(byte) - 127)
}

pub fn floats(rng: &mut ChaCha8Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0) * rng.random_range(0.0..2.0)).collect()
}

pub fn encoded(element: Element, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * element.bytes()];
    element.encode(values, &mut bytes);
    bytes
}

/// A whole matrix as it lies in a file.
pub struct StoredMatrix {
    pub encoding: Encoding,
    pub rows: usize,
    pub cols: usize,
    pub weights: Vec<u8>,
    pub scales: Vec<u8>,
}

impl StoredMatrix {
    /// Makes finite weights, in at least `cols` columns. `fill` gives every code one extreme byte,
    /// which would expose a sum that overflows.
    pub fn random(
        rng: &mut ChaCha8Rng,
        encoding: Encoding,
        rows: usize,
        cols: usize,
        fill: Option<u8>,
    ) -> Self {
        let cols = (cols..).find(|&cols| encoding.is_valid(cols)).unwrap();
        let mut weights = match (encoding, encoding.format().element()) {
            (Encoding::Packed(format), _) => {
                let source = Self::random(rng, Encoding::F32, rows, cols, None).panels();
                let mut panels = vec![0; format.matrix_bytes(rows, cols)];
                Matrix::new(Format::F32, rows, cols, &source).convert_into(format, &mut panels);
                panels
            }
            (_, Some(element)) if element != Element::Fp8 => {
                encoded(element, &floats(rng, rows * cols))
            }
            _ => (0..rows * encoding.row_bytes(cols))
                .map(|_| fill.unwrap_or_else(|| rng.random()))
                .collect(),
        };
        if encoding == Encoding::E8 {
            weights.chunks_mut(98).for_each(|block| block[97] = 0x2c);
        }
        if let Encoding::Ggml(ggml) = encoding {
            ggml::make_scales_ordinary(ggml, &mut weights);
        }
        let scale_bytes = rows.div_ceil(encoding.rows_per_scale()) * encoding.scale_row_bytes(cols);
        let scales = match encoding {
            Encoding::Mxfp4
            | Encoding::Mxfp8
            | Encoding::Nvfp4
            | Encoding::Fp8(BlockScale::E8m0) => {
                (0..scale_bytes).map(|_| rng.random_range(112..127)).collect()
            }
            Encoding::Fp8(BlockScale::Bf16) | Encoding::CompressedInt4 { .. } => {
                encoded(Element::Bf16, &floats(rng, scale_bytes / 2))
            }
            _ => encoded(Element::F32, &floats(rng, scale_bytes / 4)),
        };
        Self { encoding, rows, cols, weights, scales }
    }

    pub fn panels(&self) -> Vec<u8> {
        let Self { encoding, rows, cols, ref weights, ref scales } = *self;
        let mut panels = vec![0; encoding.format().matrix_bytes(rows, cols)];
        Source { encoding, rows, cols, step: 1, scale_phase: 0, weights, scales, factor: FACTOR }
            .pack(&mut panels);
        panels
    }

    pub fn view<'a>(&self, panels: &'a [u8]) -> Matrix<'a> {
        Matrix::new(self.encoding.format(), self.rows, self.cols, panels)
    }

    /// One row by the reference decoder.
    pub fn reference_row(&self, row: usize) -> Vec<f64> {
        let Self { encoding, cols, .. } = *self;
        if let Encoding::Packed(_) = encoding {
            return read_row(self.view(&self.weights), row).into_iter().map(f64::from).collect();
        }
        let scale_row = row / encoding.rows_per_scale();
        let stored = StoredRow {
            weights: &self.weights[row * encoding.row_bytes(cols)..],
            scales: &self.scales[scale_row * encoding.scale_row_bytes(cols)..],
        };
        encoding.with_codec(|codec| (0..cols).map(|col| codec.decode(&stored, col)).collect())
    }

    /// Each product of a code and its scales is exact in f64, so only the rounding to f32 is left.
    fn assert_repacks_without_loss(&self) {
        let panels = self.panels();
        for row in 0..self.rows {
            let expected: Vec<f32> = self.reference_row(row).iter().map(|&w| w as f32).collect();
            assert_eq!(read_row(self.view(&panels), row), expected, "{} row {row}", self.encoding);
        }
    }
}

pub fn read_row(matrix: Matrix, row: usize) -> Vec<f32> {
    let mut weights = vec![0.0; matrix.cols()];
    matrix.read_row(row, &mut weights);
    weights
}

/// Decodes one stored row, on which the reference decoder and the panels must agree.
pub fn decode_row(encoding: Encoding, cols: usize, weights: &[u8], scales: &[u8]) -> Vec<f32> {
    let stored =
        StoredMatrix { encoding, rows: 1, cols, weights: weights.into(), scales: scales.into() };
    assert_eq!(encoding.stored_bytes(1, cols), weights.len() + scales.len());
    stored.assert_repacks_without_loss();
    read_row(stored.view(&stored.panels()), 0)
}

#[test]
fn every_encoding_repacks_without_loss() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    for encoding in encodings() {
        for (rows, cols) in [(1, 1), (17, 75), (131, 300)] {
            StoredMatrix::random(&mut rng, encoding, rows, cols, None)
                .assert_repacks_without_loss();
        }
    }
}

#[test]
fn a_short_last_panel_repeats_its_last_row() {
    let (weights, scales) = (encoded(Element::F32, &[1.0, 2.0]), Vec::new());
    let panels =
        StoredMatrix { encoding: Encoding::F32, rows: 2, cols: 1, weights, scales }.panels();
    assert_eq!(panels, encoded(Element::F32, &[&[1.0][..], &[2.0; 15]].concat()));
}

#[test]
fn dtypes_name_the_publishers_encodings() {
    use Dtype::*;
    let recognise = |weights, scales, cols| {
        Encoding::recognise(&Evidence::Dtypes { weights, scales }, cols).map_err(|e| e.to_string())
    };
    for (weights, scales, expected) in [
        (F32, None, Encoding::F32),
        (F16, None, Encoding::F16),
        (Bf16, None, Encoding::Bf16),
        (E4m3, Some(F32), Encoding::Fp8(BlockScale::F32)),
        (E4m3, Some(Bf16), Encoding::Fp8(BlockScale::Bf16)),
        (E4m3, Some(E8m0), Encoding::Fp8(BlockScale::E8m0)),
        (I8, Some(E8m0), Encoding::Mxfp4),
        (U8, Some(U8), Encoding::Mxfp4),
        (U8, Some(E4m3), Encoding::Nvfp4),
    ] {
        assert_eq!(recognise(weights, scales, 64), Ok(expected));
    }
    let refusal = |weights, scales, cols| recognise(weights, scales, cols).unwrap_err();
    assert_eq!(refusal(E4m3, None, 64), "it is F8_E4M3, and its scales are missing");
    assert_eq!(refusal(I32, Some(F16), 64), "it is I32 with F16 scales, which is not supported");
    assert_eq!(refusal(U8, Some(U8), 48), "it cannot be mxfp4 with 48 columns");
}

fn by_sizes(
    (rows, cols): (usize, usize),
    weight_bytes: u64,
    scale_bytes: u64,
    stamp: Option<&str>,
) -> Result<Encoding> {
    let sizes = FlatSizes { rows, cols, weight_bytes, scale_bytes, stamp };
    Encoding::recognise(&Evidence::Sizes(sizes), cols)
}

#[test]
fn colibris_published_sizes_are_told_apart() {
    let expert = |weights, scales: u64| by_sizes((2048, 6144), weights, scales * 4, None).unwrap();
    assert_eq!(expert(6_291_456, 196_608), Encoding::Colibri { bits: 4, group: 64 });
    assert_eq!(expert(6_291_456, 2048), Encoding::Colibri { bits: 4, group: 0 });
    assert_eq!(expert(4_718_592, 196_608), Encoding::Colibri { bits: 3, group: 64 });
    assert_eq!(expert(3_145_728, 2048), Encoding::Colibri { bits: 2, group: 0 });
    assert_eq!(expert(2048 * 24 * 98, 1), Encoding::E8);
    assert!(by_sizes((2048, 6144), 6_291_456, 4 * 2047, None).is_err());
}

#[test]
fn a_stamp_breaks_a_tie_and_may_not_contradict() {
    let o_proj = |stamp| by_sizes((6144, 16384), 6144 * 16384, 6144 * 4, stamp);
    assert_eq!(o_proj(None).unwrap(), Encoding::Colibri { bits: 8, group: 0 });
    assert_eq!(o_proj(Some("fp8-e4m3-b128")).unwrap(), Encoding::Fp8(BlockScale::F32));
    assert!(o_proj(Some("int4-row")).unwrap_err().to_string().contains("contradicts"));
    assert!(o_proj(Some("int4-rans256-g0")).unwrap_err().to_string().contains("archive"));
}
