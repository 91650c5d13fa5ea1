//! Recording norms, RoPE and the operations on residual streams, in the steps that the CPU takes.

use super::card::Recording;
use super::codes::{Function, Opcode, Reduction, words};
use super::instructions::{Map, Operand, Reduce, instruction};
use super::memory::CardRows;
use super::schedule::Access;
use crate::ops::{HyperGains, HyperShape, Norm, ResidualAttention, Rotation};

/// Sinkhorn's iterations take a thread for each pair of streams.
pub const MAX_STREAMS: usize = 8;

impl Recording<'_> {
    pub fn concat(&mut self, parts: &[CardRows], heads: usize) -> CardRows {
        let (out, mut first) =
            (self.rows(parts[0].rows, parts.iter().map(|part| part.width).sum()), 0);
        for part in parts {
            let own = out.flat().skip(first).strided(out.width / heads);
            let copy = Map { out: own, count: part.width, ..Map::new(Function::Copy, &out) };
            self.map(copy.in_groups(part.width / heads), &[part.flat()]);
            first += part.width / heads;
        }
        out
    }

    /// The norm's weight must be as wide as a group, or as all that is normalised.
    pub fn norm(&mut self, norm: &Norm, x: &CardRows) {
        let (group, count) = (norm.group, if norm.first_group_only { norm.group } else { x.width });
        let map = |function| Map { count, ..Map::new(function, x).in_groups(group) };
        let reduce = |kind| Reduce {
            groups: count / group,
            epsilon: norm.epsilon,
            ..Reduce::new(kind, x, group)
        };
        let [weight, bias] =
            [&norm.weight, &norm.bias].map(|vector| Some(self.vector(vector.as_ref()?)));
        if bias.is_some() {
            let means = self.reduce(reduce(Reduction::Mean), x.flat(), Operand::constant(1.0));
            self.map(map(Function::Subtract), &[x.flat(), means.flat().per_group(1)]);
        }
        let factors = self.reduce(reduce(Reduction::InverseRms), x.flat(), x.flat());
        let mut inputs = vec![x.flat(), factors.flat().per_group(1)];
        inputs.extend(
            weight.iter().map(|weight| {
                weight.shared().strided(if weight.width == group { 0 } else { group })
            }),
        );
        let function = if norm.plus_one && weight.is_some() {
            Function::MultiplyPlusOne
        } else {
            Function::Multiply
        };
        self.map(Map { flushes: bias.is_none(), ..map(function) }, &inputs);
        if let Some(bias) = bias {
            self.map(
                map(Function::MultiplyAdd),
                &[x.flat(), bias.shared().strided(0), Operand::constant(1.0)],
            );
        }
    }

    pub fn rope(&mut self, rotation: Rotation, angles: &CardRows, x: &CardRows) {
        let pairs = angles.width / 2;
        let (head_dim, is_last, direction) = match rotation {
            Rotation::Halves { head_dim } | Rotation::FirstPairs { head_dim } => {
                (head_dim, false, 1.0_f32)
            }
            Rotation::LastPairs { head_dim } => (head_dim, true, 1.0),
            Rotation::UndoLastPairs { head_dim } => (head_dim, true, -1.0),
        };
        let first = x.address + if is_last { head_dim - angles.width } else { 0 };
        let (step, partner) =
            if matches!(rotation, Rotation::Halves { .. }) { (1, pairs) } else { (2, 1) };
        let args = words![
            first,
            x.width,
            x.width / head_dim,
            head_dim,
            pairs,
            angles.address,
            step,
            partner,
            direction.to_bits()
        ];
        self.instruct(
            instruction(Opcode::Rope, x.rows, args),
            Access { reads: &[&angles.block], writes: &[&x.block] },
        );
    }

    pub fn hyper_gains(&mut self, op: &HyperGains, streams: &CardRows, gains: &CardRows) {
        let HyperShape { streams: count, sinkhorn_iterations, gain_epsilon, norm_epsilon } =
            op.shape;
        let inputs = [
            self.inverse_rms(streams, streams.width, norm_epsilon),
            self.vector(&op.bias),
            self.vector(&op.scales),
        ];
        let [normaliser, bias, scales] = inputs.each_ref().map(|rows| rows.address);
        let args = words![
            gains.address,
            gains.width,
            count,
            normaliser,
            bias,
            scales,
            gain_epsilon.to_bits(),
            sinkhorn_iterations
        ];
        let access =
            Access { reads: &inputs.each_ref().map(|rows| &*rows.block), writes: &[&gains.block] };
        self.instruct(instruction(Opcode::HyperGains, gains.rows, args), access);
    }

    /// Adds up a row's `count` streams, weighted by its first gains, or else averages them.
    pub fn sum_streams(
        &mut self,
        streams: &CardRows,
        count: usize,
        gains: Option<&CardRows>,
    ) -> CardRows {
        let out = self.rows(streams.rows, streams.width / count);
        let gain =
            gains.map_or(Operand::constant(1.0 / count as f32), |gains| gains.flat().per_group(0));
        let term_strides = [out.width, usize::from(gains.is_some())];
        let sum = Map { terms: count, term_strides, ..Map::new(Function::MultiplyAdd, &out) };
        self.map(sum, &[Operand::constant(0.0), streams.flat(), gain]);
        out
    }

    pub fn mix_streams(
        &mut self,
        streams: &CardRows,
        gains: &CardRows,
        output: &CardRows,
    ) -> CardRows {
        let (width, count) = (output.width, streams.width / output.width);
        let (out, gains_from) =
            (self.rows(streams.rows, streams.width), |first| gains.flat().skip(first).per_group(1));
        let write = Map::new(Function::Multiply, &out).in_groups(width).unflushed();
        self.map(write, &[gains_from(count), output.flat().strided(0)]);
        let mix = Map {
            terms: count,
            term_strides: [width, count],
            ..Map::new(Function::MultiplyAdd, &out)
        };
        self.map(
            mix.in_groups(width),
            &[out.flat(), streams.flat().strided(0), gains_from(2 * count)],
        );
        out
    }

    pub fn gate_by_agreement(&mut self, keys: &CardRows, queries: &CardRows, values: &CardRows) {
        let dots = self.reduce(
            Reduce::new(Reduction::Dot, keys, values.width),
            keys.flat(),
            queries.flat(),
        );
        let inputs = [
            dots.flat().per_group(1),
            values.flat().strided(0),
            Operand::constant((values.width as f32).sqrt()),
        ];
        self.map(Map::new(Function::Agreement, keys).in_groups(values.width), &inputs);
    }

    pub fn residual_attention(
        &mut self,
        op: &ResidualAttention,
        residuals: &[CardRows],
    ) -> CardRows {
        let (all, width) = (self.concat(residuals, 1), residuals[0].width);
        let (query, factors) = (
            self.rows(all.rows, width),
            [&op.query, &op.key_norm_weight].map(|own| self.vector(own)),
        );
        self.map(Map::new(Function::Multiply, &query), &factors.each_ref().map(CardRows::shared));
        let weights = self.reduce(
            Reduce::new(Reduction::Dot, &all, width),
            all.flat(),
            query.flat().strided(0),
        );
        let normalisers = self.inverse_rms(&all, width, op.epsilon);
        self.map(
            Map::new(Function::Multiply, &weights).unflushed(),
            &[weights.flat(), normalisers.flat()],
        );
        let softmax =
            instruction(Opcode::Softmax, all.rows, words![weights.address, weights.width]);
        self.instruct(softmax, Access { reads: &[], writes: &[&weights.block] });
        self.map(Map::new(Function::Copy, &weights), &[weights.flat()]);
        self.sum_streams(&all, residuals.len(), Some(&weights))
    }
}
