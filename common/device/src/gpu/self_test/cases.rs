//! The operations that the self-test runs, on the CPU and on a card alike.

use std::sync::Arc;

use anyhow::Result;
use coli_kernels::format::{Element, Format};
use coli_kernels::{Activation, Rows};

use super::Outcome;
use super::samples::Samples;
use crate::ops::*;
use crate::{Batch, Device, Gate, KvLayout, KvShape, Segment, Sequence, StateLayout, Tensor};

/// Names the tensors of a test, and reads them all at its end.
struct Results<'a> {
    device: &'a dyn Device,
    named: Vec<(&'static str, Tensor)>,
}

impl Results<'_> {
    fn changed(&mut self, name: &'static str, x: &Tensor, change: impl FnOnce(&mut Tensor)) {
        let mut copy = self.device.copy(x);
        change(&mut copy);
        self.named.push((name, copy));
    }

    fn read(self) -> Result<Vec<Outcome>> {
        let (names, tensors): (Vec<_>, Vec<_>) = self.named.into_iter().unzip();
        let all = names.into_iter().zip(self.device.read_all(tensors, None)?.tensors);
        Ok(all.map(|(name, rows)| Outcome { name: name.into(), rows }).collect())
    }
}

pub(super) fn rows(device: &dyn Device) -> Result<Vec<Outcome>> {
    let (mut samples, mut results) = (Samples::new(), Results { device, named: Vec::new() });
    let [x, y] = [(); 2].map(|()| device.write(samples.rows(3, 3 * 202)));
    let [narrow, gains] = [202, 15].map(|width| device.write(samples.rows(3, width)));
    let (wide, short) = (samples.vector(3 * 202)?, samples.vector(202)?);

    for op in
        [Unary::Scale(0.3), Unary::Clamp(1.5), Unary::SoftCap(3.0), Unary::Sigmoid, Unary::Silu]
    {
        results.changed("an elementwise function", &x, |x| device.map(op, x));
    }
    for activation in [
        Activation::Silu,
        Activation::ClampedSilu { limit: 1.5 },
        Activation::Situ { gate_cap: 4.0, up_cap: 25.0 },
        Activation::OffsetSwiglu { limit: 1.5, alpha: 1.702 },
        Activation::Geglu,
    ] {
        results.changed("a gated linear unit", &x, |x| device.glu(activation, x, &y));
    }
    for gate in [Gate::Sigmoid, Gate::Silu] {
        results.changed("a gate", &x, |x| device.gate(gate, x, &y));
    }
    results.changed("a sum", &x, |x| device.add_scaled(x, 0.3, &y));
    results.changed("a sum that cancels", &x, |own| device.add_scaled(own, -1.000_000_1, &x));
    results.changed("a bias", &x, |x| device.add_bias(&wide, x));
    results.changed("a scale", &x, |x| device.scale_rows(x, &gains, 2));
    let norm = Norm { weight: Some(short.clone()), ..Norm::rms(202, 1e-6) };
    for norm in [
        Norm::rms(2, 1e-5),
        Norm { weight: Some(wide), plus_one: true, ..norm.clone() },
        Norm { bias: Some(short.clone()), ..norm.clone() },
        Norm { first_group_only: true, ..norm },
    ] {
        results.changed("a norm", &x, |x| device.norm(&norm, x));
    }
    let rope =
        Rope { frequencies: (1..40).map(|pair| 1.0 / pair as f32).collect(), magnitude: 1.1 };
    let (angles, head_dim) = (device.rope_angles(&rope, &[0, 7, 100_000]), 202);
    use Rotation::*;
    for rotation in [
        Halves { head_dim },
        FirstPairs { head_dim },
        LastPairs { head_dim },
        UndoLastPairs { head_dim },
    ] {
        results.changed("RoPE", &x, |x| device.rope(rotation, &angles, x));
    }

    let shape =
        HyperShape { streams: 3, sinkhorn_iterations: 4, gain_epsilon: 1e-6, norm_epsilon: 1e-6 };
    let hyper = HyperGains { shape, bias: samples.vector(15)?, scales: samples.vector(3)? };
    results.changed("Sinkhorn's iterations", &gains, |gains| device.hyper_gains(&hyper, &x, gains));
    results.changed("mixing streams", &x, |x| device.mix_streams(x, &gains, &narrow));
    results.changed("adding to streams", &x, |x| device.add_to_streams(x, &gains, &narrow));
    results.changed("gating by agreement", &x, |x| device.gate_by_agreement(x, &y, &narrow));
    let parts = [0, 202, 404].map(|first| device.select_columns(&y, 1, first..first + 202));
    let attention =
        ResidualAttention { key_norm_weight: short, query: samples.vector(202)?, epsilon: 1e-6 };
    results.named.extend([
        ("attention over residuals", device.residual_attention(&attention, &parts.each_ref())),
        ("a sum of streams", device.sum_streams(&x, 3, Some(&gains))),
        ("a mean of streams", device.sum_streams(&x, 3, None)),
        ("a choice of rows", device.select_rows(&x, &[2, 0])),
        ("joining heads", device.concat(&[&device.select_columns(&x, 3, 5..9), &gains], 3)),
    ]);
    results.read()
}

/// The last run of keys and the last workgroup of queries are partly empty.
pub(super) fn vision(device: &dyn Device) -> Result<Vec<Outcome>> {
    let (mut samples, mut results) = (Samples::new(), Results { device, named: Vec::new() });
    let [queries, keys, values] = [11, 270, 270].map(|rows| device.write(samples.rows(rows, 144)));
    for op in [Unary::Gelu, Unary::TanhGelu] {
        results.changed("GELU", &queries, |x| device.map(op, x));
    }
    let runs = device.kv_runs(2, &keys, &values);
    for runs in [&runs[..], &runs[2..]] {
        results.named.push(("unmasked attention", device.unmasked_attention(&queries, runs)));
    }
    results.read()
}

/// Runs two sequences through steps that end at `cuts`, the second only through the shorter ones. A
/// snapshot is held meanwhile, so shared pages are copied.
fn steps(
    device: &dyn Device,
    state: StateLayout,
    cuts: &[usize],
    mut run: impl FnMut(&mut Batch, &mut dyn FnMut(usize) -> Tensor, &mut Results),
) -> Result<Vec<Outcome>> {
    let (mut samples, mut results) = (Samples::new(), Results { device, named: Vec::new() });
    let mut sequences = vec![Sequence::new(Arc::new(state)); 2];
    for cut in cuts.windows(2) {
        let (count, _snapshots) = (cut[1] - cut[0], sequences.clone());
        let running = &mut sequences[..if count < 16 { 2 } else { 1 }];
        let (mut positions, mut segments) = (Vec::new(), Vec::new());
        for sequence in running.iter_mut() {
            positions.extend((sequence.tokens().len()..).take(count));
            sequence.begin_step(&vec![0; count]);
            segments.push(Segment { rows: positions.len() - count..positions.len(), sequence });
        }
        let batch =
            &mut Batch { tokens: &vec![0; positions.len()], positions: &positions, segments };
        run(batch, &mut |width| device.write(samples.rows(positions.len(), width)), &mut results);
        running.iter_mut().for_each(Sequence::end_step);
    }
    // The saved state holds every bit that a later step could read.
    let mut saved = Vec::new();
    sequences.iter().try_for_each(|sequence| sequence.write_since(0, &mut saved))?;
    let rows = Rows::from_values(1, saved.into_iter().map(f32::from).collect());
    Ok(results
        .read()?
        .into_iter()
        .chain([Outcome { name: "a sequence's state".into(), rows }])
        .collect())
}

pub(super) fn recurrences(device: &dyn Device) -> Result<Vec<Outcome>> {
    let (mut samples, mut state) = (Samples::new(), StateLayout::default());
    let mut convolution = |dilation, output| {
        let shape = ConvShape { taps: 4, dilation, output };
        anyhow::Ok(Conv1d {
            shape,
            weights: samples.vector(4 * 70)?,
            history: state.add_recurrent(shape.reach() * 70),
        })
    };
    let convolutions = [convolution(1, ConvOutput::Silu)?, convolution(3, ConvOutput::AddInput)?];
    let shape = DeltaShape { key_heads: 1, value_heads: 2, key_dim: 20, value_dim: 36 };
    let mut rule = |channels: usize, lower_bound| {
        let decay =
            Decay { rates: samples.vector(2)?, bias: samples.vector(2 * channels)?, lower_bound };
        anyhow::Ok(DeltaRule { shape, decay, state: state.add_recurrent(shape.state_values()) })
    };
    let rules = [rule(1, None)?, rule(20, Some(-5.0))?];
    let mut pooling = |overlapping: bool| {
        let shape = PoolShape { group: 4, width: 9, overlapping };
        let position_bias =
            overlapping.then(|| samples.vector(4 * shape.input_width())).transpose()?;
        anyhow::Ok(Pooling {
            shape,
            position_bias,
            recent: state.add_recurrent(shape.state_values()),
        })
    };
    let poolings = [pooling(false)?, pooling(true)?];
    steps(device, state, &[0, 17, 18, 23], |batch, input, results| {
        for op in &convolutions {
            results.changed("a convolution", &input(70), |x| device.conv1d(op, batch, x));
        }
        for op in &rules {
            let [queries, keys, values, decay_logits, beta_logits] =
                [20, 20, 72, op.decay.bias.len(), 2].map(&mut *input);
            let input = DeltaInput { queries, keys, values, decay_logits, beta_logits };
            results.named.push(("the delta rule", device.delta_rule(op, batch, input)));
        }
        for op in &poolings {
            let (values, gates) =
                (input(op.shape.input_width()), op.shape.overlapping.then(|| input(18)));
            results.named.push(("pooling", device.pool(op, batch, &values, gates.as_ref())));
        }
    })
}

fn cache(layout: KvLayout, heads: usize, width: usize, format: Format) -> KvShape {
    KvShape {
        element: format.element().unwrap_or(Element::F32),
        ..KvShape::new(layout, heads, width)
    }
}

/// The long step fills more than two runs. Only the steps after it attend, but in a small window.
const LONG_STEPS: [usize; 5] = [0, 3, 270, 271, 281];

pub(super) fn attention(device: &dyn Device, format: Format) -> Result<Vec<Outcome>> {
    let (mut samples, mut state) = (Samples::new(), StateLayout::default());
    let mut gqa = |heads, head_dim, window, sinks| {
        let [keys, values] = [KvLayout::Keys, KvLayout::Values].map(|layout| {
            state.add_kv_cache(KvShape { window, ..cache(layout, 1, head_dim, format) })
        });
        Attention {
            shape: AttentionShape { heads, kv_heads: 1, head_dim, scale: 0.3, window },
            keys,
            values,
            sinks,
        }
    };
    let (full, windowed, profiles) = (
        gqa(3, 132, None, Some(samples.vector(3)?)),
        gqa(1, 5, Some(70), None),
        samples.vector(2 * 50)?,
    );
    let entries = cache(KvLayout::Values, 2, 21, format);
    let (tokens, recent) =
        (state.add_kv_cache(entries), state.add_kv_cache(KvShape { window: Some(20), ..entries }));
    let sparse = SparseAttention {
        heads: 18,
        kv_heads: 2,
        key: 0..12,
        value: 9..21,
        scale: 0.3,
        sinks: Some(samples.vector(18)?),
    };
    steps(device, state, &LONG_STEPS, |batch, input, results| {
        let caches = [full.keys, full.values, windowed.keys, windowed.values, tokens, recent];
        for (cache, width) in caches.into_iter().zip([132, 132, 5, 5, 42, 42]) {
            device.kv_append(cache, batch, &input(width));
        }
        let (profile_weights, log_scaling) =
            (&input(2), Some(LogScaling { floor: 100.0, rate: 0.1 }));
        let bias = RelativeBias { profiles: &profiles, extent: 50, profile_weights, log_scaling };
        results.named.push((
            "attention in a window",
            device.attention(&windowed, batch, &input(5), Some(bias)),
        ));
        if batch.tokens.len() < 100 {
            results
                .named
                .push(("causal attention", device.attention(&full, batch, &input(3 * 132), None)));
            // Thirty groups of two tokens are selected, once there are more.
            let list = |last: &usize| {
                (*last > 60).then(|| (0..30).map(|index| index * (*last as u32 / 62)).collect())
            };
            let selection = &Selection {
                rows: batch.positions.iter().map(list).collect(),
                group: 2,
                ..Selection::default()
            };
            let every = &Selection::default();
            for selection in [selection, every] {
                let views = [
                    KvView::Tokens { cache: tokens, selection },
                    KvView::Window { cache: recent, tokens: 20 },
                ];
                results.named.push((
                    "sparse attention",
                    device.sparse_attention(&sparse, batch, &input(18 * 12), &views),
                ));
            }
        }
    })
}

pub(super) fn indexer(device: &dyn Device, format: Format) -> Result<Vec<Outcome>> {
    let mut state = StateLayout::default();
    let keys = state.add_kv_cache(cache(KvLayout::Keys, 1, 12, format));
    let op = TopK { keys, group: 1, budget: 200, drops_tail: false };
    steps(device, state, &LONG_STEPS, |batch, input, results| {
        device.kv_append(keys, batch, &input(12));
        let (blocks, mut nominees) = (Blocks { size: 6, count: 45 }, Selection::default());
        // One head leaves half of the scores tied at zero.
        for heads in [1, 10].into_iter().filter(|_| batch.tokens.len() < 100) {
            let candidates = match heads {
                1 => Candidates::Nominate(blocks, &mut nominees),
                _ => Candidates::Within(blocks, &nominees),
            };
            let mut selection = device.top_k_among(
                &op,
                candidates,
                batch,
                &input(12 * heads),
                (heads > 1).then(|| input(heads)).as_ref(),
            );
            // A failure shows when the results are read.
            let _ = device.hand_to_cpu(Vec::new(), &mut selection);
            let chosen = selection.rows.iter().flatten().flatten().map(|&key| key as f32);
            results
                .named
                .push(("an indexer's choice", Rows::from_values(1, chosen.collect()).into()));
        }
    })
}
