//! The keys and values of unmasked attention. No later step reads them, so they are in no sequence.

use coli_kernels::{Rows, ThreadPool};

use crate::ops::SOFTMAX_RUN;

/// The keys and values of up to [`KvRun::ENTRIES`] consecutive rows, in RAM.
pub struct KvRun {
    /// A head's row has its keys one after another, and then its values, dimension by dimension.
    pub(crate) heads: Rows,
    pub(crate) entries: usize,
}

impl KvRun {
    /// A result depends on where its runs start, so only the last one may be shorter.
    pub const ENTRIES: usize = SOFTMAX_RUN;
    /// A GPU sums each dimension of a head in a thread of its own.
    pub const MAX_HEAD_DIM: usize = 128;

    pub(crate) fn all(threads: &ThreadPool, heads: usize, keys: &Rows, values: &Rows) -> Vec<Self> {
        let head_dim = keys.width() / heads;
        assert!(head_dim <= Self::MAX_HEAD_DIM && keys.width() == values.width());
        let run = |first: usize| {
            let entries = Self::ENTRIES.min(keys.len() - first);
            let heads = Rows::build(threads, heads, 2 * entries * head_dim, |head, out| {
                let own = head * head_dim..(head + 1) * head_dim;
                let (own_keys, own_values) = out.split_at_mut(entries * head_dim);
                for (entry, key) in own_keys.chunks_mut(head_dim).enumerate() {
                    key.copy_from_slice(&keys[first + entry][own.clone()]);
                    for (dim, &value) in values[first + entry][own.clone()].iter().enumerate() {
                        own_values[dim * entries + entry] = value;
                    }
                }
            });
            Self { heads, entries }
        };
        (0..keys.len()).step_by(Self::ENTRIES).map(run).collect()
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.heads.width() / (2 * self.entries)
    }

    /// What queries are multiplied by.
    pub(crate) fn scale(&self) -> f32 {
        1.0 / (self.head_dim() as f32).sqrt()
    }
}
