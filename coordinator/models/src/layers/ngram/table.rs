//! An embedding table that is read from disk a row at a time.

use anyhow::{Context, Result, ensure};
use coli_checkpoint::gguf::decode_blocks;
use coli_device::Vector;
use coli_kernels::format::{Dtype, Element, FP8_FACTOR, MXFP8_GROUP, widen_e8m0};
use coli_kernels::{Rows, vector};
use rayon::prelude::*;

use crate::on_disk::OnDisk;
use crate::scope::Scope;

pub struct Table {
    shards: Vec<OnDisk>,
    rows_per_shard: usize,
    width: usize,
    /// A table has these if it is FP8.
    scales: Option<Scales>,
}

enum Scales {
    /// One number for the whole table.
    Whole(Vector),
    /// An E8M0 byte for each 32 columns of a row.
    ByRow(OnDisk),
}

impl Table {
    /// A table in one tensor or in numbered shards, with one scale.
    pub fn sharded(scope: &Scope, rows: usize, width: usize, shards: usize) -> Result<Self> {
        let whole = scope.has("weight") == Some(true);
        // No key of a GGUF says how far its table is padded.
        let stated = scope.shape("weight").filter(|_| scope.is_gguf()).and_then(<[usize]>::first);
        let rows = stated.map_or(rows, |&stated| stated.max(1));
        let rows_per_shard = if whole { rows } else { rows.div_ceil(shards) };
        let shard = |(index, first): (usize, usize)| {
            let name = if whole { "weight".to_owned() } else { format!("shard_{index}.weight") };
            scope.on_disk(&name, &[rows_per_shard.min(rows - first), width])
        };
        let shards: Vec<_> = (0..rows).step_by(rows_per_shard).enumerate().map(shard).collect();
        let fp8 = shards.iter().flat_map(OnDisk::tensor).any(|tensor| tensor.dtype == Dtype::E4m3);
        ensure!(width > 0, "config.json gives the n-gram table no width");
        let scales = fp8.then(|| Scales::Whole(scope.vector("weight_scale", &[1])));
        Ok(Self { shards, rows_per_shard, width, scales })
    }

    /// A table in one tensor, which is MXFP8 as published.
    pub fn scaled_by_row(scope: &Scope, rows: usize, width: usize) -> Self {
        let weights = scope.on_disk("weight", &[rows, width]);
        let fp8 = weights.tensor().is_none_or(|tensor| tensor.dtype == Dtype::E4m3);
        let scales = || scope.scales_on_disk("scale", &[rows, width.div_ceil(MXFP8_GROUP)]);
        let scales = fp8.then(scales).map(Scales::ByRow);
        Self { shards: vec![weights], rows_per_shard: rows, width, scales }
    }

    /// These rows, side by side in rows of `joined` values.
    pub fn read(&self, rows: &[i64], joined: usize) -> Result<Rows> {
        let mut values = vec![0.0; rows.len() * self.width];
        let reads = values.par_chunks_mut(self.width).zip(rows);
        reads.try_for_each(|(out, &row)| self.read_row(row, out))?;
        Ok(Rows::from_values(joined, values))
    }

    fn read_row(&self, row: i64, out: &mut [f32]) -> Result<()> {
        let row = usize::try_from(row).unwrap_or(usize::MAX);
        let shard = self.shards.get(row / self.rows_per_shard).context(
            "an n-gram's row lies outside its table, so the hash tensors are damaged; download the model again",
        )?;
        let blocks = shard.tensor().and_then(|tensor| tensor.blocks);
        let element = shard.tensor().and_then(|tensor| tensor.element()).unwrap_or(Element::Fp8);
        let mut bytes =
            vec![0; blocks.map_or(self.width * element.bytes(), |own| own.row_bytes(self.width))];
        shard.read(row % self.rows_per_shard * bytes.len(), &mut bytes)?;
        match blocks {
            Some(encoding) => decode_blocks(encoding, &bytes, out),
            None => element.decode(&bytes, out),
        }
        match self.scales.as_ref().filter(|_| element == Element::Fp8) {
            Some(Scales::Whole(scale)) => vector::scale(out, scale[0] * FP8_FACTOR),
            Some(Scales::ByRow(scales)) => {
                let mut own = vec![0; self.width.div_ceil(MXFP8_GROUP)];
                scales.read(row * own.len(), &mut own)?;
                for (group, scale) in out.chunks_mut(MXFP8_GROUP).zip(own) {
                    vector::scale(group, widen_e8m0(scale) * FP8_FACTOR);
                }
                vector::flush_all(out);
            }
            None => {}
        }
        Ok(())
    }
}
