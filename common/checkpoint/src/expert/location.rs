//! From an expert's number to its bytes, and from those bytes to a record.

use anyhow::{Context, Result, ensure};
use coli_kernels::format::Encoding;
use serde::{Deserialize, Serialize};

use super::{Bias, ExpertId, ExpertLayer};
use crate::{Checkpoint, Extent, MANIFEST_FILE, Slice, Stored, checksum};

/// The tensors that hold a layer's experts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExpertNames {
    /// Each expert has three tensors, in whose names `{e}` stands for its number.
    Separate { gate: String, up: String, down: String },
    /// Two tensors hold all experts. Gate rows come before up rows, or alternate with them.
    Stacked { gate_up: String, down: String, interleaved: bool },
    /// Two tensors hold all experts, each matrix transposed. Gates and ups alternate.
    Transposed { gate_up: String, down: String },
    /// Three tensors hold all experts, one for each projection, as in a GGUF.
    Stacks { gate: String, up: String, down: String },
    /// One tensor of our container holds a record for each expert.
    Records { tensor: String },
}

/// The reads that fetch one expert.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub id: ExpertId,
    /// The ranges to read, in file order and with neighbours merged.
    pub extents: Vec<Extent>,
    /// The record's checksum, if the only extent is a finished record that needs no repacking.
    pub checksum: Option<u64>,
    /// The gate, up and down projections to repack. A finished record has none.
    pub matrices: Vec<Stored>,
    /// Their biases, if they have any.
    pub biases: Vec<Bias>,
}

impl Location {
    /// The [`crate::Tensor::index`] of each of a publisher's tensors that holds a part of it.
    pub fn tensors(&self) -> impl Iterator<Item = usize> {
        let matrices = self.matrices.iter().flat_map(Stored::tensors).copied();
        matrices.chain(self.biases.iter().map(|bias| bias.tensor))
    }

    /// Checks a finished record against its checksum.
    pub fn verify(&self, record: &[u8]) -> Result<()> {
        let sound = self.checksum.is_none_or(|expected| checksum(record) == expected);
        ensure!(sound, "{} fails its checksum", self.id);
        Ok(())
    }
}

/// The extents that have been read, in file order, each with its bytes.
#[derive(Clone, Default)]
struct Parts<'a>(Vec<(Extent, &'a [u8])>);

impl<'a> Parts<'a> {
    fn bytes(&self, wanted: Extent) -> &'a [u8] {
        let starts_before = |run: &Extent| (run.file, run.offset) <= (wanted.file, wanted.offset);
        let (run, bytes) = self.0[self.0.partition_point(|(run, _)| starts_before(run)) - 1];
        &bytes[(wanted.offset - run.offset) as usize..][..wanted.len as usize]
    }
}

/// Sorts extents, and joins those that touch or overlap.
fn merged(mut extents: Vec<Extent>) -> Vec<Extent> {
    extents.sort_unstable();
    extents.dedup_by(|next, run| {
        let touches = next.file == run.file && next.offset <= run.end();
        if touches {
            run.len = run.len.max(next.end() - run.offset);
        }
        touches
    });
    extents
}

impl ExpertLayer {
    /// One expert's gate, up and down projections in a publisher's tensors, or `None` for records.
    pub fn slices(&self, expert: u32) -> Option<[Slice; 3]> {
        let Self { width, inner, .. } = *self;
        let stacked = |name: &str, rows, cols| {
            Slice::new(name, rows, cols).in_stack(expert as usize, self.count as usize)
        };
        let joined = |gate_up: &str, down: &str, interleaved| {
            let (up_first, step) = if interleaved { (1, 2) } else { (inner, 1) };
            let half = |first| stacked(gate_up, 2 * inner, width).select(first, step, inner);
            [half(0), half(up_first), stacked(down, width, inner)]
        };
        match &self.names {
            ExpertNames::Separate { gate, up, down } => {
                let slice = |name: &str, rows, cols| {
                    Slice::new(name.replace("{e}", &expert.to_string()), rows, cols)
                };
                Some([
                    slice(gate, inner, width),
                    slice(up, inner, width),
                    slice(down, width, inner),
                ])
            }
            ExpertNames::Stacked { gate_up, down, interleaved } => {
                Some(joined(gate_up, down, *interleaved))
            }
            ExpertNames::Transposed { gate_up, down } => {
                Some(joined(gate_up, down, true).map(|slice| Slice { transposed: true, ..slice }))
            }
            ExpertNames::Stacks { gate, up, down } => Some([
                stacked(gate, inner, width),
                stacked(up, inner, width),
                stacked(down, width, inner),
            ]),
            ExpertNames::Records { .. } => None,
        }
    }

    /// Finds the bytes of one expert, without reading any.
    pub fn locate(&self, checkpoint: &Checkpoint, expert: u32) -> Result<Location> {
        let id = ExpertId { layer: self.layer, expert };
        ensure!(expert < self.count, "there is no {id}");
        let Some(slices) = self.slices(expert) else {
            return self.locate_record(checkpoint, id);
        };
        let matrices =
            slices.iter().map(|slice| checkpoint.resolve(slice)).collect::<Result<Vec<_>>>()?;
        for ((slice, stored), expected) in slices.iter().zip(&matrices).zip(self.encodings) {
            let (name, found) = (&slice.tensor, stored.encoding);
            ensure!(
                found == expected,
                "tensor {name} is {found}, but the layer's first expert is {expected}"
            );
        }
        let biased = slices.iter().filter(|_| self.biases.is_some());
        let biases = biased.map(|slice| Bias::of(checkpoint, slice)).collect::<Result<Vec<_>>>()?;
        let extents = matrices.iter().flat_map(Stored::extents);
        let extents = merged(extents.chain(biases.iter().map(|bias| bias.extent)).collect());
        Ok(Location { id, extents, checksum: None, matrices, biases })
    }

    fn locate_record(&self, checkpoint: &Checkpoint, id: ExpertId) -> Result<Location> {
        let listed = checkpoint.manifest().and_then(|manifest| manifest.experts.get(&id.layer));
        let listed = listed.filter(|listed| listed.formats.map(Encoding::Packed) == self.encodings);
        let (tensor, &checksum) = listed
            .and_then(|listed| Some((&listed.tensor, listed.checksums.get(id.expert as usize)?)))
            .with_context(|| format!("{MANIFEST_FILE} does not list {id}"))?;
        let size = self.resident_bytes();
        let records = checkpoint.shaped(tensor, &[self.count as usize, size])?.extent;
        ensure!(records.len == u64::from(self.count) * size as u64, "tensor {tensor} must be U8");
        let extents = vec![records.part(id.expert as usize * size, size)];
        Ok(Location {
            id,
            extents,
            checksum: Some(checksum),
            matrices: Vec::new(),
            biases: Vec::new(),
        })
    }

    /// Makes a record, which has [`Self::resident_bytes`] and need not be zeroed. `read` supplies the
    /// bytes of each of the location's extents, in their order. A finished record is only copied,
    /// and still needs [`Location::verify`].
    ///
    /// Each matrix is repacked as soon as its bytes are there, so the drive need not wait for the
    /// CPU, nor the CPU for all of the reads.
    pub fn assemble<'a>(
        &self,
        location: &Location,
        mut read: impl FnMut(&Extent) -> Result<&'a [u8]>,
        record: &mut [u8],
    ) -> Result<()> {
        if location.checksum.is_some() {
            record.copy_from_slice(read(&location.extents[0])?);
            return Ok(());
        }
        let (mut waiting, mut rest, mut end) = (Vec::new(), &mut *record, 0);
        for (stored, range) in location.matrices.iter().zip(self.record_ranges()) {
            let (gap, panels) = rest.split_at_mut(range.start - end);
            gap.fill(0);
            let own;
            ((own, rest), end) = (panels.split_at_mut(range.len()), range.end);
            waiting.push((stored, own));
        }
        rest.fill(0);
        let mut parts = Parts::default();
        rayon::in_place_scope(|scope| {
            for extent in &location.extents {
                parts.0.push((*extent, read(extent)?));
                let is_there = |own: Extent| (own.file, own.end()) <= (extent.file, extent.end());
                for (stored, out) in waiting.extract_if(.., |(own, _)| own.extents().all(is_there))
                {
                    let parts = parts.clone();
                    let mut pack = move || stored.pack(|wanted| parts.bytes(wanted), out);
                    if stored.is_small() { pack() } else { scope.spawn(move |_| pack()) }
                }
            }
            anyhow::Ok(())
        })?;
        for (bias, range) in location.biases.iter().zip(self.bias_ranges().into_iter().flatten()) {
            bias.widen(parts.bytes(bias.extent), &mut record[range]);
        }
        Ok(())
    }

    /// Reads one expert's record with plain reads.
    pub fn read(&self, checkpoint: &Checkpoint, expert: u32) -> Result<Vec<u8>> {
        let location = self.locate(checkpoint, expert)?;
        let mut parts = location
            .extents
            .iter()
            .map(|&extent| checkpoint.read(extent))
            .collect::<Result<Vec<_>>>()?;
        if location.checksum.is_some() {
            let record = parts.swap_remove(0);
            let damaged = |_| checkpoint.damaged(location.extents[0].file, location.id);
            return location.verify(&record).map_err(damaged).map(|()| record);
        }
        let mut record = vec![0; self.resident_bytes()];
        let mut parts = parts.iter();
        let next = |_: &Extent| Ok(parts.next().expect("each extent was read").as_slice());
        self.assemble(&location, next, &mut record)?;
        Ok(record)
    }
}

#[cfg(test)]
mod tests {
    use coli_kernels::Activation;
    use coli_testkit::checkpoints::{Tensor, safetensors};

    use super::*;

    const WIDTH: usize = 700;
    const INNER: usize = 330;

    /// The second of two experts, in tensors whose values count up from 0.
    fn second_expert(names: ExpertNames, shapes: [[usize; 3]; 2]) -> (ExpertLayer, Vec<u8>) {
        let tensor = |name, shape: &[usize]| {
            let values = (0..shape.iter().product()).map(|index: usize| index as f32);
            Tensor::new(name, "F32", shape, values.flat_map(f32::to_le_bytes).collect())
        };
        let tensors = [
            tensor("gate_up", &shapes[0]),
            tensor("down", &shapes[1]),
            tensor("gate_up_bias", &[2, 2 * INNER]),
            tensor("down_bias", &[2, WIDTH]),
        ];
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("model.safetensors"), safetensors(&tensors)).unwrap();
        let config = r#"{"model_type": "test", "num_hidden_layers": 1}"#;
        std::fs::write(folder.path().join(crate::CONFIG_FILE), config).unwrap();
        let layer = ExpertLayer {
            layer: 0,
            count: 2,
            width: WIDTH,
            inner: INNER,
            activation: Activation::Silu,
            names,
            encodings: [Encoding::F32; 3],
            biases: Some(Encoding::F32),
        };
        let record = layer.read(&Checkpoint::open(folder.path()).unwrap(), 1).unwrap();
        (layer, record)
    }

    #[test]
    fn an_expert_that_is_repacked_in_many_pieces_keeps_every_weight_and_bias() {
        for transposed in [false, true] {
            let (gate_up, down) = ("gate_up".into(), "down".into());
            let (layer, record) = if transposed {
                let shapes = [[2, WIDTH, 2 * INNER], [2, INNER, WIDTH]];
                second_expert(ExpertNames::Transposed { gate_up, down }, shapes)
            } else {
                let shapes = [[2, 2 * INNER, WIDTH], [2, WIDTH, INNER]];
                second_expert(ExpertNames::Stacked { gate_up, down, interleaved: true }, shapes)
            };
            let expert = layer.view(&record);
            let matrices = [(expert.gate, 0, 2), (expert.up, 1, 2), (expert.down, 0, 1)];
            for ((matrix, first, step), bias) in matrices.into_iter().zip(expert.biases.unwrap()) {
                let (rows, cols) = (step * matrix.rows(), matrix.cols());
                let mut values = vec![0.0; cols];
                assert_eq!(bias.len(), matrix.rows());
                for (own, row) in (first..rows).step_by(step).enumerate() {
                    matrix.read_row(own, &mut values);
                    let place = |col| if transposed { col * rows + row } else { row * cols + col };
                    assert!((0..cols).all(|col| values[col] == (rows * cols + place(col)) as f32));
                    assert_eq!(f32::from_le_bytes(bias[own]), (rows + row) as f32);
                }
            }
        }
    }
}
