use serde_json::{Value, json};

use super::*;
use crate::support::Outcome;

const SAMPLED: &str = "--ngen 24 --ignore-eos --temp 1 --seed 5";

fn tokens(sandbox: &Sandbox, flags: &str, input: &str) -> Value {
    coli(sandbox, "run", &format!("--json {flags}"), input).json()["tokens"].take()
}

#[test]
fn greedy_tokens_are_the_best_logits_that_have_a_token() {
    let sandbox = sandbox();
    let generated = tokens(&sandbox, "--raw --temp 0 --ngen 12 --ignore-eos abc", "");
    let generated: Vec<usize> = serde_json::from_value(generated).unwrap();
    let all = [&[73, 74, 75], &generated[..]].concat();
    fs::write(sandbox.path("model/tokens.json"), json!(all).to_string()).unwrap();
    let logits = sandbox.logits(&sandbox.path("model"), &[]);
    let best = |row: &[f32]| (0..120).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap();
    assert_eq!(generated, logits.chunks(123).skip(2).take(12).map(best).collect::<Vec<_>>());
}

#[test]
fn streamed_text_equals_json_text_and_the_figures_go_to_stderr() {
    let sandbox = sandbox();
    let result = coli(&sandbox, "run", &format!("{SAMPLED} --raw --json hi"), "").json();
    let streamed = coli(&sandbox, "run", &format!("{SAMPLED} --raw --profile hi"), "").succeeds();
    assert_eq!(streamed.stdout.trim_end(), result["text"].as_str().unwrap().trim_end());
    for phrase in ["24 tok", "tok/s", "hit", "RSS", "attention"] {
        assert!(streamed.stderr.contains(phrase), "{}", streamed.stderr);
    }
    assert_eq!(result["tokens"].as_array().unwrap().len(), 24);
    assert_eq!(result["finish_reason"], "length");
    assert!(result["stats"]["decode_tok_s"].as_f64().unwrap() > 0.0);
}

#[test]
fn an_answer_ends_with_its_stop_token_and_never_holds_an_unused_id() {
    let sandbox = sandbox();
    let result = coli(&sandbox, "run", "--json --temp 9 --top-p 1 --seed 1 hi", "").json();
    let ids: Vec<u64> = serde_json::from_value(result["tokens"].clone()).unwrap();
    assert_eq!(ids.iter().position(|&id| id == 0), Some(ids.len() - 1));
    assert_eq!(result["finish_reason"], "stop");
    let long = tokens(&sandbox, "--temp 9 --top-p 1 --seed 1 --ngen 400 --ignore-eos hi", "");
    assert!(long.as_array().unwrap().iter().all(|id| id.as_u64().unwrap() < 120));
}

#[test]
fn a_prompt_is_the_same_however_it_arrives() {
    let sandbox = sandbox();
    let expected = coli(&sandbox, "run", SAMPLED, "").args(["--json", "a b\n\nc"]).json();
    let chat = "<|start_of_role|>user<|end_of_role|>a b\n\nc<|end_of_text|>\n\
        <|start_of_role|>assistant<|end_of_role|>";
    for (flags, input) in [
        ("", "a b\n\nc\n"),
        ("-", "\u{feff}a b\r\n\r\nc\r\n"),
        ("a b -", "c"),
        ("a b", "c\n"),
        ("-- a b", "c"),
        ("--raw", chat),
    ] {
        assert_eq!(tokens(&sandbox, &format!("{SAMPLED} {flags}"), input), expected["tokens"]);
    }
    assert_ne!(
        tokens(&sandbox, &SAMPLED.replace("seed 5", "seed 6"), "a b\n\nc"),
        expected["tokens"]
    );
}

/// `coli run` without `--model`. The arguments in `words` are separated by `|`.
fn run_with(sandbox: &Sandbox, words: &str) -> Command {
    let mut run = sandbox.coli(format!("run --json --threads 1 {SAMPLED}").split(' '));
    run.args(words.split('|'));
    run
}

#[test]
fn the_first_argument_names_the_model_and_outranks_the_variable() {
    let sandbox = sandbox();
    let expected = tokens(&sandbox, SAMPLED, "a b");
    for words in ["model|a b", "./model|a|b", "model/|--|a|b"] {
        let mut run = run_with(&sandbox, words);
        assert_eq!(run.env("COLI_MODEL", "./nothing").json()["tokens"], expected, "{words}");
    }
    fs::write(sandbox.path("prompt"), "a b").unwrap();
    let prompt = File::open(sandbox.path("prompt")).unwrap();
    assert_eq!(run_with(&sandbox, "model").stdin(prompt).json()["tokens"], expected);

    for command in
        ["chat ./nothing", "serve ./nothing --port 0", "web ./nothing --port 0 --no-browser"]
    {
        sandbox.coli(command.split(' ')).env("COLI_MODEL", "model").fails_with(&["./nothing"]);
    }
}

#[test]
fn a_mistyped_model_is_an_error_and_a_prompt_stays_a_prompt() {
    let sandbox = sandbox();
    for typo in ["modle", "./modle", "Qwen/Qwen3-30B-A3B", "Qwen3-30B-A3B"] {
        let mut run = run_with(&sandbox, &format!("{typo}|Who are you?"));
        run.env("COLI_MODEL", "model").fails_with(&[typo, "taken for the model"]);
    }
    fs::create_dir(sandbox.path("app")).unwrap();
    fs::write(sandbox.path("app/config.json"), "{}").unwrap();
    for (words, prompt) in [
        ("TCP/IP|explained", "TCP/IP explained"),
        ("app|is|slow", "app is slow"),
        ("--|model|railways", "model railways"),
        ("--model|model|model|railways", "model railways"),
    ] {
        let answer = run_with(&sandbox, words).env("COLI_MODEL", "model").json();
        assert_eq!(answer["tokens"], tokens(&sandbox, SAMPLED, prompt), "{words}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_slow_command_is_awaited_and_a_pipe_that_was_left_open_is_given_up() {
    use std::io::{BufRead, BufReader, Write};

    let sandbox = sandbox();
    let start_waiting = |input: Stdio| {
        let mut run = run_with(&sandbox, "model|a");
        run.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = run.spawn().unwrap();
        let mut log = BufReader::new(child.stderr.as_mut().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("waiting for standard input")));
        child
    };
    let answer = |child: Child| {
        let output = child.wait_with_output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["tokens"].take()
    };
    let mut cat = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let piped = start_waiting(cat.stdout.take().unwrap().into());
    let mut silent = start_waiting(Stdio::piped());
    let _left_open = silent.stdin.take();
    assert_eq!(answer(silent), tokens(&sandbox, SAMPLED, "a"));
    // By now the other run has waited longer than this one would.
    cat.stdin.take().unwrap().write_all(b"b\n").unwrap();
    assert_eq!(answer(piped), tokens(&sandbox, SAMPLED, "a\n\nb"));
    assert!(cat.wait().unwrap().success());
}

#[test]
fn a_cut_answer_names_its_limit_and_a_whole_one_does_not() {
    let sandbox = sandbox();
    let log = |flags| coli(&sandbox, "run", flags, "hi").succeeds().stderr;
    assert!(log("--log off --ignore-eos --ngen 3").contains("at token 3; raise --ngen"));
    assert!(log("--raw --ignore-eos --ctx 16").contains("raise --ctx"));
    assert!(!log("--temp 9 --top-p 1 --seed 1").contains("cut short"));
}

#[test]
fn a_negative_seed_gives_a_new_answer_each_time() {
    let (sandbox, flags) = (sandbox(), "--ngen 24 --ignore-eos --temp 9 --seed -1");
    assert_ne!(tokens(&sandbox, flags, "hi"), tokens(&sandbox, flags, "hi"));
}

#[test]
fn reasoning_stays_off_stdout() {
    let sandbox = sandbox();
    let flags = "--think --ngen 4 --ignore-eos --temp 1 --seed 5 hi";
    let result = coli(&sandbox, "run", flags, "").arg("--json").json();
    let streamed = coli(&sandbox, "run", flags, "").succeeds();
    assert_eq!((&*streamed.stdout, &result["text"]), ("\n", &json!("")));
    assert!(streamed.stderr.contains(result["reasoning"].as_str().unwrap()));
}

#[test]
fn bad_prompts_and_flags_are_explained() {
    let sandbox = sandbox();
    coli(&sandbox, "run", "--json", "\n").fails_with(&["empty"]);
    coli(&sandbox, "run", "", b"caf\xe9").fails_with(&["UTF-8"]);
    coli(&sandbox, "run", "question", b"h\0i\0").fails_with(&["NUL", "UTF-8"]);
    coli(&sandbox, "run", "--raw --ctx 16", "a".repeat(40)).fails_with(&["40", "16", "--ctx"]);
    coli(&sandbox, "run", "--ctx 16", "a ".repeat(4_000_000)).fails_with(&["8000000"]);
    for flags in ["--top-p 2", "--temp nan", "--ngen 0", "--effort lots", "--raw --system S"] {
        coli(&sandbox, "run", flags, "hi").exits_with(2);
    }
    fs::remove_file(sandbox.path("model/chat_template.jinja")).unwrap();
    coli(&sandbox, "run", "hi", "").fails_with(&["no chat template", "--raw"]);
    coli(&sandbox, "run", "--raw --ngen 1 hi", "").succeeds();
    fs::remove_file(sandbox.path("model/tokenizer.json")).unwrap();
    coli(&sandbox, "run", "--raw hi", "").fails_with(&["tokenizer.json"]);
}

#[test]
fn a_closed_stdout_ends_the_run_quietly() {
    let sandbox = sandbox();
    let mut child = talking(coli(&sandbox, "run", "--ignore-eos --ngen 99999 --temp 2 hi", ""));
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("error"));
}

#[cfg(unix)]
#[test]
fn ctrl_c_ends_the_run_with_its_footer() {
    let sandbox = sandbox();
    let child = talking(coli(&sandbox, "run", "--ignore-eos --ngen 99999 --temp 2 hi", ""));
    let (status, stderr) = interrupt(child);
    assert!(status == Some(130) && stderr.contains("RSS"), "{status:?} {stderr}");
}
