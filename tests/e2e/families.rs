//! One harness for every family's tiny checkpoint.

mod colibri;
mod configs;
mod downloads;
pub mod drafter;
pub mod encodings;
mod engram;
mod exports;
mod forced;
mod gemma4;
mod gpt_oss;
mod indexer;
mod pinned;
pub mod pull;
mod rehearsal;
pub mod sequences;
mod yarn;

use std::collections::BTreeMap;

use pinned::logits_keep_their_bits;
use sequences::{drafts_change_no_bit, neighbours_and_detours_change_no_bit};

use crate::cluster::harness::{Lan, TRANSPORTS};
use crate::support::{Outcome, Sandbox, bits, fixture, read_f32, read_json};

pub fn tokens(name: &str) -> Vec<u32> {
    serde_json::from_value(read_json(&fixture(name).join("tokens.json"))).unwrap()
}

pub fn largest_difference(ours: &[f32], theirs: &[f32]) -> f32 {
    assert_eq!(ours.len(), theirs.len());
    ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).abs()).fold(0.0, f32::max)
}

/// A measure of our logits against the reference's, at each position that it has, in rising order.
pub fn errors(name: &str, logits: &[f32], measure: fn(&[f32], &[f32]) -> f32) -> Vec<f32> {
    let (folder, width) = (fixture(name), logits.len() / tokens(name).len());
    let reference: BTreeMap<usize, Vec<f32>> = if folder.join("logits.f32").exists() {
        let all = read_f32(&folder.join("logits.f32"));
        assert_eq!(all.len(), logits.len());
        all.chunks(width).map(Vec::from).enumerate().collect()
    } else {
        serde_json::from_value(read_json(&folder.join("expected.json"))["logits"].take()).unwrap()
    };
    let ours = |position: usize| &logits[position * width..][..width];
    let mut errors: Vec<_> = reference.iter().map(|(&at, row)| measure(ours(at), row)).collect();
    errors.sort_by(f32::total_cmp);
    errors
}

/// Over positions, of the root mean square error. The reference logits have a deviation of 1.
pub fn median_error(name: &str, logits: &[f32]) -> f32 {
    let errors = errors(name, logits, |ours, theirs| {
        let squares = ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).powi(2));
        (squares.sum::<f32>() / ours.len() as f32).sqrt()
    });
    errors[errors.len() / 2]
}

fn matches_the_reference(name: &str) {
    let (sandbox, model) = (Sandbox::new(), fixture(name));
    for chunk in ["0", "1"] {
        let logits = sandbox.logits(&model, &["--exact", "--threads", "1", "--chunk", chunk]);
        let worst = errors(name, &logits, largest_difference).pop().unwrap();
        assert!(worst <= 2e-3, "off by {worst} with --chunk {chunk}");
    }
    let median = match forced::records_routes(name) {
        true => forced::worst_layer_error(name, &model, false),
        false => median_error(name, &sandbox.logits(&model, &["--threads", "1"])),
    };
    assert!(median <= 0.04, "a median error of {median}");
}

fn placement_changes_no_bit(name: &str) {
    let (sandbox, model) = (Sandbox::new(), fixture(name));
    let expected = bits(&sandbox.logits(&model, &["--threads", "1"]));
    for flags in [
        "--threads 1 --chunk 1",
        "--threads 3 --chunk 37",
        "--threads 1 --chunk 20 --cap 0",
        "--threads 1 --chunk 7 --cap 2",
    ] {
        let flags: Vec<_> = flags.split(' ').collect();
        assert!(bits(&sandbox.logits(&model, &flags)) == expected, "{flags:?}");
    }
}

fn workers_change_no_bit(name: &str) {
    for flags in [&["--chunk", "19"][..], &["--exact"]] {
        let lan = Lan::new(fixture(name));
        let coordinator = lan.coordinator(2, flags);
        let _workers =
            TRANSPORTS.map(|name| lan.start(coordinator.worker(name).args(["--transport", name])));
        assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
    }
}

/// Rounding moves a weight by about 0.5% in int8 and 9% in int4, and some twenty matrices lie in a
/// row. A misplaced byte gives an error of 1.4.
fn quant_and_convert_stay_close(name: &str) {
    let (sandbox, model) = (Sandbox::new(), fixture(name));
    let flags = ["--exact", "--threads", "1"];
    let convert = |quant| {
        sandbox
            .coli(["convert", "--quant", quant, "--model", quant, "--repo"])
            .arg(&model)
            .succeeds();
        sandbox.path(quant)
    };
    let [int8, int4] = if forced::records_routes(name) {
        ["int8", "int4"].map(|quant| forced::worst_layer_error(name, &convert(quant), true))
    } else {
        let quantised = sandbox.logits(&model, &[&flags[..], &["--quant", "int8"]].concat());
        sandbox.score(&convert("int4"), &model.join("tokens.json")).args(flags).succeeds();
        let int4 = median_error(name, &sandbox.written_logits());
        // A fixture that amplifies rounding has a reference for its rounded weights too.
        if model.join("int8-logits.f32").exists() {
            let worst = largest_difference(&quantised, &read_f32(&model.join("int8-logits.f32")));
            return assert!(worst <= 2e-3 && int4 < 0.5, "off by {worst} in int8, {int4} in int4");
        }
        [median_error(name, &quantised), int4]
    };
    assert!(int8 < 0.05 && int4 < 0.5, "{int8} in int8, {int4} in int4");
}

fn cache_route_takes_effect(name: &str) {
    let (sandbox, model) = (Sandbox::new(), fixture(name));
    let changed = |flags: &[&str]| {
        let mut score = sandbox.score(&model, &model.join("tokens.json"));
        score.args(["--chunk", "2", "--cap", "2", "--threads", "1"]).args(flags);
        (score.json()["stats"]["experts_changed"].as_f64(), bits(&sandbox.written_logits()))
    };
    let (plain, lossy) =
        (changed(&[]), changed(&["--cache-route", "--route-j", "1", "--route-m", "8"]));
    assert_eq!(plain.0, None);
    assert!(lossy.0.unwrap() > 0.0 && lossy.1 != plain.1, "{:?}", lossy.0);
}

macro_rules! families {
    (@tests $fixture:literal: $($test:ident)*) => {$(
        #[test]
        fn $test() {
            super::$test($fixture);
        }
    )*};
    ($($module:ident: $fixture:literal,)*) => {$(
        mod $module {
            families!(@tests $fixture:
                matches_the_reference
                logits_keep_their_bits
                placement_changes_no_bit
                workers_change_no_bit
                quant_and_convert_stay_close
                cache_route_takes_effect
                neighbours_and_detours_change_no_bit
                drafts_change_no_bit
            );
        }
    )*};
}

families! {
    deepseek_v3: "deepseek-v3",
    deepseek_v4: "deepseek-v4-flash",
    deepseek_v41: "deepseek-v4.1-flash",
    gemma_4: "gemma-4",
    glm_4_5: "glm-4.5",
    glm_5_2: "glm-5.2",
    glm_5_2_fp8: "glm-5.2-fp8",
    glm_5_2_g64: "glm-5.2-colibri-g64",
    glm_5_2_row: "glm-5.2-colibri-row",
    glm_5_3: "glm-5.3-flash",
    gpt_oss_mxfp4: "gpt-oss",
    granitemoe: "granitemoe",
    inkling: "inkling",
    kimi_k2: "kimi-k2",
    kimi_k3: "kimi-k3",
    mimo_v2: "mimo-v2",
    minimax_m2: "minimax-m2",
    mixtral: "mixtral",
    olmoe: "olmoe",
    qwen3_6: "qwen3.6",
    qwen3_8: "qwen3.8-flash-next",
    qwen3_moe: "qwen3-moe",
    qwen3_next: "qwen3-next",
    qwen4: "qwen4",
}
