//! Finding a matrix that lies column after column, as `transformers` saves gpt-oss's experts.

use anyhow::{Result, ensure};
use coli_kernels::format::{Encoding, Evidence};

use super::{Parts, Stored};
use crate::{Checkpoint, Slice};

impl Checkpoint {
    pub(super) fn resolve_transposed(&self, slice: &Slice) -> Result<Stored> {
        let (name, (rows, cols)) = (&slice.tensor, slice.shape);
        let tensor = self.shaped(name, &slice.stacked(cols, rows))?;
        ensure!(
            tensor.element().is_some(),
            "tensor {name} is transposed, so it must be BF16, F16 or F32, and not {}",
            tensor.dtype
        );
        let evidence = Evidence::Dtypes { weights: tensor.dtype, scales: None };
        let encoding = Encoding::recognise(&evidence, cols)?;
        let (index, len) = (slice.stack.unwrap_or((0, 1)).0, encoding.stored_bytes(rows, cols));
        let whole = Stored {
            encoding,
            rows,
            cols,
            step: 1,
            scale_phase: 0,
            column_stride: Some(rows),
            extents: Parts { weights: tensor.extent.part(index * len, len), ..Parts::default() },
            checksum: None,
            tensors: vec![tensor.index],
        };
        Ok(whole.select(slice.first, slice.step, slice.rows))
    }
}
