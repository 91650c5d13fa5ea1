//! Running a model with its reference's routes forced. Rounding flips routes in Kimi K3's fixture,
//! which moves the logits by whole units, so its rounded arithmetic can only be judged this way.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use coli_device::{Batch, Cpu, Device, Segment, Sequence};
use coli_engine::{Local, Options, Weights};
use coli_host::json;
use coli_kernels::{Rows, top_k, vector};
use coli_models::{Quant, Started, Wanted};
use coli_store::{ExpertCall, Experts, Group};
use serde::Deserialize;

use super::{median_error, tokens};
use crate::support::{Sandbox, bits, fixture};

/// Values by layer, and then by position.
type ByLayer<T> = BTreeMap<usize, Vec<Vec<T>>>;

#[derive(Deserialize)]
struct Expected {
    routes: ByLayer<usize>,
}

/// Only a fixture in which rounding flips routes records them.
pub fn records_routes(name: &str) -> bool {
    fixture(name).join("expected.json").exists()
}

struct Trace {
    /// Each layer's weighted sum of routed experts.
    sums: ByLayer<f32>,
    logits: Vec<f32>,
    /// How many routes the model would have chosen otherwise.
    flips: usize,
}

struct Loaded {
    local: Local,
    device: Cpu,
}

fn load(model: &Path, exact: bool) -> Loaded {
    let options = Options { exact, threads: Some(1), ..Options::default() };
    let local = Local::open(Weights::open(model).unwrap(), options).unwrap();
    let device = Cpu::new(Arc::clone(&local.thread_pool), exact);
    local.blueprint.load(&local.weights.dense, &device).unwrap();
    Loaded { local, device }
}

/// Runs the weights in `model` on the tokens and routes of the fixture `name`.
fn trace(name: &str, model: &Path, exact: bool, forced: bool) -> Trace {
    let model = load(model, exact);
    run(name, |_| &model, forced)
}

/// Goes a token at a time. `weights` gives the model for each layer, and then for the head.
/// The embedding goes with the first layer.
fn run<'a>(name: &str, weights: impl Fn(usize) -> &'a Loaded, forced: bool) -> Trace {
    let Expected { routes } = json::read(&fixture(name).join("expected.json")).unwrap();
    let layers = weights(0).local.blueprint.dimensions.layers;
    let Loaded { local: Local { blueprint: ends, .. }, device } = weights(layers);
    let mut sequence = Sequence::new(Arc::clone(&ends.state));
    let mut trace = Trace { sums: ByLayer::new(), logits: Vec::new(), flips: 0 };
    for (position, token) in tokens(name).into_iter().enumerate() {
        sequence.begin_step(&[token]);
        let segments = vec![Segment { rows: 0..1, sequence: &mut sequence }];
        let batch = &mut Batch { tokens: &[token], positions: &[position], segments };
        let pass = &mut weights(0).local.blueprint.model.transformer.embed(
            device,
            batch,
            Rows::default(),
            None,
        );
        for layer in 0..layers {
            let Loaded { local: Local { blueprint, store, .. }, device } = weights(layer);
            let (model, exact) = (&blueprint.model.transformer, blueprint.exact);
            let experts = blueprint.catalog.layer(layer as u32);
            let wanted = experts.map(|own| Wanted {
                form: own.input_form(exact),
                predicts: false,
                starts_shared: false,
            });
            let started = model.start_layer(device, layer, pass, batch, wanted).unwrap();
            let Some((Started { logits, input, .. }, experts)) = started.zip(experts) else {
                continue;
            };
            let own = logits.route(0, token, &top_k::indices);
            let given = logits.route(0, token, &|_, _| routes[&layer][position][..].into());
            trace.flips += usize::from(own != given);
            let route = if forced { given } else { own };

            let groups = route.routed.iter().map(|one| Group { expert: one.expert, rows: vec![0] });
            let (input, groups) = (Arc::new(input.rows), groups.collect());
            let call = ExpertCall { layer: layer as u32, input, groups, hints: Vec::new() };
            let outputs = Arc::clone(store).submit(call).unwrap().collect().unwrap();
            let mut sum = Rows::zeros(1, experts.width);
            for (row, chosen) in route.routed.iter().enumerate() {
                outputs.add_into(row, chosen.weight, &mut sum[0]);
            }
            trace.sums.entry(layer).or_default().push(sum[0].to_vec());
            model.run_shared_experts(device, layer, pass, &[route]);
            model.finish_layer(device, layer, pass, batch, device.write(sum));
        }
        trace.logits.extend(
            ends.model.transformer.head(device, pass, &[0], false).unwrap().logits.values(),
        );
        sequence.end_step();
    }
    trace
}

/// The largest error that any one layer of `container` causes, with all the others exact.
/// Through the whole depth, this random model amplifies any rounding until nothing is left to judge.
pub fn worst_layer_error(name: &str, container: &Path, exact: bool) -> f32 {
    let (published, rounded) = (load(&fixture(name), true), load(container, exact));
    let (exact, layers) =
        (run(name, |_| &published, true), rounded.local.blueprint.dimensions.layers);
    let error = |layer| {
        let trace = run(name, |own| if own == layer { &rounded } else { &published }, true);
        // The next layer's experts are the first to see all that this layer did.
        match trace.sums.get(&(layer + 1)) {
            Some(sums) => median_relative_error(&exact.sums[&(layer + 1)], sums),
            None => median_error(name, &trace.logits),
        }
    };
    (0..=layers).map(error).fold(0.0, f32::max)
}

#[test]
fn without_forcing_the_trace_has_the_bits_of_the_binary() {
    let (name, sandbox) = ("kimi-k3", Sandbox::new());
    let expected = bits(&sandbox.logits(&fixture(name), &["--threads", "1"]));
    assert!(bits(&trace(name, &fixture(name), false, false).logits) == expected);
}

#[test]
fn kimi_routes_as_the_reference_and_rounding_moves_no_layer_far() {
    let (name, int8) = ("kimi-k3", tempfile::tempdir().unwrap());
    coli_convert::convert(fixture(name).to_str().unwrap(), int8.path(), Quant::Int8, &|_| Ok(()))
        .unwrap();
    let exact = trace(name, &fixture(name), true, true);
    assert_eq!((exact.sums.len(), exact.flips), (8, 0));
    // In int8 each dense weight moves by about 0.5% as well, and some seventy matrices lie in a row.
    for (model, bound) in [(&*fixture(name), 0.04), (int8.path(), 0.15)] {
        let rounded = trace(name, model, false, true).sums;
        for ((layer, exact), rounded) in exact.sums.iter().zip(rounded.values()) {
            let median = median_relative_error(exact, rounded);
            assert!(median > 0.0 && median <= bound, "layer {layer}: {median}");
        }
    }
}

/// The median over positions of the error's length, as a share of the exact vector's.
fn median_relative_error(exact: &[Vec<f32>], rounded: &[Vec<f32>]) -> f32 {
    let error = |(exact, rounded): (&Vec<f32>, &Vec<f32>)| {
        let squares: f32 = exact.iter().zip(rounded).map(|(a, b)| (a - b).powi(2)).sum();
        (squares / vector::dot(exact, exact)).sqrt()
    };
    let mut errors: Vec<_> = exact.iter().zip(rounded).map(error).collect();
    errors.sort_by(f32::total_cmp);
    errors[errors.len() / 2]
}
