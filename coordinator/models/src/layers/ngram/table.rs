//! An embedding table that is read from disk a row at a time.

use anyhow::{Context, Result, ensure};
use coli_checkpoint::gguf::decode_blocks;
use coli_device::Vector;
use coli_kernels::format::{Dtype, Element, FP8_FACTOR};
use coli_kernels::{Rows, vector};
use rayon::prelude::*;

use crate::on_disk::OnDisk;
use crate::scope::Scope;

pub struct Table {
    shards: Vec<OnDisk>,
    rows_per_shard: usize,
    width: usize,
    /// One number for the whole table, if that is FP8.
    scale: Option<Vector>,
}

impl Table {
    pub fn new(scope: &Scope, rows: usize, width: usize, shards: usize) -> Result<Self> {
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
        Ok(Self {
            shards,
            rows_per_shard,
            width,
            scale: fp8.then(|| scope.vector("weight_scale", &[1])),
        })
    }

    /// These rows, each `together` of them side by side.
    pub fn read(&self, rows: &[i64], together: usize) -> Result<Rows> {
        let mut values = vec![0.0; rows.len() * self.width];
        let reads = values.par_chunks_mut(self.width).zip(rows);
        reads.try_for_each(|(out, &row)| self.read_row(row, out))?;
        Ok(Rows::from_values(together * self.width, values))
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
        if let (Element::Fp8, Some(scale)) = (element, &self.scale) {
            vector::scale(out, scale[0] * FP8_FACTOR);
        }
        Ok(())
    }
}
