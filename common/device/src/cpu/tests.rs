//! Each operation against naive f64, at sizes where it splits its work.
//!
//! Every case runs twice, with other threads and other steps, and must give the same bits.

use std::ops::Range;
use std::sync::Arc;

use coli_host::Buffer;
use coli_kernels::format::{Element, Format};
use coli_kernels::{Activation, Matrix, Rows, ThreadPool};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::ops::*;
use crate::*;

type Table = Vec<Vec<f64>>;

pub(super) fn random(seed: u64, rows: usize, width: usize) -> Rows {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    Rows::from_values(width, (0..rows * width).map(|_| rng.random_range(-1.0..1.0)).collect())
}

fn wide(rows: &Rows) -> Table {
    rows.iter().map(|row| row.iter().map(|&value| value.into()).collect()).collect()
}

fn upload(bytes: &[u8]) -> Region {
    let mut arena = Arena::default();
    let region = arena.reserve(bytes.len());
    let mut buffer = Buffer::zeroed(arena.bytes()).unwrap();
    buffer[region.range()].copy_from_slice(bytes);
    arena.fill(buffer);
    region
}

pub(super) fn vector(rows: &Rows) -> Vector {
    Vector(upload(bytemuck::cast_slice(rows.values())))
}

pub(super) fn weight(values: &Rows) -> Weight {
    let (rows, cols, format) = (values.len(), values.width(), Format::F32);
    let mut panels = vec![0; format.matrix_bytes(rows, cols)];
    for (row, values) in values.iter().enumerate() {
        let panel = &mut panels[row / 16 * format.panel_bytes(cols)..];
        Element::F32.encode_lane(values, row % 16, panel);
    }
    let mut last = vec![0.0; cols];
    Matrix::new(format, rows, cols, &panels).read_row(rows - 1, &mut last);
    assert_eq!(last, values[rows - 1]);
    Weight { region: upload(&panels), format, rows, cols }
}

pub(super) fn cache(state: &mut StateLayout, layout: KvLayout, heads: usize, width: usize) -> KvId {
    state.add_kv_cache(KvShape { element: Element::F32, ..KvShape::new(layout, heads, width) })
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let total: f64 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / total).collect()
}

fn rms_norm(values: &[f64]) -> Vec<f64> {
    let rms = (dot(values, values) / values.len() as f64 + 1e-6).sqrt();
    values.iter().map(|value| value / rms).collect()
}

fn blend(weights: &[f64], values: &[&[f64]]) -> Vec<f64> {
    let column = |col| values.iter().zip(weights).map(|(row, weight)| row[col] * weight).sum();
    (0..values[0].len()).map(column).collect()
}

fn times(matrix: &[Vec<f64>], x: &[f64]) -> Vec<f64> {
    matrix.iter().map(|row| dot(row, x)).collect()
}

/// Some consecutive tokens of the one sequence that a case runs.
struct Step<'a> {
    device: &'a dyn Device,
    batch: Batch<'a>,
    tokens: Range<usize>,
}

impl Step<'_> {
    fn own(&self, all: &Rows) -> Tensor {
        self.device.write(all.select(self.tokens.clone()))
    }
}

/// Runs `tokens` tokens through `op`, and compares each of the `checked` rows with `expected`.
fn check(
    state: StateLayout,
    tokens: usize,
    checked: impl IntoIterator<Item = usize>,
    op: impl Fn(&mut Step) -> Tensor,
    mut expected: impl FnMut(usize) -> Vec<f64>,
) {
    let run = |threads, cuts: &[usize]| {
        let cpu = Cpu::new(Arc::new(ThreadPool::new(threads)), true);
        let (mut sequence, mut output) = (Sequence::new(Arc::new(state.clone())), Rows::default());
        for cut in cuts.windows(2) {
            let (positions, ids) = (Vec::from_iter(cut[0]..cut[1]), vec![0; cut[1] - cut[0]]);
            let segments = vec![Segment { rows: 0..ids.len(), sequence: &mut sequence }];
            let batch = Batch { tokens: &ids, positions: &positions, segments };
            let result = op(&mut Step { device: &cpu, batch, tokens: cut[0]..cut[1] });
            output.append(result.rows);
        }
        output
    };
    let output = run(2, &[0, tokens]);
    assert!(output == run(128, &[0, tokens / 3, tokens - 1, tokens]), "the bits differ");
    for row in checked {
        let expected = expected(row);
        assert_eq!(expected.len(), output.width());
        let scale = expected.iter().fold(0.0, |most, value| value.abs().max(most));
        for (col, (&ours, theirs)) in output[row].iter().zip(expected).enumerate() {
            // The longest sums have some thousand f32 terms, each rounded by 6e-8 of the sum.
            let error = (f64::from(ours) - theirs).abs();
            assert!(error <= 2e-5 * scale, "row {row}, column {col}: {ours} is not {theirs}");
        }
    }
}

/// An operation on each row of `x` alone, with enough rows for several tasks.
fn check_rows(
    x: &Rows,
    op: impl Fn(&Step, &mut Tensor),
    expected: impl Fn(usize, &[f64]) -> Vec<f64>,
) {
    let table = wide(x);
    let op = |step: &mut Step| {
        let mut x = step.own(x);
        op(step, &mut x);
        x
    };
    check(StateLayout::default(), x.len(), 0..x.len(), op, |row| expected(row, &table[row]));
}

#[test]
fn matmuls_whole_and_by_head() {
    let (x, matrix) = (random(1, 30, 700), random(2, 333, 700));
    let (whole, table) = (weight(&matrix), wide(&matrix));
    check_rows(&x, |step, x| *x = step.device.linear(&whole, x), |_, x| times(&table, x));

    let matrices: Vec<_> = (0..7).map(|head| random(head, 40, 90)).collect();
    let (weights, tables): (Vec<_>, Vec<_>) = matrices.iter().map(|m| (weight(m), wide(m))).unzip();
    let head = |(x, table): (&[f64], &Table)| [&times(table, &x[..90]), &x[90..]].concat();
    let expected = |_, x: &[f64]| x.chunks(100).zip(&tables).flat_map(head).collect();
    check_rows(&x, |step, x| *x = step.device.matmul_heads(&weights, x), expected);
}

#[test]
fn norms_of_heads_and_of_a_leading_part() {
    let (x, weights, bias) = (random(1, 70, 576), random(2, 1, 192), random(3, 1, 192));
    let (scales, shifts) = (&wide(&weights)[0], &wide(&bias)[0]);
    let plain = Norm { weight: Some(vector(&weights)), ..Norm::rms(192, 1e-6) };
    let scaled = |head: &[f64], one: f64| -> Vec<f64> {
        rms_norm(head).iter().zip(scales).map(|(value, scale)| value * (one + scale)).collect()
    };
    let norm = Norm { plus_one: true, ..plain.clone() };
    let expected = |_, x: &[f64]| x.chunks(192).flat_map(|head| scaled(head, 1.0)).collect();
    check_rows(&x, |step, x| step.device.norm(&norm, x), expected);

    let norm = Norm { first_group_only: true, bias: Some(vector(&bias)), ..plain };
    let expected = |_, x: &[f64]| {
        let mean = x[..192].iter().sum::<f64>() / 192.0;
        let normed = scaled(&Vec::from_iter(x[..192].iter().map(|value| value - mean)), 0.0);
        normed.iter().zip(shifts).map(|(a, b)| a + b).chain(x[192..].iter().copied()).collect()
    };
    check_rows(&x, |step, x| step.device.norm(&norm, x), expected);
}

#[test]
fn rope_turns_the_right_pairs() {
    let (x, head_dim) = (random(1, 70, 4 * 192), 192);
    let frequencies = (0..32).map(|pair| 0.5_f32.powi(pair / 2)).collect();
    let rope = Rope { frequencies, magnitude: 1.25 };
    for (rotation, first, step, partner, sign) in [
        (Rotation::Halves { head_dim }, 0, 1, 32, 1.0),
        (Rotation::FirstPairs { head_dim }, 0, 2, 1, 1.0),
        (Rotation::LastPairs { head_dim }, 128, 2, 1, 1.0),
        (Rotation::UndoLastPairs { head_dim }, 128, 2, 1, -1.0),
    ] {
        let op = |step: &Step, x: &mut Tensor| {
            step.device.rope(rotation, &step.device.rope_angles(&rope, step.batch.positions), x);
        };
        check_rows(&x, op, |position, x| {
            let mut turned = x.to_vec();
            for head in turned.chunks_mut(head_dim) {
                for (pair, &frequency) in rope.frequencies.iter().enumerate() {
                    let (sin, cos) = (sign * position as f64 * f64::from(frequency)).sin_cos();
                    let at = first + pair * step;
                    let (a, b) = (1.25 * head[at], 1.25 * head[at + partner]);
                    (head[at], head[at + partner]) = (a * cos - b * sin, b * cos + a * sin);
                }
            }
            turned
        });
    }
}

#[test]
fn elementwise_operations() {
    let (x, other, bias) = (random(1, 40, 1100), random(2, 40, 1100), random(3, 1, 1100));
    let (others, shifts, bias) = (wide(&other), wide(&bias).remove(0), vector(&bias));
    let op = |step: &Step, x: &mut Tensor| {
        let (device, other) = (step.device, step.own(&other));
        device.add_bias(&bias, x);
        device.map(Unary::Clamp(1.5), x);
        device.map(Unary::Silu, x);
        device.add_scaled(x, 0.25, &other);
        device.glu(Activation::Silu, x, &other);
        device.map(Unary::Sigmoid, x);
        device.gate(Gate::Silu, x, &other);
        device.gate(Gate::Sigmoid, x, &other);
        device.scale_rows(x, &other, 7);
        device.map(Unary::Scale(3.0), x);
        device.map(Unary::SoftCap(2.0), x);
    };
    check_rows(&x, op, |row, x| {
        let silu = |x: f64| x * sigmoid(x);
        let value = |col: usize| {
            let other = others[row][col];
            let sum = silu((x[col] + shifts[col]).clamp(-1.5, 1.5)) + 0.25 * other;
            let gated = sigmoid(silu(sum) * other) * silu(other) * sigmoid(other);
            2.0 * (gated * others[row][7] * 3.0 / 2.0).tanh()
        };
        (0..x.len()).map(value).collect()
    });
}

#[test]
fn gqa_with_a_window_sinks_and_a_relative_bias() {
    let (tokens, heads, dim, extent) = (300, 10, 40, 50);
    let [q, k, v] = [(1, heads), (2, 2), (3, 2)].map(|(seed, n)| random(seed, tokens, n * dim));
    let (profiles, mixes) = (random(4, 3, extent), random(5, tokens, heads * 3));
    let [queries, keys, values, curves, weights] = [&q, &k, &v, &profiles, &mixes].map(wide);
    let (profiles, sinks) = (&vector(&profiles), random(6, 1, heads));
    for (window, biased) in [(None, false), (Some(101), true)] {
        let mut state = StateLayout::default();
        let op = Attention {
            shape: AttentionShape { heads, kv_heads: 2, head_dim: dim, scale: 0.5, window },
            keys: cache(&mut state, KvLayout::Keys, 2, dim),
            values: cache(&mut state, KvLayout::Values, 2, dim),
            sinks: biased.then(|| vector(&sinks)),
        };
        let run = |step: &mut Step| {
            let [q, k, v, mixes] = [&q, &k, &v, &mixes].map(|all| step.own(all));
            step.device.kv_append(op.keys, &mut step.batch, &k);
            step.device.kv_append(op.values, &mut step.batch, &v);
            let log_scaling = Some(LogScaling { floor: 64.0, rate: 0.125 });
            let bias = RelativeBias { profiles, extent, profile_weights: &mixes, log_scaling };
            step.device.attention(&op, &step.batch, &q, biased.then_some(bias))
        };
        check(state, tokens, (0..tokens).rev().step_by(13), run, |row| {
            let seen = (row + 1).saturating_sub(window.unwrap_or(tokens))..=row;
            let head = |head: usize| {
                let own = head / 5 * dim..(head / 5 + 1) * dim;
                let score = |token: usize| {
                    let plain = 0.5 * dot(&queries[row][head * dim..], &keys[token][own.clone()]);
                    let at = |curve: &Vec<f64>| curve.get(row - token).copied().unwrap_or(0.0);
                    let bias =
                        dot(&Vec::from_iter(curves.iter().map(at)), &weights[row][head * 3..]);
                    let growth = 1.0 + 0.125 * ((row + 1) as f64 / 64.0).max(1.0).ln();
                    if biased { (plain + bias) * growth } else { plain }
                };
                let values = Vec::from_iter(seen.clone().map(|token| &values[token][own.clone()]));
                let sink = biased.then(|| f64::from(sinks[0][head]));
                let shares = softmax(&Vec::from_iter(seen.clone().map(score).chain(sink)));
                blend(&shares[..values.len()], &values)
            };
            (0..heads).flat_map(head).collect()
        });
    }
}

/// The `budget` best of the keys that `row` can see, in rising order.
fn best_keys(query: &[f64], weights: &[f64], keys: &[Vec<f64>], budget: usize) -> Vec<usize> {
    let score = |key: &Vec<f64>| -> f64 {
        let heads = query.chunks(key.len()).zip(weights);
        heads.map(|(head, weight)| weight * dot(head, key).max(0.0)).sum()
    };
    let mut ranked: Vec<_> = keys.iter().map(score).enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mut best: Vec<_> = ranked.iter().take(budget).map(|&(key, _)| key).collect();
    best.sort_unstable();
    best
}

#[test]
fn mla_over_an_indexers_choice() {
    let (tokens, heads, budget) = (600, 20, 200);
    let [q, entries, index_q, index_k, index_w] =
        [(1, heads * 12), (2, 28), (3, 6 * 8), (4, 8), (5, 6)].map(|(i, w)| random(i, tokens, w));
    let key_up: Vec<_> = (0..heads).map(|head| random(10 + head as u64, 24, 8)).collect();
    let value_up: Vec<_> = (0..heads).map(|head| random(50 + head as u64, 10, 24)).collect();
    let mut state = StateLayout::default();
    let keys = cache(&mut state, KvLayout::Keys, 1, 8);
    let cache = cache(&mut state, KvLayout::Values, 1, 28);
    let top_k = TopK { keys, group: 1, budget, drops_tail: false };
    let (key, value) = (0..28, 0..24);
    let op = LatentAttention {
        attention: SparseAttention { heads, kv_heads: 1, key, value, scale: 0.25, sinks: None },
        key_up: key_up.iter().map(weight).collect(),
        value_up: value_up.iter().map(weight).collect(),
    };
    let all = [&q, &entries, &index_q, &index_k, &index_w];
    let run = |step: &mut Step| {
        let (device, [q, entries, index_q, index_k, index_w]) =
            (step.device, all.map(|x| step.own(x)));
        device.kv_append(keys, &mut step.batch, &index_k);
        device.kv_append(cache, &mut step.batch, &entries);
        let ranked = || device.top_k(&top_k, &step.batch, &index_q, Some(&index_w));
        let selection = &top_k.trivial(&step.batch).unwrap_or_else(ranked);
        device.latent_attention(&op, &step.batch, &q, KvView::Tokens { cache, selection })
    };
    let [q, entries, index_q, index_k, index_w] = all.map(wide);
    check(state, tokens, [0, 150, 199, 200, 511, 512, 599], run, |row| {
        let seen = best_keys(&index_q[row], &index_w[row], &index_k[..=row], budget);
        let head = |(head, query): (usize, &[f64])| {
            let absorbed = [&times(&wide(&key_up[head]), &query[..8]), &query[8..]].concat();
            let scores = Vec::from_iter(seen.iter().map(|&at| 0.25 * dot(&absorbed, &entries[at])));
            let latents = Vec::from_iter(seen.iter().map(|&at| &entries[at][..24]));
            times(&wide(&value_up[head]), &blend(&softmax(&scores), &latents))
        };
        q[row].chunks(12).enumerate().flat_map(head).collect()
    });
}

#[test]
fn a_later_indexer_chooses_within_the_blocks_that_an_earlier_one_nominated() {
    let (tokens, budget, blocks) = (700, 20, Blocks { size: 6, count: 9 });
    let [first, later, index_k] = [(1, 32), (2, 32), (3, 8)].map(|(i, w)| random(i, tokens, w));
    let weights = random(4, tokens, 4);
    let mut state = StateLayout::default();
    let keys = cache(&mut state, KvLayout::Keys, 1, 8);
    let op = TopK { keys, group: 1, budget, drops_tail: false };
    let all = [&first, &later, &index_k, &weights];
    let run = |step: &mut Step| {
        let (device, [first, later, index_k, weights]) = (step.device, all.map(|x| step.own(x)));
        device.kv_append(keys, &mut step.batch, &index_k);
        let rank = |among: Candidates, queries: &Tensor| {
            device.top_k_among(&op, among, &step.batch, queries, Some(&weights))
        };
        let mut nominees = Selection::default();
        rank(Candidates::Nominate(blocks, &mut nominees), &first);
        let lists = rank(Candidates::Within(blocks, &nominees), &later).rows;
        let chosen = lists.into_iter().flat_map(|list| list.unwrap_or_else(|| vec![0; budget]));
        Rows::from_values(budget, chosen.map(|key| key as f32).collect()).into()
    };
    let [first, later, index_k, weights] = all.map(wide);
    check(state, tokens, [20, 53, 54, 55, 300, 514, 699], run, |row| {
        let ranked = |count| best_keys(&first[row], &weights[row], &index_k[..=row], count);
        let mut kept = std::collections::BTreeSet::from([row / blocks.size]);
        for count in 1..=row + 1 {
            if kept.len() < blocks.count {
                kept.extend(ranked(count).iter().map(|key| key / blocks.size));
            }
        }
        let allowed = Vec::from_iter((0..=row).filter(|key| kept.contains(&(key / blocks.size))));
        let own = Vec::from_iter(allowed.iter().map(|&key| index_k[key].clone()));
        let chosen = best_keys(&later[row], &weights[row], &own, budget);
        chosen.into_iter().map(|at| allowed[at] as f64).collect()
    });
}

#[test]
fn sparse_attention_over_groups_and_a_window_with_sinks() {
    let (tokens, heads, window) = (420, 36, 70);
    let (q, recent, pooled) =
        (random(1, tokens, heads * 8), random(2, tokens, 40), random(3, 105, 40));
    let (mut state, sinks) = (StateLayout::default(), random(4, 1, heads));
    let window_cache = cache(&mut state, KvLayout::Values, 2, 20);
    let shape = KvShape { element: Element::F32, ..KvShape::new(KvLayout::Values, 2, 20) };
    let groups = state.add_kv_cache(KvShape { tokens_per_entry: 4, ..shape });
    let (key, value) = (0..8, 8..20);
    let op =
        SparseAttention { heads, kv_heads: 2, key, value, scale: 1.0, sinks: Some(vector(&sinks)) };
    let run = |step: &mut Step| {
        let (device, recent) = (step.device, step.own(&recent));
        let completed = step.batch.completed_groups(4).into_iter().map(|first| first / 4);
        device.kv_append(groups, &mut step.batch, &device.write(pooled.select(completed)));
        device.kv_append(window_cache, &mut step.batch, &recent);
        let views = [
            KvView::Groups { cache: groups, selection: &Selection::default() },
            KvView::Window { cache: window_cache, tokens: window },
        ];
        device.sparse_attention(&op, &step.batch, &step.own(&q), &views)
    };
    let [q, recent, pooled, sinks] = [&q, &recent, &pooled, &sinks].map(wide);
    check(state, tokens, [0, 3, 69, 70, 250, 419], run, |row| {
        let seen =
            pooled[..(row + 1) / 4].iter().chain(&recent[(row + 1).saturating_sub(window)..=row]);
        let head = |(head, query): (usize, &[f64])| {
            let entries = Vec::from_iter(seen.clone().map(|entry| &entry[head / 18 * 20..][..20]));
            let scores = entries.iter().map(|entry| dot(query, entry)).chain([sinks[0][head]]);
            blend(&softmax(&Vec::from_iter(scores)), &entries)[8..].to_vec()
        };
        q[row].chunks(8).enumerate().flat_map(head).collect()
    });
}

#[test]
fn pooling_with_and_without_overlap() {
    for overlapping in [false, true] {
        let shape = PoolShape { group: 4, width: 130, overlapping };
        let [v, g, bias] =
            [(1, 23), (2, 23), (3, 4)].map(|(i, n)| random(i, n, shape.input_width()));
        let mut state = StateLayout::default();
        let recent = state.add_recurrent(shape.state_values());
        let op = Pooling { shape, position_bias: Some(vector(&bias)), recent };
        let run = |step: &mut Step| {
            let (values, gates) = (step.own(&v), step.own(&g));
            step.device.pool(&op, &mut step.batch, &values, Some(&gates))
        };
        let [values, gates, bias] = [&v, &g, &bias].map(wide);
        check(state, 23, 0..5, run, |entry| {
            let first = if overlapping { (4 * entry).saturating_sub(4) } else { 4 * entry };
            let channel = |col: usize| {
                let col = |token| if overlapping && token >= 4 * entry { col + 130 } else { col };
                let members = first..4 * entry + 4;
                let scores = members.clone().map(|at| gates[at][col(at)] + bias[at % 4][col(at)]);
                let values = Vec::from_iter(members.map(|at| values[at][col(at)]));
                dot(&softmax(&Vec::from_iter(scores)), &values)
            };
            (0..130).map(channel).collect()
        });
    }
}

#[test]
fn convolutions_together_over_several_bands_of_channels() {
    let (x, taps) = (random(1, 20, 2100), random(2, 2100, 4));
    let (inputs, weights) = (wide(&x), wide(&taps));
    let kinds = [(1, ConvOutput::Silu), (3, ConvOutput::AddInput)];
    for (checked, (dilation, _)) in kinds.into_iter().enumerate() {
        let mut state = StateLayout::default();
        let ops = kinds.map(|(dilation, output)| {
            let shape = ConvShape { taps: 4, dilation, output };
            // Another layer's state lies between the two.
            state.add_recurrent(7);
            let history = state.add_recurrent(shape.reach() * 2100);
            Conv1d { shape, weights: vector(&taps), history }
        });
        let run = |step: &mut Step| {
            let (mut own, mut other) = (step.own(&x), step.own(&x));
            let mut both = [(&ops[checked], &mut own), (&ops[1 - checked], &mut other)];
            step.device.conv1ds(&mut step.batch, &mut both);
            own
        };
        check(state, 20, 0..20, run, |row| {
            let channel = |col: usize| {
                let term = |age: usize| {
                    Some(inputs[row.checked_sub(age * dilation)?][col] * weights[col][3 - age])
                };
                let sum: f64 = (0..4).filter_map(term).sum();
                if dilation == 1 { sum * sigmoid(sum) } else { sum + inputs[row][col] }
            };
            (0..2100).map(channel).collect()
        });
    }
}

#[test]
fn the_delta_rule_with_a_decay_by_head_and_by_channel() {
    let shape = DeltaShape { key_heads: 2, value_heads: 4, key_dim: 48, value_dim: 72 };
    for (channels, lower_bound) in [(1, None), (48, Some(-5.0))] {
        let inputs = [(1, 96), (2, 96), (3, 288), (4, 4 * channels), (5, 4)];
        let inputs = inputs.map(|(seed, width)| random(seed, 25, width));
        let (rates, bias, mut state) =
            (random(6, 1, 4), random(7, 4, channels), StateLayout::default());
        let decay = Decay { rates: vector(&rates), bias: vector(&bias), lower_bound };
        let op = DeltaRule { shape, decay, state: state.add_recurrent(shape.state_values()) };
        let run = |step: &mut Step| {
            let [queries, keys, values, decay_logits, beta_logits] =
                inputs.each_ref().map(|all| step.own(all));
            let input = DeltaInput { queries, keys, values, decay_logits, beta_logits };
            step.device.delta_rule(&op, &mut step.batch, input)
        };
        let ([q, k, v, decays, betas], bias) = (inputs.each_ref().map(wide), wide(&bias));
        // Each head's state has a row for each value column.
        let mut states = vec![vec![vec![0.0; 48]; 72]; 4];
        check(state, 25, 0..25, run, |row| {
            let mut output = Vec::new();
            for (head, state) in states.iter_mut().enumerate() {
                let [query, key] = [&q, &k].map(|all| {
                    let own = &all[row][head / 2 * 48..][..48];
                    Vec::from_iter(own.iter().map(|value| value / (dot(own, own) + 1e-6).sqrt()))
                });
                let rate = f64::from(rates[0][head]).exp();
                for (col, memory) in state.iter_mut().enumerate() {
                    for (channel, cell) in memory.iter_mut().enumerate() {
                        let own = channel % channels;
                        let logit = decays[row][head * channels + own] + bias[head][own];
                        *cell *= match lower_bound {
                            Some(bound) => (f64::from(bound) * sigmoid(rate * logit)).exp(),
                            None => (-rate * logit.exp().ln_1p()).exp(),
                        };
                    }
                    let error = v[row][head * 72 + col] - dot(memory, &key);
                    let update = sigmoid(betas[row][head]) * error;
                    memory.iter_mut().zip(&key).for_each(|(cell, key)| *cell += update * key);
                    output.push(dot(memory, &query) / 48_f64.sqrt());
                }
            }
            output
        });
    }
}

#[test]
fn a_hyper_connection_reads_and_writes_four_streams() {
    let (x, projected) = (random(1, 30, 4 * 600), random(2, 30, 24));
    let (bias, scales) = (random(3, 1, 24), random(4, 1, 3));
    let shape =
        HyperShape { streams: 4, sinkhorn_iterations: 5, gain_epsilon: 1e-3, norm_epsilon: 1e-6 };
    let op = HyperGains { shape, bias: vector(&bias), scales: vector(&scales) };
    let run = |step: &Step, streams: &mut Tensor| {
        let mut gains = step.own(&projected);
        step.device.hyper_gains(&op, streams, &mut gains);
        let read = step.device.sum_streams(streams, 4, Some(&gains));
        step.device.mix_streams(streams, &gains, &read);
    };
    let [projected, bias, scales] = [&projected, &bias, &scales].map(wide);
    check_rows(&x, run, |row, x| {
        let rms = (dot(x, x) / x.len() as f64 + 1e-6).sqrt();
        let logit = |i: usize| projected[row][i] / rms * scales[0][(i / 4).min(2)] + bias[0][i];
        let logits = Vec::from_iter((0..24).map(logit));
        let mut mixing: Vec<_> =
            logits[8..].chunks(4).flat_map(softmax).map(|g| g + 1e-3).collect();
        // Columns are normalised first and last.
        for pass in 0..9 {
            let line = |cell: usize| if pass % 2 == 0 { cell % 4 } else { cell / 4 };
            let mut totals = [1e-3; 4];
            (0..16).for_each(|cell| totals[line(cell)] += mixing[cell]);
            (0..16).for_each(|cell| mixing[cell] /= totals[line(cell)]);
        }
        let streams = Vec::from_iter(x.chunks(600));
        let read = blend(&Vec::from_iter(logits[..4].iter().map(|&l| sigmoid(l) + 1e-3)), &streams);
        let sources = [&streams[..], &[&read]].concat();
        let stream = |to: usize| {
            let gains = (0..4).map(|from| mixing[from * 4 + to]);
            blend(&Vec::from_iter(gains.chain([2.0 * sigmoid(logits[4 + to])])), &sources)
        };
        (0..4).flat_map(stream).collect()
    });
}

#[test]
fn gated_streams_and_attention_over_residuals() {
    let (x, queries, gains) = (random(1, 30, 3 * 600), random(2, 30, 3 * 600), random(3, 30, 3));
    let run = |step: &Step, streams: &mut Tensor| {
        let mean = step.device.sum_streams(streams, 3, None);
        step.device.gate_by_agreement(streams, &step.own(&queries), &mean);
        step.device.add_to_streams(streams, &step.own(&gains), &mean);
    };
    let (queries, gains) = (wide(&queries), wide(&gains));
    check_rows(&x, run, |row, x| {
        let mean = blend(&[1.0 / 3.0; 3], &Vec::from_iter(x.chunks(600)));
        let stream = |(index, key): (usize, &[f64])| {
            let score = dot(key, &queries[row][index * 600..]) / 600_f64.sqrt();
            blend(&[sigmoid(score.abs().sqrt().copysign(score)) + gains[row][index]], &[&mean])
        };
        x.chunks(600).enumerate().flat_map(stream).collect()
    });

    let (norm, query) = (random(4, 1, 600), random(5, 1, 600));
    let op =
        ResidualAttention { key_norm_weight: vector(&norm), query: vector(&query), epsilon: 1e-6 };
    let run = |step: &Step, x: &mut Tensor| {
        let parts =
            [0, 600, 1200].map(|first| step.device.select_columns(x, 1, first..first + 600));
        *x = step.device.residual_attention(&op, &parts.each_ref());
    };
    let query = Vec::from_iter(norm[0].iter().zip(&query[0]).map(|(a, b)| f64::from(a * b)));
    check_rows(&x, run, |_, x| {
        let scores = Vec::from_iter(x.chunks(600).map(|sum| dot(&rms_norm(sum), &query)));
        blend(&softmax(&scores), &Vec::from_iter(x.chunks(600)))
    });
}

#[test]
fn the_workspace_covers_every_threads_scores() {
    let shape = AttentionShape { heads: 16, kv_heads: 2, head_dim: 256, scale: 1.0, window: None };
    let workspace = Workspace::of_attention(shape);
    // 128 threads each hold 24 queries' f32 scores of one run and two sums, at any depth.
    assert!(workspace.fixed_bytes(128) >= 128 * 24 * 4 * (128 + 2 * 256));
    assert_eq!(workspace.bytes_per_position(128), 0);
}
