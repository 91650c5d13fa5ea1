//! The gated delta rule, the recurrence of both DeltaNet and KDA. For each head and token:
//!
//! ```text
//! S = diag(decay) S;   S += strength k (v - S'k)';   output = gate(norm(S'q))
//! ```

use anyhow::{Result, ensure};
use coli_kernels::simd::{Tile, vectorised};
use coli_kernels::{Rows, vector};

use super::norm::RmsNorm;
use super::scalar::{Gate, softplus};
use crate::model::{Batch, Compute, Scope, Vector};
use crate::state::FixedId;

/// The state is kept in strips of this many value columns, whose sums fit in registers.
const STRIP: usize = 32;
const MAX_HEAD_WIDTH: usize = 4096;
const LENGTH_EPSILON: f32 = 1e-6;

type Lanes = [f32; STRIP];

#[derive(Clone, Copy)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaShape {
    pub fn key_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    fn head_state(self) -> usize {
        self.key_dim * self.value_dim.next_multiple_of(STRIP)
    }
}

/// From a projection to the share of the state that is kept.
pub struct Decay {
    /// One logarithm for each head, and perhaps padding.
    pub rates: Vector,
    /// One for each head, or for each of its key channels.
    pub bias: Vector,
    /// The least logarithm of a decay, approached through a sigmoid. Without it, a softplus.
    pub lower_bound: Option<f32>,
}

impl Decay {
    /// Fills `decays`, a head's, from that head's part of `logits`.
    fn fill(&self, (head, heads): (usize, usize), logits: &[f32], decays: &mut [f32]) {
        let (rate, count) = (vector::exp(self.rates[head]), logits.len() / heads);
        let own = &mut decays[..count];
        own.copy_from_slice(&logits[head * count..][..count]);
        let bias = &self.bias[head * count..][..count];
        match self.lower_bound {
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
        if count == 1 {
            decays.fill(decays[0]);
        }
    }
}

/// Each token's projections, heads side by side. The last three are before their functions.
pub struct DeltaInput {
    pub queries: Rows,
    pub keys: Rows,
    pub values: Rows,
    pub decays: Rows,
    pub strengths: Rows,
    pub gates: Rows,
}

pub struct DeltaRule {
    shape: DeltaShape,
    decay: Decay,
    norm: RmsNorm,
    gate: Gate,
    state: FixedId,
}

impl DeltaRule {
    pub fn new(
        scope: &Scope,
        shape: DeltaShape,
        decay: Decay,
        (norm, gate): (RmsNorm, Gate),
    ) -> Result<Self> {
        let DeltaShape { key_heads, value_heads, key_dim, value_dim } = shape;
        ensure!(
            value_heads > 0
                && value_heads.is_multiple_of(key_heads)
                && [key_dim, value_dim].iter().all(|width| (1..=MAX_HEAD_WIDTH).contains(width)),
            "config.json implies a recurrence with {value_heads} value heads of {value_dim} over {key_heads} key heads of {key_dim}, which is impossible"
        );
        Ok(Self { shape, decay, norm, gate, state: scope.fixed(value_heads * shape.head_state()) })
    }

    /// With its input.
    pub fn scratch_values(&self) -> usize {
        5 * self.shape.key_width() + 5 * self.shape.value_width()
    }

    pub fn forward(&self, compute: Compute, batch: &mut Batch, input: DeltaInput) -> Rows {
        let mut output = Rows::zeros(batch.tokens.len(), self.shape.value_width());
        let (mut rest, mut tasks) = (output.tile(), Vec::new());
        for part in &mut batch.parts {
            let (first_row, count) = (part.rows.start, part.rows.len());
            let states = part.sequence.fixed_mut(self.state).chunks_mut(self.shape.head_state());
            let heads = rest.take_rows(count).split(count, self.shape.value_dim);
            for (head, (state, (.., out))) in states.zip(heads).enumerate() {
                tasks.push((first_row, head, state, out));
            }
        }
        compute.thread_pool.for_each(tasks, |(first_row, head, state, out)| {
            self.run_head(&input, first_row, head, state.as_chunks_mut().0, out);
        });
        output
    }

    fn run_head(
        &self,
        input: &DeltaInput,
        first_row: usize,
        head: usize,
        state: &mut [Lanes],
        mut out: Tile<f32>,
    ) {
        let DeltaShape { key_heads, value_heads, key_dim, value_dim } = self.shape;
        let key_head = head / (value_heads / key_heads);
        let (keys, values) = (
            key_head * key_dim..(key_head + 1) * key_dim,
            head * value_dim..(head + 1) * value_dim,
        );
        let [mut query, mut key, mut decays] = [(); 3].map(|()| vec![0.0; key_dim]);
        let mut strips = vec![[0.0; STRIP]; value_dim.div_ceil(STRIP)];
        for (index, row) in (first_row..first_row + out.rows()).enumerate() {
            set_length(
                &mut query,
                &input.queries[row][keys.clone()],
                1.0 / (key_dim as f32).sqrt(),
            );
            set_length(&mut key, &input.keys[row][keys.clone()], 1.0);
            self.decay.fill((head, value_heads), &input.decays[row], &mut decays);
            let token = Token {
                alignment: vector::dot(&query, &key),
                strength: vector::sigmoid(input.strengths[row][head]),
                query: &query,
                key: &key,
                decays: &decays,
            };
            strips.as_flattened_mut()[..value_dim]
                .copy_from_slice(&input.values[row][values.clone()]);
            for (state, strip) in state.chunks_mut(key_dim).zip(&mut strips) {
                *strip = vectorised(
                    #[inline(always)]
                    || token.advance(state, strip),
                );
            }
            let out = out.row(index);
            out.copy_from_slice(&strips.as_flattened()[..value_dim]);
            self.norm.apply(out);
            self.gate.apply(out, &input.gates[row][values.clone()]);
        }
    }
}

fn set_length(out: &mut [f32], direction: &[f32], length: f32) {
    let factor = length / (vector::dot(direction, direction) + LENGTH_EPSILON).sqrt();
    vector::combine(out, direction, |_, value| value * factor);
}

/// One token, as one head sees it.
struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    decays: &'a [f32],
    /// The dot product of query and key.
    alignment: f32,
    strength: f32,
}

impl Token<'_> {
    /// Updates one strip of the state and returns its output. The query is applied to the old
    /// state and then corrected, so that one pass only reads and the other has no running sum.
    #[inline(always)]
    fn advance(&self, state: &mut [Lanes], values: &Lanes) -> Lanes {
        let (mut recalled, mut output) = ([0.0; STRIP], [0.0; STRIP]);
        let channels = self.key.iter().zip(self.decays);
        for ((row, (key, decay)), query) in state.iter().zip(channels.clone()).zip(self.query) {
            let (key, query) = (key * decay, query * decay);
            for lane in 0..STRIP {
                recalled[lane] = row[lane].mul_add(key, recalled[lane]);
                output[lane] = row[lane].mul_add(query, output[lane]);
            }
        }
        let mut delta = [0.0; STRIP];
        for lane in 0..STRIP {
            delta[lane] = (values[lane] - recalled[lane]) * self.strength;
            output[lane] = delta[lane].mul_add(self.alignment, output[lane]);
        }
        for (row, (&key, &decay)) in state.iter_mut().zip(channels) {
            for lane in 0..STRIP {
                row[lane] = delta[lane].mul_add(key, row[lane] * decay);
            }
        }
        output
    }
}
