//! Experts described as data, so that whoever runs them need know no model family.

mod bias;
mod location;

use std::fmt;
use std::ops::Range;

use anyhow::{Result, ensure};
use coli_kernels::format::{Encoding, Format};
use coli_kernels::{Activation, Form, Matrix};
use serde::{Deserialize, Serialize};

pub use bias::{Bias, bias_tensor};
pub use location::{ExpertNames, Location};

/// Records start and end on this boundary, as direct I/O needs.
pub const RECORD_ALIGN: usize = 4096;
/// Each matrix of a record starts on a cache line.
const MATRIX_ALIGN: usize = 64;

const MAX_LAYERS: u32 = 4096;
const MAX_EXPERTS: u32 = 65_536;
const MAX_WIDTH: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ExpertId {
    pub layer: u32,
    pub expert: u32,
}

impl fmt::Display for ExpertId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "expert {} of layer {}", self.expert, self.layer)
    }
}

/// All routed experts of a model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    /// The MoE layers, in rising order of [`ExpertLayer::layer`]; dense layers are left out.
    pub layers: Vec<ExpertLayer>,
}

/// The experts of one layer, which are alike in all but their weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpertLayer {
    pub layer: u32,
    pub count: u32,
    /// The length of an expert's input and output, which is usually the model's hidden size.
    pub width: usize,
    /// An expert's intermediate size: the length of the vector between its projections.
    pub inner: usize,
    pub activation: Activation,
    pub names: ExpertNames,
    /// The encodings of the gate, up and down projections.
    pub encodings: [Encoding; 3],
    /// If the projections have biases, their type in a publisher's files. A record has them in f32.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub biases: Option<Encoding>,
}

/// The gated MLP `down(activation(gate x, up x))`, with weights borrowed from a record.
#[derive(Clone, Copy)]
pub struct Expert<'a> {
    pub gate: Matrix<'a>,
    pub up: Matrix<'a>,
    pub down: Matrix<'a>,
    /// What is added to each of the three products, as little-endian f32.
    pub biases: Option<[&'a [[u8; 4]]; 3]>,
    pub activation: Activation,
}

impl Catalog {
    pub fn layer(&self, layer: u32) -> Option<&ExpertLayer> {
        let index = self.layers.binary_search_by_key(&layer, |entry| entry.layer).ok()?;
        Some(&self.layers[index])
    }

    pub fn ids(&self) -> impl Iterator<Item = ExpertId> {
        self.layers.iter().flat_map(|entry| {
            (0..entry.count).map(|expert| ExpertId { layer: entry.layer, expert })
        })
    }

    pub fn resident_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| u64::from(layer.count) * layer.resident_bytes() as u64).sum()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| u64::from(layer.count) * layer.stored_bytes() as u64).sum()
    }

    /// Checks a catalog that came from a peer or a config; every other method relies on this.
    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.layers.is_sorted_by(|a, b| a.layer < b.layer),
            "expert layers are out of order"
        );
        self.layers.iter().try_for_each(ExpertLayer::validate)
    }
}

impl ExpertLayer {
    pub fn validate(&self) -> Result<()> {
        let Self { layer, count, width, inner, .. } = *self;
        ensure!(
            layer < MAX_LAYERS
                && (1..=MAX_EXPERTS).contains(&count)
                && [width, inner].iter().all(|size| (1..=MAX_WIDTH).contains(size)),
            "layer {layer} has {count} experts of {width} x {inner}; the limits are {MAX_LAYERS} layers, {MAX_EXPERTS} experts and widths of {MAX_WIDTH}"
        );
        let readable = self
            .encodings
            .iter()
            .zip(self.shapes())
            .all(|(encoding, (_, cols))| encoding.is_valid(cols));
        let [gate, up, _] = self.formats().map(|format| format.input_form(false));
        let is_float = |own| matches!(own, Encoding::F32 | Encoding::F16 | Encoding::Bf16);
        ensure!(
            readable && self.biases.is_none_or(is_float) && gate.shared_with(up).is_some(),
            "the experts of layer {layer} have an impossible encoding"
        );
        Ok(())
    }

    /// The rows and columns of gate, up and down.
    pub fn shapes(&self) -> [(usize, usize); 3] {
        [(self.inner, self.width), (self.inner, self.width), (self.width, self.inner)]
    }

    pub fn formats(&self) -> [Format; 3] {
        self.encodings.map(Encoding::format)
    }

    /// How this layer's input is quantised, here and on the wire.
    pub fn input_form(&self, exact: bool) -> Form {
        let [gate, up, _] = self.formats().map(|format| format.input_form(exact));
        gate.shared_with(up).unwrap_or(gate)
    }

    /// Where gate, up and down lie in a record.
    pub fn record_ranges(&self) -> [Range<usize>; 3] {
        let (formats, shapes, mut end) = (self.formats(), self.shapes(), 0_usize);
        std::array::from_fn(|index| {
            let start = end.next_multiple_of(MATRIX_ALIGN);
            end = start + formats[index].matrix_bytes(shapes[index].0, shapes[index].1);
            start..end
        })
    }

    /// The weights and biases of one expert.
    pub fn parameters(&self) -> usize {
        3 * self.width * self.inner + self.bias_values()
    }

    fn bias_values(&self) -> usize {
        self.biases.map_or(0, |_| 2 * self.inner + self.width)
    }

    /// Where the biases of gate, up and down lie in a record, one straight after another.
    pub fn bias_ranges(&self) -> Option<[Range<usize>; 3]> {
        let mut end = self.biases.map(|_| self.biases_start())?;
        Some(self.shapes().map(|(rows, _)| {
            end += 4 * rows;
            end - 4 * rows..end
        }))
    }

    fn biases_start(&self) -> usize {
        self.record_ranges()[2].end.next_multiple_of(MATRIX_ALIGN)
    }

    /// The bytes of a record: one expert's panels and biases, padded with zeros to [`RECORD_ALIGN`].
    pub fn resident_bytes(&self) -> usize {
        (self.biases_start() + 4 * self.bias_values()).next_multiple_of(RECORD_ALIGN)
    }

    /// The bytes of one expert in its files.
    pub fn stored_bytes(&self) -> usize {
        if let ExpertNames::Records { .. } = self.names {
            return self.resident_bytes();
        }
        self.stored_parts().map(|(_, bytes)| bytes).sum()
    }

    /// The encoding and the bytes of each of an expert's matrices, and then of its biases.
    pub fn stored_parts(&self) -> impl Iterator<Item = (Encoding, usize)> {
        let biases = self.biases.map(|encoding| (encoding, (1, self.bias_values())));
        let parts = self.encodings.into_iter().zip(self.shapes()).chain(biases);
        parts.map(|(encoding, (rows, cols))| (encoding, encoding.stored_bytes(rows, cols)))
    }

    /// Readies a record for computing; see [`Format::flush_tiny`].
    pub fn flush_tiny(&self, record: &mut [u8]) {
        let matrices = self.formats().into_iter().zip(self.shapes()).zip(self.record_ranges());
        matrices
            .for_each(|((format, (_, cols)), range)| format.flush_tiny(cols, &mut record[range]));
        for range in self.bias_ranges().into_iter().flatten() {
            Format::F32.flush_tiny(1, &mut record[range]);
        }
    }

    /// Borrows an expert from its record, which has at least [`Self::resident_bytes`].
    pub fn view<'a>(&self, record: &'a [u8]) -> Expert<'a> {
        let (formats, shapes, ranges) = (self.formats(), self.shapes(), self.record_ranges());
        let [gate, up, down] = std::array::from_fn(|index| {
            Matrix::new(
                formats[index],
                shapes[index].0,
                shapes[index].1,
                &record[ranges[index].clone()],
            )
        });
        let biases = self.bias_ranges().map(|all| all.map(|range| record[range].as_chunks().0));
        Expert { gate, up, down, biases, activation: self.activation }
    }
}
