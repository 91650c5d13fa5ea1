//! `score` and `bench speed`.

use std::ops::Range;

use crate::support::{Outcome, Sandbox, bits, fixture, read_f32, read_json};

/// From the reference logits, in f64.
fn reference_perplexity(name: &str, positions: Range<usize>) -> f64 {
    let tokens = read_json(&fixture(name).join("tokens.json"));
    let logits = read_f32(&fixture(name).join("logits.f32"));
    let rows: Vec<_> = logits.chunks(logits.len() / tokens.as_array().unwrap().len()).collect();
    let surprise = |position: usize| {
        let total: f64 = rows[position].iter().map(|&logit| f64::from(logit).exp()).sum();
        total.ln() - f64::from(rows[position][tokens[position + 1].as_u64().unwrap() as usize])
    };
    (positions.clone().map(surprise).sum::<f64>() / positions.len() as f64).exp()
}

#[test]
fn perplexity_covers_every_token_but_the_first_and_the_skipped() {
    let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
    for skip in [0, 30] {
        let flags = ["--exact", "--chunk", "7", "--skip", &skip.to_string()];
        let result = sandbox.score(&model, &model.join("tokens.json")).args(flags).json();
        assert_eq!(result["predictions"], 47 - skip);
        assert!(
            (result["perplexity"].as_f64().unwrap() / reference_perplexity("granitemoe", skip..47)
                - 1.0)
                .abs()
                < 1e-4
        );
    }
}

#[test]
fn a_window_forgets_the_one_before() {
    let (sandbox, model) = (Sandbox::new(), fixture("olmoe"));
    std::fs::write(sandbox.path("ids.json"), "[5, 9, 2, 5, 9, 2]").unwrap();
    let result = sandbox.score(&model, &sandbox.path("ids.json")).args(["--window", "3"]).json();
    let logits = bits(&sandbox.written_logits());
    assert_eq!((&result["predictions"], &logits[..360]), (&4.into(), &logits[360..]));
}

#[test]
fn a_model_does_not_diverge_from_itself() {
    let (sandbox, model) = (Sandbox::new(), fixture("olmoe"));
    let score = |against| {
        let mut command = sandbox.score(&model, &model.join("tokens.json"));
        command.arg("--against").arg(fixture(against));
        command
    };
    let result = score("olmoe").json();
    assert_eq!([&result["kl_divergence"], &result["top_agreement"]], [0.0, 1.0]);
    score("granitemoe").fails_with(&["one vocabulary"]);
}

#[test]
fn the_scalar_kernel_gives_the_same_logits() {
    let (sandbox, model) = (Sandbox::new(), fixture("granitemoe"));
    let fastest = bits(&sandbox.logits(&model, &[]));
    let finished =
        sandbox.score(&model, &model.join("tokens.json")).env("COLI_KERNEL", "scalar").succeeds();
    assert!(finished.stderr.contains("(scalar)") && bits(&sandbox.written_logits()) == fastest);
}

#[test]
fn bench_speed_counts_every_stream_and_leaves_out_its_warm_up() {
    let flags = [
        "bench",
        "speed",
        "--json",
        "--prompt-tokens",
        "20",
        "--ngen",
        "5",
        "--depth",
        "9",
        "--streams",
        "3",
        "--model",
    ];
    let result = Sandbox::new().coli(flags).arg(fixture("granitemoe")).json();
    let stats = &result["stats"];
    assert_eq!(
        [&stats["prefill_tokens"], &stats["decode_tokens"], &stats["bytes_read"]],
        [20, 15, 0]
    );
    assert_eq!([&stats["hit_rate"], &stats["remote_share"]], [1.0, 0.0]);
    assert!(
        ["prefill_tok_s", "decode_tok_s", "peak_rss_bytes"]
            .iter()
            .all(|key| stats[key].as_f64().unwrap() > 0.0)
    );
}

#[test]
fn a_quiz_scores_each_choice_as_score_does_the_whole_text() {
    let sandbox = Sandbox::new();
    sandbox.copy(&["granitemoe", "tiny-chat"], "model");
    let surprise = |text: &str| {
        std::fs::write(sandbox.path("text"), text).unwrap();
        let result = sandbox.coli(["score", "--json", "--model", "model", "--text", "text"]).json();
        result["perplexity"].as_f64().unwrap().ln() * result["predictions"].as_f64().unwrap()
    };
    let prompt = "Question: Ice is?\nAnswer:";
    let expected = [" a gas", " solid water"]
        .map(|choice| surprise(prompt) - surprise(&format!("{prompt}{choice}")));
    let likelier = if expected[0] > expected[1] { "A" } else { "B" };
    let item = format!(
        r#"{{"question": "Ice is?", "choices": {{"text": ["a gas", "solid water"], "label": ["A", "B"]}}, "answerKey": "{likelier}"}}"#
    );
    std::fs::write(sandbox.path("arc_challenge.jsonl"), format!("{item}\n").repeat(5)).unwrap();

    let flags = [
        "bench",
        "arc_challenge",
        "--json",
        "--model",
        "model",
        "--data",
        ".",
        "--limit",
        "3",
        "--chunk",
        "4",
    ];
    let result = sandbox.coli(flags).json();
    assert_eq!((&result["questions"], &result["acc"]["value"]), (&3.into(), &1.0.into()));
    for (choice, expected) in expected.into_iter().enumerate() {
        assert!((result["log_likelihoods"][0][choice].as_f64().unwrap() - expected).abs() < 1e-6);
    }
    sandbox.coli(["bench", "mmlu"]).fails_with(&["--data"]);
}

#[test]
fn a_shortcut_shows_what_it_changed() {
    let (sandbox, model) = (Sandbox::new(), fixture("olmoe"));
    let score = || sandbox.score(&model, &model.join("tokens.json"));
    assert!(score().json()["stats"]["experts_changed"].is_null());
    let pruned = score().args(["--expert-top-k", "1", "--against"]).arg(&model).succeeds();
    let result: serde_json::Value = serde_json::from_str(&pruned.stdout).unwrap();
    assert!(
        pruned.stderr.contains("50.0% of experts changed")
            && result["kl_divergence"].as_f64().unwrap() > 0.0
    );
}

#[test]
fn a_vast_text_is_scored_inside_the_ram_ceiling() {
    let sandbox = Sandbox::new();
    sandbox.copy(&["granitemoe", "tiny-chat"], "model");
    // This tokenizer has no token for "ж", so the text is dear to tokenise and cheap to score.
    std::fs::write(sandbox.path("text"), format!("{}.\n", "ж".repeat(5000)).repeat(300)).unwrap();
    let flags = ["score", "--json", "--model", "model", "--text", "text", "--ram", "0.1"];
    let result = sandbox.coli(flags).args(["--window", "100"]).json();
    assert_eq!(result["predictions"], 6 * 99);
    assert!(result["stats"]["peak_rss_bytes"].as_f64().unwrap() < 0.1e9);

    std::fs::write(sandbox.path("text"), "a.".repeat(100_000)).unwrap();
    sandbox.coli(flags).args(["--ctx", "500"]).fails_with(&["context of 500", "--window"]);
}
