//! A block-diagonal matrix: each head, or group of heads, has a matrix of its own.

use coli_kernels::Rows;

use crate::model::{Compute, Linear};

pub struct Grouped(pub Vec<Linear>);

impl Grouped {
    /// Cuts each row into equal pieces. A matrix takes the start of its piece, and what is left of
    /// the piece follows its result unchanged.
    pub fn forward(&self, compute: Compute, input: &Rows) -> Rows {
        let (piece, matrix) = (input.width() / self.0.len(), self.0[0].matrix());
        let (taken, made) = (matrix.cols(), matrix.rows());
        let starts = (0..input.width()).step_by(piece);
        let inputs: Vec<_> = starts.map(|start| input.columns(start..start + taken)).collect();
        let results = Linear::forward_each(compute, self.0.iter().zip(&inputs));
        drop(inputs);
        let out_piece = made + piece - taken;
        let mut output = Rows::zeros(input.len(), self.0.len() * out_piece);
        output.update(compute.thread_pool, |index, row| {
            let pieces = input[index].chunks(piece).zip(&results);
            for (out, (piece, result)) in row.chunks_mut(out_piece).zip(pieces) {
                out[..made].copy_from_slice(&result[index]);
                out[made..].copy_from_slice(&piece[taken..]);
            }
        });
        output
    }
}
