//! GLM-5.2's draft layer.

use coli_engine::{Draft, Engine, Entry, Logits, Options, Weights};
use coli_kernels::vector;

use super::sequences::{follow, open};
use super::{largest_difference, tokens};
use crate::cluster::harness::Lan;
use crate::support::{Outcome, Sandbox, fixture, read_f32};

const GLM: &str = "glm-5.2";

fn drafting() -> Options {
    Options { exact: true, draft: Draft::Depth(3), ..Options::default() }
}

fn draft_logits(engine: &Engine, name: &str) -> Vec<f32> {
    let tokens = tokens(name);
    let before = engine.extend(engine.new_sequence(), &tokens[..tokens.len() - 1], Logits::None);
    let sequence = engine.new_draft_sequence().unwrap();
    let entry = Entry::new(sequence, tokens[1..].to_vec(), Logits::All);
    engine.run_drafter(entry, before.unwrap().states).unwrap().logits.values().to_vec()
}

fn reference() -> Vec<f32> {
    read_f32(&fixture(GLM).join("mtp-logits.f32"))
}

#[test]
fn its_logits_match_the_reference() {
    let logits = draft_logits(&open(&fixture(GLM), drafting()), GLM);
    assert!(largest_difference(&logits, &reference()) <= 2e-3);
}

#[test]
fn its_logits_match_the_reference_in_a_gguf() {
    let logits = draft_logits(&open(&fixture("gguf/glm-5.2.gguf"), drafting()), GLM);
    assert!(largest_difference(&logits, &reference()) <= 2e-3);
}

/// Rows that were made from guessed states must leave no trace in later drafts.
#[test]
fn each_draft_begins_with_the_references_best_token() {
    let (engine, reference) = (open(&fixture(GLM), drafting()), reference());
    let (rows, mut drafts) = (Vec::from_iter(reference.chunks(engine.vocab())), 0);
    follow(&engine, &tokens(GLM), |known, step| {
        if let [_, first, ..] = step {
            assert_eq!(vector::top_indices(rows[known - 2], 1), [*first as usize], "at {known}");
            drafts += 1;
        }
    });
    assert!(drafts > 40, "{drafts}");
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
        std::fs::remove_file(model.join(file).with_extension("safetensors")).unwrap();
        assert!(!drafts(drafting()), "{file}");
    }
}

#[test]
fn answers_are_those_of_draft_0_alone_and_through_a_worker() {
    for sampling in ["--temp 0", "--temp 1 --seed 7"] {
        let lan = Lan::new(fixture(GLM));
        lan.sandbox.copy(&[GLM, "tiny-chat"], "model");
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
