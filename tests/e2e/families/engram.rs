//! DeepSeek V4.1's engrams, which need the tokenizer and keep their tables in the download.

use std::fs;

use super::configs::changed;
use crate::cluster::harness::Lan;
use crate::cluster::shares::pull_dense_only;
use crate::support::{Outcome, Sandbox, fixture};

const NAME: &str = "deepseek-v4.1-flash";

#[test]
fn a_tokenizer_that_is_missing_or_of_another_model_is_refused() {
    let sandbox = Sandbox::new();
    let model =
        changed(&sandbox, NAME, &serde_json::json!({ "engram_compressed_vocab_size": 255 }));
    let mut score = sandbox.score(&model, &model.join("tokens.json"));
    score.fails_with(&["256 distinct spellings", "engram_compressed_vocab_size"]);
    fs::remove_file(model.join("tokenizer.json")).unwrap();
    score.fails_with(&["by their spelling", "tokenizer.json"]);
}

#[test]
fn a_dense_only_download_has_the_tables_and_runs_with_quant_beside_a_worker() {
    let lan = Lan::new(fixture(NAME));
    let (_hub, dense) = pull_dense_only(&lan);
    let cluster = ["--no-local-experts", "--min-workers", "1"];
    let coordinator = lan.listen_with(&dense, "127.0.0.1:0", &cluster, &["--quant", "int4"]);
    let _worker = lan.start(coordinator.worker("worker").arg("--model").arg(&lan.model));
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
}
