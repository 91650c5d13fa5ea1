//! The seam below the CPU's matmul, through which other machines take rows of the dense matrices.

use coli_kernels::{Activations, Matrix, Rows};

use crate::weights::Weight;

/// Runs the CPU's dense matmuls, wherever is quickest.
pub trait Offload: Send + Sync {
    /// Names the loaded matrices that may be shared out. Two models have the same `key` only if
    /// their matrices of the same numbers have the same bytes.
    fn adopt(&self, key: &str, groups: Vec<MatmulGroup>);

    /// Gives the bits of [`Matrix::matmul_all`], for adopted matrices and any others.
    fn matmul_all(&self, products: &[(Matrix, &Activations)]) -> Vec<Rows>;

    /// Counts weights that the CPU multiplied without [`Self::matmul_all`].
    fn count_local(&self, bytes: usize);

    fn counts(&self) -> DenseCounts;
}

/// Matrices that a layer is expected to multiply in one call. A wrong guess costs only speed.
pub type MatmulGroup = Vec<NumberedWeight>;

#[derive(Clone)]
pub struct NumberedWeight {
    pub number: u32,
    pub weight: Weight,
}

/// Running totals of the dense weight bytes that have been multiplied, each once a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DenseCounts {
    pub bytes: u64,
    /// The part that workers multiplied.
    pub remote_bytes: u64,
}

impl DenseCounts {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(earlier.bytes),
            remote_bytes: self.remote_bytes.saturating_sub(earlier.remote_bytes),
        }
    }

    pub fn remote_share(self) -> f64 {
        (self.remote_bytes as f64 / self.bytes.max(1) as f64).min(1.0)
    }
}
