//! Kimi K3's rounded arithmetic. Rounding flips routes in its fixture, which moves the logits by
//! whole units, so it is judged with the reference's routes forced.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use coli_convert::convert;
use coli_engine::{Engine, Local, Logits, Options, Weights};
use coli_host::json;
use coli_kernels::{Rows, vector};
use coli_models::model::{
    Batch, Compute, Dimensions, Family, Pass, Program, Quant, Routed, Routes,
};
use parking_lot::Mutex;
use serde::Deserialize;

/// By layer, then by position.
type ByLayer<T> = BTreeMap<usize, Vec<Vec<T>>>;

#[derive(Deserialize)]
struct Expected {
    routes: ByLayer<usize>,
}

/// Runs one token at a time, and keeps each layer's sum of routed experts.
struct Forced {
    family: Program,
    routes: ByLayer<usize>,
    sums: Arc<Mutex<ByLayer<f32>>>,
}

impl Family for Forced {
    type Pass = Pass;

    fn dimensions(&self) -> Dimensions {
        self.family.dimensions()
    }

    fn embed(&self, compute: Compute, batch: &mut Batch) -> Result<Pass> {
        self.family.embed(compute, batch)
    }

    fn route(
        &self,
        compute: Compute,
        layer: usize,
        pass: &mut Pass,
        batch: &mut Batch,
    ) -> Result<Option<Routed>> {
        let position = batch.positions[0];
        let recorded = |merits: &[f32], count| {
            let route = self.routes[&layer][position].clone();
            assert!(!compute.exact || vector::top_indices(merits, count) == route);
            route
        };
        self.family.route(Compute { chooser: Some(&recorded), ..compute }, layer, pass, batch)
    }

    fn guess(&self, _: Compute, _: usize, _: &Pass, _: &Batch) -> Option<Routes> {
        None
    }

    fn overlap(&self, compute: Compute, layer: usize, pass: &mut Pass, input: &Rows) {
        self.family.overlap(compute, layer, pass, input);
    }

    fn merge(
        &self,
        compute: Compute,
        layer: usize,
        pass: &mut Pass,
        batch: &mut Batch,
        routed: Rows,
    ) {
        self.sums.lock().entry(layer).or_default().push(routed.values().to_vec());
        self.family.merge(compute, layer, pass, batch, routed);
    }

    fn logits(&self, compute: Compute, pass: &Pass, rows: &[usize]) -> Rows {
        self.family.logits(compute, pass, rows)
    }
}

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/kimi-k3")
}

/// The sums of every layer, and the logits as one layer more.
fn trace(weights: Weights, exact: bool) -> ByLayer<f32> {
    let Expected { routes } = json::read(&fixture().join("expected.json")).unwrap();
    let options = Options { exact, threads: Some(1), ..Options::default() };
    let (mut local, sums) = (Local::open(weights, options).unwrap(), Arc::default());
    let family = local.blueprint.model.program;
    local.blueprint.model.program = Box::new(Forced { family, routes, sums: Arc::clone(&sums) });
    let store = Arc::clone(&local.store);
    let engine = Engine::load(local, store).unwrap();
    let mut sequence = engine.new_sequence();
    for token in json::read::<Vec<u32>>(&fixture().join("tokens.json")).unwrap() {
        let output = engine.extend(sequence, &[token], Logits::Last).unwrap();
        sums.lock().entry(engine.layers()).or_default().push(output.logits.values().to_vec());
        sequence = output.sequence;
    }
    std::mem::take(&mut sums.lock())
}

#[test]
fn kimi_routes_as_the_reference_and_rounding_moves_no_layer_far() {
    let (stored, container) = (Weights::open(&fixture()).unwrap(), tempfile::tempdir().unwrap());
    convert(fixture().to_str().unwrap(), container.path(), Quant::Int8).unwrap();
    let exact = trace(stored.clone(), true);
    assert_eq!(exact.len(), 9);
    // In int8 each dense weight moves by about 0.5% as well, and some seventy matrices lie in a row.
    for (weights, bound) in [(stored, 0.04), (Weights::open(container.path()).unwrap(), 0.15)] {
        for ((layer, exact), rounded) in exact.iter().zip(trace(weights, false).values()) {
            let mut errors: Vec<_> = exact.iter().zip(rounded).map(relative_error).collect();
            errors.sort_by(f32::total_cmp);
            let median = errors[errors.len() / 2];
            assert!(median > 0.0 && median <= bound, "layer {layer}: {median}");
        }
    }
}

fn relative_error((exact, rounded): (&Vec<f32>, &Vec<f32>)) -> f32 {
    let squares: f32 = exact.iter().zip(rounded).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / vector::dot(exact, exact)).sqrt()
}
