//! Experts that `tests/system/rehearsal` has planted in full-size sparse files.

use std::path::PathBuf;
use std::sync::Arc;

use coli_engine::{Draft, Local, Options, Weights};
use coli_host::json;
use coli_kernels::{Activations, Rows};
use coli_store::{ExpertCall, Experts, Group, StoreOptions};
use serde::Deserialize;

#[derive(Deserialize)]
struct Planted {
    layer: u32,
    expert: u32,
    input: Vec<(usize, f32)>,
    output: Vec<(usize, f32)>,
}

#[test]
#[ignore = "needs the files that tests/system/test_rehearsal.py writes"]
fn planted_experts_give_their_answers() {
    let scratch = PathBuf::from(std::env::var_os("COLI_REHEARSAL").unwrap());
    for folder in ["glm-5.2", "kimi-k3"].map(|name| scratch.join(name)) {
        let store = StoreOptions { cap: Some(0), ..StoreOptions::default() };
        // The dense weights are never loaded, so the ceiling is never approached.
        let options =
            Options { ram: Some(1 << 37), draft: Draft::Auto, store, ..Options::default() };
        let local = Local::open(Weights::open(&folder).unwrap(), options).unwrap();
        let planted: Vec<Planted> = json::read(&folder.join("planted.json")).unwrap();
        assert!(!planted.is_empty());
        for Planted { layer, expert, input, output } in planted {
            let experts = local.catalog.layer(layer).unwrap();
            let (mut row, mut found) = (Rows::zeros(1, experts.width), vec![0.0; experts.width]);
            input.into_iter().for_each(|(col, value)| row[0][col] = value);
            let input =
                Arc::new(Activations::new(&local.thread_pool, &row, experts.input_form(true)));
            let groups = vec![Group { expert, rows: vec![0] }];
            let call = ExpertCall { layer, input, groups, hints: Vec::new() };
            Arc::clone(&local.store)
                .submit(call)
                .unwrap()
                .collect()
                .unwrap()
                .add_into(0, 1.0, &mut found);
            for (col, expected) in output {
                assert!(
                    (found[col] - expected).abs() < 1e-3,
                    "{layer}, {expert}: {} is not {expected}",
                    found[col]
                );
            }
        }
    }
}
