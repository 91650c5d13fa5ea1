//! Recording unmasked attention. Its keys and values pass through the card a run at a time, so an
//! image of any size needs the same scratch.

use super::card::Recording;
use super::codes::words;
use super::kernel::Kernel;
use super::memory::CardRows;
use super::schedule::{Access, Job};
use crate::kv_run::KvRun;

/// The queries that one workgroup takes.
const QUERIES: usize = 8;

impl Recording<'_> {
    pub fn unmasked_attention(&mut self, queries: &CardRows, runs: &[KvRun]) -> CardRows {
        let heads = runs[0].heads.len();
        let out = self.rows(queries.rows, queries.width);
        let carried = self.rows(queries.rows, 2 * heads);
        for (index, run) in runs.iter().enumerate() {
            assert_eq!((run.heads.len(), heads * run.head_dim()), (heads, queries.width));
            let entries =
                self.uploaded(run.heads.width(), bytemuck::cast_slice(run.heads.values()));
            let args = words![
                queries.address,
                queries.rows,
                heads,
                run.head_dim(),
                entries.address,
                run.entries,
                out.address,
                carried.address,
                run.scale().to_bits(),
                index == 0,
                index + 1 == runs.len()
            ];
            let job = Job { groups: heads * queries.rows.div_ceil(QUERIES), args: args.into() };
            let access = Access {
                reads: &[&queries.block, &entries.block],
                writes: &[&out.block, &carried.block],
            };
            let work = queries.rows * entries.words();
            self.dispatch(Kernel::UnmaskedAttention, None, vec![job], work, access);
        }
        out
    }
}
