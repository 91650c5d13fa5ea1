//! Dense weights: putting them on the card, and multiplying by them there or on their way through.

use coli_kernels::Form;
use coli_kernels::format::Format;

use super::Gpu;
use crate::gpu::codes::Function;
use crate::gpu::instructions::{Heads, Map};
use crate::gpu::kernel::Matmul;
use crate::gpu::matmul::{Panels, Product, Strided};
use crate::gpu::memory::{Block, CardRows, TRANSIT};
use crate::gpu::schedule::Access;
use crate::{Tensor, Weight};

/// The product with a whole matrix, before it is known where that lies.
fn product<'a>(
    weight: &Weight,
    form: Form,
    tokens: usize,
    input: Strided,
    out: Strided,
) -> Product<'a> {
    let (matmul, weights) =
        (Matmul::new(weight.format, form), Panels { bank: TRANSIT, address: 0, rows: 0 });
    Product { matmul, weights, cols: weight.cols, input, tokens, listed: None, out, flushes: true }
}

fn from_column(rows: &CardRows, column: usize) -> Strided {
    Strided { address: rows.address + column, stride: rows.width }
}

impl Gpu {
    /// Sends the panels of a weight that has its place on the card.
    pub fn fill(&self, weight: &Weight, mut panels: &[u8]) {
        for piece in weight.region.pieces() {
            let own = panels.split_off(..weight.format.matrix_bytes(piece.rows, weight.cols));
            let size = self.card.sizes.parcel as usize;
            for (offset, bytes) in (0..).step_by(size).zip(own.unwrap_or_default().chunks(size)) {
                let mut parcel = self.card.parcel();
                parcel.push(bytes);
                let mut recording = self.card.record();
                recording.deliver(parcel, piece.bank, piece.address + offset / 4, &[]);
                recording.submit();
            }
        }
    }

    pub(in crate::gpu) fn multiply_as(
        &self,
        products: &[(&Weight, &Tensor)],
        form: impl Fn(Format) -> Form,
    ) -> Vec<Tensor> {
        let mut recording = self.card.record();
        let (mut inputs, mut outputs, mut all) = (Vec::new(), Vec::new(), Vec::new());
        for &(weight, x) in products {
            assert_eq!(x.width(), weight.cols);
            let input = recording.rounded(x, form(weight.format));
            let out = recording.rows(input.words.rows, weight.rows);
            all.push((
                weight,
                product(
                    weight,
                    input.form,
                    out.rows,
                    from_column(&input.words, 0),
                    from_column(&out, 0),
                ),
            ));
            inputs.push(input.words);
            outputs.push(out);
        }
        drop(recording);
        self.run(&all, &inputs, &outputs);
        outputs.into_iter().map(Tensor::on_card).collect()
    }

    /// See [`crate::Device::matmul_heads`]. The result goes to `out`, or to new rows.
    pub(super) fn multiply_heads(
        &self,
        weights: &[Weight],
        x: &CardRows,
        out: Option<CardRows>,
    ) -> CardRows {
        let (count, Weight { rows: made, cols, .. }) = (weights.len(), &weights[0]);
        let (head_dim, mut recording) = (x.width / count, self.card.record());
        let (rest, out_dim) = (head_dim - cols, made + head_dim - cols);
        let out = out.unwrap_or_else(|| recording.rows(x.rows, count * out_dim));
        let (mut forms, mut inputs, mut all) = (Vec::new(), Vec::new(), Vec::new());
        for (head, weight) in weights.iter().enumerate() {
            let form = weight.format.input_form(self.exact);
            let known = forms.iter().position(|known| *known == form).unwrap_or_else(|| {
                forms.push(form);
                inputs.push(recording.round(x, Heads { count, cols: *cols }, form));
                forms.len() - 1
            });
            let input = from_column(&inputs[known], head * form.row_words(*cols));
            all.push((
                weight,
                product(weight, form, x.rows, input, from_column(&out, head * out_dim)),
            ));
        }
        if rest > 0 {
            let copy = Map {
                out: out.flat().skip(*made).strided(out_dim),
                count: count * rest,
                ..Map::new(Function::Copy, &out)
            };
            recording.map(copy.in_groups(rest), &[x.flat().skip(*cols).strided(head_dim)]);
        }
        drop(recording);
        self.run(&all, &inputs, std::slice::from_ref(&out));
        out
    }

    fn run(&self, products: &[(&Weight, Product)], inputs: &[CardRows], outputs: &[CardRows]) {
        let [reads, writes] = [inputs, outputs]
            .map(|all| all.iter().map(|rows| &*rows.block).collect::<Vec<&Block>>());
        let (mut resident, mut passing) = (Vec::new(), Vec::new());
        for &(weight, product) in products {
            let mut first = 0;
            for &piece in weight.region.pieces() {
                resident.push(product.part(first, piece));
                first += piece.rows;
            }
            if first == 0 {
                passing.push((weight.matrix(), product));
            }
        }
        let access = Access { reads: &reads, writes: &writes };
        self.card.record().multiply(&resident, access);
        self.card.stream(&passing, access);
    }
}
