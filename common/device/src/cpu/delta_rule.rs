//! The gated delta rule, cut by sequence, by head and by strips of value columns.

use coli_kernels::cpu::vectorised;
use coli_kernels::simd::Tile;
use coli_kernels::vector::{self, flush};
use coli_kernels::{AlignedScratch, Rows};

use super::Cpu;
use crate::batch::{Batch, Segment};
use crate::gate::softplus;
use crate::ops::{DeltaInput, DeltaRule, DeltaShape};

const STRIP: usize = DeltaShape::STRIP;

type Strip = [f32; STRIP];

/// Some strips of a head's state.
enum State<'a> {
    Advanced(&'a mut [Strip]),
    /// A task works on a copy that stays in its cache, which spares a trial a copy in memory.
    Tried(&'a [Strip]),
}

impl State<'_> {
    fn take(&mut self, len: usize) -> Self {
        match self {
            Self::Advanced(rest) => Self::Advanced(rest.split_off_mut(..len).unwrap_or_default()),
            Self::Tried(rest) => Self::Tried(rest.split_off(..len).unwrap_or_default()),
        }
    }
}

struct Task<'a> {
    first_row: usize,
    head: usize,
    first_col: usize,
    state: State<'a>,
    out: Tile<'a, f32>,
}

pub(super) fn run(cpu: &Cpu, op: &DeltaRule, batch: &mut Batch, input: &DeltaInput) -> Rows {
    let DeltaShape { value_heads, key_dim, value_dim, .. } = op.shape;
    let (strips, heads) = (value_dim.div_ceil(STRIP), value_heads * batch.segments.len());
    // Each task prepares its head's query, key and decays, which costs about half a strip.
    let time = |&own: &usize| {
        (heads * strips.div_ceil(own)).div_ceil(cpu.threads.threads()) * (2 * own + 1)
    };
    let strips_per_task = (1..=strips).min_by_key(time).unwrap_or(1);

    let mut output = Rows::zeros_on(&cpu.threads, batch.tokens.len(), op.shape.value_width());
    let (mut rest, mut tasks) = (output.tile(), Vec::new());
    for Segment { rows, sequence } in &mut batch.segments {
        let (first_row, mut own) = (rows.start, rest.take_rows(rows.len()));
        let mut state = if sequence.state_on_trial(op.state, rows.len()).is_some() {
            State::Tried(
                sequence.state_on_trial(op.state, rows.len()).unwrap_or_default().as_chunks().0,
            )
        } else {
            State::Advanced(sequence.recurrent_state(op.state).as_chunks_mut().0)
        };
        for head in 0..value_heads {
            let mut out = own.take_cols(value_dim);
            for first in (0..strips).step_by(strips_per_task) {
                tasks.push(Task {
                    first_row,
                    head,
                    first_col: first * STRIP,
                    state: state.take(strips_per_task.min(strips - first) * key_dim),
                    out: out.take_cols(strips_per_task * STRIP),
                });
            }
        }
    }
    cpu.threads.for_each(tasks, |task| run_strips(op, input, task));
    output
}

fn run_strips(op: &DeltaRule, input: &DeltaInput, task: Task) {
    let Task { first_row, head, first_col, state, mut out } = task;
    let DeltaShape { key_heads, value_heads, key_dim, value_dim } = op.shape;
    let mut copy;
    let state = match state {
        State::Advanced(state) => state,
        State::Tried(state) => {
            copy = AlignedScratch::new(state.len() * STRIP);
            copy.copy_from_slice(state.as_flattened());
            copy.as_chunks_mut().0
        }
    };
    let key_head = head / (value_heads / key_heads);
    let keys = key_head * key_dim..(key_head + 1) * key_dim;
    let [mut query, mut key, mut decayed_key, mut decays] = [key_dim; 4].map(AlignedScratch::new);
    let (cols, mut strips) = (out.cols(), AlignedScratch::new(out.cols().next_multiple_of(STRIP)));
    strips.fill(0.0);
    let strips: &mut [Strip] = strips.as_chunks_mut().0;
    for (index, row) in (first_row..first_row + out.rows()).enumerate() {
        set_length(
            &mut query,
            &input.queries.rows[row][keys.clone()],
            1.0 / (key_dim as f32).sqrt(),
        );
        set_length(&mut key, &input.keys.rows[row][keys.clone()], 1.0);
        fill_decays(op, head, &input.decay_logits.rows[row], &mut decays);
        let alignment = flush(vector::dot(&query, &key));
        decayed_key.copy_from_slice(&key);
        for direction in [&mut query, &mut decayed_key] {
            vector::combine(direction, &decays, |value, decay| flush(value * decay));
        }
        let token = Token {
            alignment,
            beta: vector::sigmoid(input.beta_logits.rows[row][head]),
            decayed_query: &query,
            decayed_key: &decayed_key,
            key: &key,
            decays: &decays,
        };
        strips.as_flattened_mut()[..cols]
            .copy_from_slice(&input.values.rows[row][head * value_dim + first_col..][..cols]);
        for (state, strip) in state.chunks_mut(key_dim).zip(&mut *strips) {
            *strip = vectorised(
                #[inline(always)]
                || token.advance(state, strip),
            );
        }
        out.row(index).copy_from_slice(&strips.as_flattened()[..cols]);
    }
}

/// Fills a head's decay for each key channel, from that head's part of `logits`.
fn fill_decays(op: &DeltaRule, head: usize, logits: &[f32], decays: &mut [f32]) {
    let (rate, count) = (vector::exp(op.decay.rates[head]), logits.len() / op.shape.value_heads);
    let own = &mut decays[..count];
    own.copy_from_slice(&logits[head * count..][..count]);
    let bias = &op.decay.bias[head * count..][..count];
    match op.decay.lower_bound {
        Some(bound) => vector::combine(
            own,
            bias,
            #[inline(always)]
            |logit, bias| vector::exp(bound * vector::sigmoid(rate * (logit + bias))),
        ),
        None => vector::combine(
            own,
            bias,
            #[inline(always)]
            |logit, bias| vector::exp(-rate * softplus(logit + bias)),
        ),
    }
    vector::flush_all(own);
    if count == 1 {
        decays.fill(decays[0]);
    }
}

fn set_length(out: &mut [f32], direction: &[f32], length: f32) {
    let factor = length / (vector::dot(direction, direction) + DeltaShape::LENGTH_EPSILON).sqrt();
    vector::combine(out, direction, |_, value| flush(value * factor));
}

/// One token, as one head sees it.
struct Token<'a> {
    decayed_query: &'a [f32],
    decayed_key: &'a [f32],
    key: &'a [f32],
    decays: &'a [f32],
    /// The dot product of query and key.
    alignment: f32,
    beta: f32,
}

impl Token<'_> {
    /// Updates one strip of the state and returns its output. The query is applied to the old
    /// state and then corrected, so that one pass only reads and the other has no running sum.
    #[inline(always)]
    fn advance(&self, state: &mut [Strip], values: &Strip) -> Strip {
        let (mut recalled, mut output) = ([0.0; STRIP], [0.0; STRIP]);
        for ((row, &key), &query) in state.iter().zip(self.decayed_key).zip(self.decayed_query) {
            for lane in 0..STRIP {
                recalled[lane] = row[lane].mul_add(key, recalled[lane]);
                output[lane] = row[lane].mul_add(query, output[lane]);
            }
        }
        let mut delta = [0.0; STRIP];
        for lane in 0..STRIP {
            delta[lane] = flush((values[lane] - recalled[lane]) * self.beta);
            output[lane] = flush(delta[lane].mul_add(self.alignment, output[lane]));
        }
        for (row, (&key, &decay)) in state.iter_mut().zip(self.key.iter().zip(self.decays)) {
            for lane in 0..STRIP {
                row[lane] = flush(delta[lane].mul_add(key, row[lane] * decay));
            }
        }
        output
    }
}
