//! The models' own draft layers.

use std::fs;
use std::path::Path;

use coli_engine::draft::{Leeway, Pacer, Speculator};
use coli_engine::{Draft, Engine, Entry, Logits, Options, Output, Weights};
use coli_kernels::top_k;

use super::sequences::{follow, open};
use super::{largest_difference, tokens};
use crate::cluster::harness::Lan;
use crate::support::{Outcome, Sandbox, fixture, read_f32};

const GLM: &str = "glm-5.2";
const QWEN: &str = "qwen3.6-mtp";
/// These have a reference for chained drafts too.
const CHAINED: [&str; 5] =
    [QWEN, "qwen3.8-flash-next-mtp", "qwen4", "glm-5.3-flash-mtp", "deepseek-v4-flash-mtp"];

pub fn drafting() -> Options {
    Options { exact: true, draft: Draft::Depth(3), ..Options::default() }
}

fn run_drafter(engine: &Engine, name: &str) -> Output {
    let tokens = tokens(name);
    let before = engine.extend(engine.new_sequence(), &tokens[..tokens.len() - 1], Logits::None);
    let sequence = engine.new_draft_sequence().expect(name);
    let entry = Entry::new(sequence, tokens[1..].to_vec(), Logits::All);
    engine.run_drafter(entry, before.unwrap().states).unwrap()
}

pub fn draft_logits(engine: &Engine, name: &str) -> Vec<f32> {
    run_drafter(engine, name).logits.values().to_vec()
}

fn reference(name: &str) -> Vec<f32> {
    read_f32(&fixture(name).join("mtp-logits.f32"))
}

fn best(logits: &[f32]) -> u32 {
    top_k::indices(logits, 1)[0] as u32
}

#[test]
fn its_logits_match_the_reference() {
    for model in [GLM, "gguf/glm-5.2.gguf"] {
        let logits = draft_logits(&open(&fixture(model), drafting()), GLM);
        assert!(largest_difference(&logits, &reference(GLM)) <= 2e-3, "{model}");
    }
}

#[test]
fn its_logits_match_the_reference_along_a_chain_of_drafts() {
    for name in CHAINED {
        let engine = open(&fixture(name), drafting());
        let mut output = run_drafter(&engine, name);
        let worst = largest_difference(output.logits.values(), &reference(name));
        assert!(worst <= 2e-3, "{name} is off by {worst}");
        for expected in read_f32(&fixture(name).join("mtp-chain.f32")).chunks(engine.vocab()) {
            let Output { sequence, mut logits, mut states } = output;
            let tokens = vec![best(logits.take_last(1).values())];
            let entry = Entry::new(sequence, tokens, Logits::Last);
            output = engine.run_drafter(entry, states.take_last(1)).unwrap();
            assert!(largest_difference(output.logits.values(), expected) <= 2e-3, "{name}");
        }
    }
}

/// Rows that were made from guessed states must leave no trace in later drafts.
#[test]
fn each_draft_begins_with_the_references_best_token() {
    for name in CHAINED.into_iter().chain([GLM]) {
        let (engine, reference) = (open(&fixture(name), drafting()), reference(name));
        let (rows, mut drafts) = (Vec::from_iter(reference.chunks(engine.vocab())), 0);
        follow(&engine, &tokens(name)[..48], |known, step| {
            if let [_, first, ..] = step {
                assert_eq!(best(rows[known - 2]), *first, "{name} at {known}");
                drafts += 1;
            }
        });
        assert!(drafts > 40, "{drafts}");
    }
}

/// A prompt's tokens reach the layer's caches without passing its experts.
#[test]
fn the_draft_after_a_prompt_is_the_references_chain() {
    for name in CHAINED {
        let (engine, tokens) = (open(&fixture(name), drafting()), tokens(name));
        let (mut speculator, mut pacer) = (Speculator::new(&engine), Pacer::default());
        let mut sequence = engine.new_sequence();
        let leeway = |end| Leeway { end, room: 3, alone: true };
        for end in [70, tokens.len() - 1] {
            let entry = speculator.entry(&engine, &mut pacer, sequence, &tokens, leeway(end));
            let output = engine.forward(vec![entry.unwrap()]).unwrap().remove(0);
            sequence = speculator.finish(&engine, &mut pacer, output, None, &[]);
        }
        speculator.entry(&engine, &mut pacer, sequence, &tokens, leeway(tokens.len())).unwrap();
        let rows = [reference(name), read_f32(&fixture(name).join("mtp-chain.f32"))].concat();
        let expected = rows.chunks(engine.vocab()).skip(tokens.len() - 2).take(3).map(best);
        assert_eq!(speculator.draft(), Vec::from_iter(expected), "{name}");
    }
}

#[test]
fn relatives_load_theirs() {
    for name in ["qwen3-next", "deepseek-v3", "glm-4.5"] {
        assert!(open(&fixture(name), drafting()).new_draft_sequence().is_some(), "{name}");
    }
}

#[test]
fn a_container_drafts_and_one_without_the_layer_opens() {
    let sandbox = Sandbox::new();
    let source = sandbox.copy(&[QWEN], "source");
    let convert = |out| {
        sandbox.coli(["convert", "--model", out, "--quant", "int8", "--repo", "source"]).succeeds();
        sandbox.path(out)
    };
    let (ours, expected) =
        (draft_logits(&open(&convert("with"), drafting()), QWEN), reference(QWEN));
    let close = ours.iter().zip(&expected).filter(|(a, b)| (**a - **b).abs() < 0.1).count();
    assert!(close * 2 > ours.len(), "{close} of {}", ours.len());

    respell(&source, "mtp.fc.", "mtp.xx.");
    let without = convert("without");
    assert!(open(&without, drafting()).new_draft_sequence().is_none());
}

/// Gives tensors other names of the same length, so that they are missing.
fn respell(model: &Path, from: &str, to: &str) {
    for path in fs::read_dir(model).unwrap().map(|file| file.unwrap().path()) {
        let mut bytes = fs::read(&path).unwrap();
        while let Some(at) = bytes.windows(from.len()).position(|part| part == from.as_bytes()) {
            bytes[at..][..to.len()].copy_from_slice(to.as_bytes());
        }
        coli_host::write_atomic(&path, &bytes).unwrap();
    }
}

#[test]
fn a_layer_that_lacks_a_tensor_is_left_out_with_a_warning() {
    for (from, to) in
        [("mtp.norm", "mtp.gone"), ("mtp.layers.0.mlp.experts.d", "mtp.layers.0.mlp.experts.x")]
    {
        let sandbox = Sandbox::new();
        respell(&sandbox.copy(&[QWEN, "tiny-chat"], "model"), from, to);
        let run =
            sandbox.coli("run --model model --raw --threads 1 --ngen 3 abc".split(' ')).succeeds();
        assert!(run.stderr.contains("the draft layer is left out"), "{}", run.stderr);
    }
}

#[test]
fn a_container_made_from_fp8_drafts_and_has_its_indexer() {
    let (sandbox, name) = (Sandbox::new(), "glm-5.2-fp8");
    sandbox
        .coli(["convert", "--model", "out", "--quant", "int8", "--repo"])
        .arg(fixture(name))
        .succeeds();
    let [source, container] = [fixture(name), sandbox.path("out")]
        .map(|model| draft_logits(&open(&model, drafting()), name));
    let close = source.iter().zip(&container).filter(|(a, b)| (**a - **b).abs() < 0.1).count();
    assert!(close * 2 > source.len(), "{close} of {}", source.len());
    assert!(!sandbox.coli(["info", "out"]).succeeds().stderr.contains("indexer"));
}

#[test]
fn it_is_left_out_without_all_of_its_files_or_the_ram_for_it() {
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["glm-5.2-colibri-row"], "model");
    let drafts = |options| open(&model, options).new_draft_sequence().is_some();
    assert!(drafts(drafting()) && !drafts(Options::default()));

    let least =
        sandbox.coli(["plan", "--json", "--ram", "0.001", "model"]).json()["ram"]["least"].as_u64();
    // The plan counts the scratch of every core's thread, so the engine must have them all.
    let tight = Options { draft: Draft::Auto, ram: least, ..Options::default() };
    let engine = Engine::open(Weights::open(&model).unwrap(), tight).unwrap();
    assert!(engine.new_draft_sequence().is_none());
    for file in ["out-mtp-00001", "out-mtp-00000", "out-mtp-00002"] {
        fs::remove_file(model.join(file).with_extension("safetensors")).unwrap();
        assert!(!drafts(drafting()), "{file}");
    }
}

#[test]
fn answers_are_those_of_draft_0_alone_and_through_a_worker() {
    for (name, sampling) in [(GLM, "--temp 0"), (GLM, "--temp 1 --seed 7"), (QWEN, "--temp 0")] {
        let lan = Lan::new(fixture(name));
        lan.sandbox.copy(&[name, "tiny-chat"], "model");
        let run = |flags: &str| {
            let all = format!(
                "run --model model --raw --json --threads 1 --ngen 40 --ignore-eos {sampling} {flags} abcdef"
            );
            lan.coli(all.split_whitespace())
        };
        let expected = run("--draft 0").json()["tokens"].take();
        for flags in ["--draft 1", "--draft 3", "--draft auto"] {
            assert_eq!(run(flags).json()["tokens"], expected, "{flags}");
        }
        let cluster = "--cluster-listen 127.0.0.1:0 --no-local-experts --min-workers 1";
        let mut coordinator = lan.start(&mut run(&format!("--draft 2 {cluster}")));
        let line = coordinator.logs("cluster listening on ");
        let mut worker =
            lan.coli(["worker", "--threads", "1", "--store", "store", "--coordinator"]);
        let _worker = lan.start(worker.args(line.rsplit(' ').next()));
        let answer = coordinator.json();
        assert_eq!((&answer["tokens"], &answer["stats"]["remote_share"]), (&expected, &1.0.into()));
    }
}
