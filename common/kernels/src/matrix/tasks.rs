//! Cutting a region's matmuls into tasks. The cut decides the speed, and never the bits.
#![allow(unsafe_code)]

use std::ops::Range;

use coli_host::STRIPE_BYTES;
use smallvec::{SmallVec, smallvec};

use super::Matrix;
use crate::format::PANEL;
use crate::simd::{Kernel, Tile, TilePart};
use crate::{Activations, Load, Rows, ThreadPool, vector};

/// A task may take this many bytes of weights, so that its streams can reach full speed.
const MAX_TASK_WEIGHT_BYTES: usize = 320 * 1024;
/// A task with fewer bytes of weights than this would be done sooner than it is handed out.
const MIN_TASK_WEIGHT_BYTES: usize = 32 * 1024;
/// With the next limit, this keeps the results of a prefill task in the L2 cache.
pub(super) const MAX_TASK_TOKENS: usize = 128;
const MAX_PREFILL_PANELS: usize = 16;

/// A region's lists lie on the stack, unless it has more matrices than a token has experts.
type PerProduct<T> = SmallVec<[T; 16]>;

/// One matmul of a region. `out` has a row for each token, and `key` tells the task what it needs.
pub struct Product<'a, K, T> {
    pub key: K,
    pub matrix: Matrix<'a>,
    pub out: Tile<'a, T>,
}

/// How many tokens, and how many of a matrix's rows, one task takes.
#[derive(Clone, Copy)]
struct TaskShape {
    tokens: usize,
    rows: usize,
}

/// A product in parts. Those with the same weights have consecutive numbers, and so share a cache.
/// Each task works out its own part, since listing them all would keep 127 threads waiting.
struct Cut<'a, K, T> {
    product: Product<'a, K, T>,
    shape: TaskShape,
    token_parts: usize,
}

// SAFETY: threads share a cut only to read its key and to take disjoint parts of its tile.
unsafe impl<K: Sync, T: Send> Sync for Cut<'_, K, T> {}

/// Consecutive parts of one cut, whose weights lie on one node.
struct Run {
    node: usize,
    cut: usize,
    parts: Range<usize>,
    /// The region's tasks before these.
    first_task: usize,
}

impl<K, T> Cut<'_, K, T> {
    /// Lists every part once, on the node that holds the middle of its weights.
    fn add_runs(&self, cut: usize, nodes: usize, runs: &mut PerProduct<Run>) {
        let Matrix { format, rows, cols, bytes } = self.product.matrix;
        let (size, count) =
            (format.matrix_bytes(self.shape.rows, cols), rows.div_ceil(self.shape.rows));
        let mut first = 0;
        while first < count {
            let middle = bytes.as_ptr().addr() + first * size + size / 2;
            let in_stripe = (STRIPE_BYTES - middle % STRIPE_BYTES).div_ceil(size);
            let end = if nodes == 1 { count } else { count.min(first + in_stripe) };
            let parts = first * self.token_parts..end * self.token_parts;
            runs.push(Run { node: coli_host::node_of(middle, nodes), cut, parts, first_task: 0 });
            first = end;
        }
    }
}

/// The size of the fewest equal parts of `total` that are within `most`, in whole `unit`s. A short
/// last task would leave its thread idle.
fn even_part(total: usize, most: usize, unit: usize) -> usize {
    let units = total.div_ceil(unit).max(1);
    units.div_ceil(units.div_ceil((most / unit).max(1))) * unit
}

impl Matrix<'_> {
    fn task_shape(&self, tokens: usize, region: Load, threads: usize) -> TaskShape {
        let (tiling, panel_bytes) =
            (Kernel::selected().tiling(), self.format.panel_bytes(self.cols));
        // The more threads, the likelier it is that one of them is left with the last task.
        let tasks_per_thread = match region.is_decode() {
            true => threads.clamp(2, 4),
            false => 8,
        };
        let share = region.token_bytes / (threads * tasks_per_thread);
        let bytes = share / tokens.clamp(1, MAX_TASK_TOKENS);
        let panels = bytes.clamp(MIN_TASK_WEIGHT_BYTES, MAX_TASK_WEIGHT_BYTES) / panel_bytes;
        let is_gemv = tokens <= tiling.integer_gemv_tokens;
        let panels = if is_gemv { panels } else { panels.min(MAX_PREFILL_PANELS) };
        // Streams read faster, so they are given up only where threads would else have no task.
        let streams = match self.format.element() {
            Some(_) => tiling.float_streams,
            None => tiling.integer_streams,
        };
        let unit = streams.min(panels.max(bytes / panel_bytes)).max(1);
        let rows = even_part(self.rows, panels * PANEL, unit * PANEL);
        let most_tokens = (share / (rows / PANEL * panel_bytes)).min(MAX_TASK_TOKENS);
        TaskShape { tokens: even_part(tokens, most_tokens, tiling.tokens), rows }
    }

    /// Cuts the products into parts, and calls `task` with each and its rows of the matrix, in one
    /// parallel region. Each part starts on the node that holds its weights.
    #[track_caller]
    pub fn for_each_part<'a, K: Copy + Sync, T: Send + 'a>(
        thread_pool: &ThreadPool,
        products: impl IntoIterator<Item = Product<'a, K, T>>,
        task: impl Fn(K, Matrix, TilePart<T>) + Sync,
    ) {
        let products: PerProduct<_> =
            products.into_iter().filter(|one| one.out.rows() > 0).collect();
        let load = Load::of(products.iter().map(|one| (one.matrix.bytes.len(), one.out.rows())));
        let (mut cuts, mut runs) =
            (PerProduct::with_capacity(products.len()), PerProduct::with_capacity(products.len()));
        for product in products {
            // The heads or experts of a decode step are all cut alike.
            let size = |one: &Product<K, T>| {
                (one.matrix.format, one.matrix.cols, one.out.rows(), one.out.cols())
            };
            let alike =
                cuts.last().filter(|last: &&Cut<K, T>| size(&last.product) == size(&product));
            let shape = alike.map_or_else(
                || product.matrix.task_shape(product.out.rows(), load, thread_pool.threads()),
                |last| last.shape,
            );
            let cut =
                Cut { token_parts: product.out.rows().div_ceil(shape.tokens), product, shape };
            cut.add_runs(cuts.len(), thread_pool.nodes(), &mut runs);
            cuts.push(cut);
        }
        if thread_pool.nodes() > 1 {
            runs.sort_by_key(|run| run.node);
        }
        let (mut counts, mut total): (PerProduct<_>, _) = (smallvec![0; thread_pool.nodes()], 0);
        for run in &mut runs {
            run.first_task = total;
            total += run.parts.len();
            counts[run.node] += run.parts.len();
        }
        let (cuts, runs) = (&cuts[..], &runs[..]);
        thread_pool.run_matmul(load, &counts, |index| {
            let run = &runs[runs.partition_point(|run| run.first_task <= index) - 1];
            let (Cut { product, shape, token_parts }, part) =
                (&cuts[run.cut], run.parts.start + index - run.first_task);
            let first = [part % token_parts * shape.tokens, part / token_parts * shape.rows];
            // SAFETY: the pool passes each index once, the runs list each part once, and the parts
            // of a cut do not overlap.
            let part = unsafe { product.out.part(first, shape.tokens, shape.rows) };
            task(product.key, product.matrix.slice(part.first_col, part.tile.cols()), part);
        });
    }

    /// Runs several matmuls, each of a matrix and its input, in one parallel region. Tiny
    /// results are flushed.
    pub fn matmul_all(thread_pool: &ThreadPool, products: &[(Matrix, &Activations)]) -> Vec<Rows> {
        let zeros = |(matrix, input): &(Matrix, &Activations)| {
            Rows::zeros_on(thread_pool, input.rows(), matrix.rows)
        };
        let mut outputs: Vec<_> = products.iter().map(zeros).collect();
        thread_pool.announce(products.iter().map(|(matrix, _)| matrix.bytes));
        let products = products.iter().zip(&mut outputs);
        let products =
            products.map(|(&(matrix, key), out)| Product { key, matrix, out: out.tile() });
        Self::for_each_part(thread_pool, products, |input, matrix, part| {
            let TilePart { first_row: token, tile: mut out, .. } = part;
            let sums = matrix.sums(input, token..token + out.rows());
            for (token, sums) in sums.chunks_exact(matrix.rows).enumerate() {
                vector::flush_into(sums, out.row(token));
            }
        });
        outputs
    }

    /// As [`Self::matmul_all`], within the pool's compute limit.
    pub fn matmul_all_throttled(
        pool: &ThreadPool,
        products: &[(Matrix, &Activations)],
    ) -> Vec<Rows> {
        let _throttled =
            pool.throttle(products.iter().map(|(matrix, _)| matrix.bytes().len()).sum());
        Self::matmul_all(pool, products)
    }
}

#[cfg(test)]
mod tests {
    use coli_host::{CoreGroup, Topology};
    use parking_lot::Mutex;

    use super::*;
    use crate::Recorded;
    use crate::format::Format;

    fn tasks(format: Format, rows: usize, cols: usize, tokens: usize) -> usize {
        let bytes = vec![0; format.matrix_bytes(rows, cols)];
        let load = Load::of([(bytes.len(), tokens)]);
        let shape = Matrix::new(format, rows, cols, &bytes).task_shape(tokens, load, 128);
        rows.div_ceil(shape.rows) * tokens.div_ceil(shape.tokens)
    }

    #[test]
    fn parts_are_sorted_by_the_node_of_their_weights_and_cover_each_cell_once() {
        let group = |node| CoreGroup { node: Some(node), speed: 4, cores: 2, cpus: vec![100_000] };
        let pool = ThreadPool::on(&Topology { groups: (0..3).map(group).collect() }, 6);
        let bytes = vec![0; Format::F32.matrix_bytes(4000, 1000)];
        for tokens in [1, 300] {
            let (mut cells, nodes) = (vec![0; tokens * 4000], Mutex::new(Vec::new()));
            let matrix = Matrix::new(Format::F32, 4000, 1000, &bytes);
            let product = Product { key: (), matrix, out: Tile::new(&mut cells, 4000) };
            // A recording runs the tasks in their order.
            pool.record(Recorded::AllTasks, || {
                Matrix::for_each_part(&pool, [product], |(), own, TilePart { mut tile, .. }| {
                    let size = own.bytes.len();
                    nodes.lock().push((size, ((own.bytes.as_ptr().addr() + size / 2) >> 21) % 3));
                    (0..tile.rows())
                        .for_each(|row| tile.row(row).iter_mut().for_each(|cell| *cell += 1));
                });
            });
            let parts = nodes.into_inner();
            let whole = parts.iter().map(|part| part.0).max().unwrap();
            let mut nodes: Vec<_> =
                parts.iter().filter(|part| part.0 == whole).map(|part| part.1).collect();
            nodes.dedup();
            assert!(nodes == [0, 1, 2] && cells.iter().all(|&cell| cell == 1));
        }
    }

    #[test]
    fn glms_matrices_have_work_for_128_threads() {
        assert_eq!(tasks(Format::F32, 256, 6144, 1), 256 / PANEL);
        assert!(tasks(Format::F32, 256, 6144, 512) >= 128);
        for tokens in [1, 8, 512] {
            assert!((256..2048).contains(&tasks(Format::INT4, 6144, 16384, tokens)), "{tokens}");
        }
    }
}
