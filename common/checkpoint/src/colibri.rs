//! colibri's containers, in which a quantised matrix `NAME` has its f32 scales in `NAME.qs`.

use coli_kernels::format::{Dtype, FlatSizes};

use crate::{Checkpoint, Slice, Tensor};

/// The matrix's scales and the sizes that tell its encoding, if it is stored in colibri's way.
pub(crate) fn scales_and_sizes<'a>(
    checkpoint: &'a Checkpoint,
    slice: &Slice,
    weights: &Tensor,
) -> Option<(&'a Tensor, FlatSizes<'a>)> {
    if weights.element().is_some() || slice.stack.is_some() {
        return None;
    }
    let scales = checkpoint.tensor(&format!("{}.qs", slice.tensor))?;
    let (rows, cols) = slice.shape;
    let sizes = FlatSizes {
        rows,
        cols,
        weight_bytes: weights.extent.len,
        scale_bytes: scales.extent.len,
        stamp: checkpoint.stamps.get(&slice.tensor).map(String::as_str),
    };
    (scales.dtype == Dtype::F32).then_some((scales, sizes))
}
