//! Prefill is paid once, and the cache never changes a reply.

use std::fs;

use serde_json::{Value, json};

use super::harness::*;
use crate::support::{Sandbox, fixture};

/// Log-probabilities make a comparison of replies one of the logits' bits.
fn essay(topic: usize) -> Value {
    with(&saying(&format!("{topic} is a fine topic. ").repeat(8)), json!({ "logprobs": true }))
}

/// A reply's choices, and how many tokens of its prompt were computed.
fn ask(server: &Server, body: &Value) -> (Value, u64) {
    let mut reply = server.ask(CHAT, body);
    let count = |pointer| reply.pointer(pointer).unwrap().as_u64().unwrap();
    let computed =
        count("/usage/prompt_tokens") - count("/usage/prompt_tokens_details/cached_tokens");
    (reply["choices"].take(), computed)
}

pub fn saved_files(sandbox: &Sandbox) -> Vec<std::path::PathBuf> {
    let folders = fs::read_dir(sandbox.path("state/prefixes")).into_iter().flatten();
    let files = folders.flat_map(|folder| fs::read_dir(folder.unwrap().path()).unwrap());
    let paths = files.map(|file| file.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "prefix")).collect()
}

#[test]
fn a_reply_is_the_same_alone_in_a_crowd_cached_and_after_a_kill() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let (alone, computed) = ask(&server, &essay(0));
    assert!(computed > 100);
    ask(&server, &saying("Give it a title."));
    assert_eq!(ask(&server, &essay(0)), (alone.clone(), 1));
    let file = eventually("a saved prefix", || saved_files(&sandbox).pop());
    #[cfg(unix)]
    for path in [&*file, file.parent().unwrap()] {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    drop(server);
    assert_eq!(ask(&Server::start(&sandbox, &[]), &essay(0)), (alone.clone(), 1));

    let cold = Sandbox::new();
    let server = Server::start(&cold, &["--prefix-disk", "0", "--chunk", "50"]);
    let endless = |topic| with(&essay(topic), json!({ "max_tokens": 30_000 }));
    let _crowd: Vec<_> = (1..8).map(|topic| server.open(CHAT, &endless(topic))).collect();
    assert_eq!(ask(&server, &essay(0)).0, alone);
    assert_eq!(server.scheduler()["totals"]["completed"], 1);
    assert!(!cold.path("state/prefixes").exists());
}

#[test]
fn the_next_turn_computes_only_what_is_new() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let (_, first) = ask(&server, &essay(0));
    let mut next = essay(0);
    let turns = [("assistant", "Yes."), ("user", "Why?")];
    let turns = turns.map(|(role, content)| json!({ "role": role, "content": content }));
    next["messages"].as_array_mut().unwrap().extend(turns);
    let (warm, computed) = ask(&server, &next);
    let (cold, whole) = ask(&Server::start(&sandbox, &["--prefix-disk", "0"]), &next);
    assert_eq!(warm, cold);
    assert!(computed <= whole - first);
}

#[test]
fn other_numerics_do_not_share_prefixes() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &[]);
    let (_, computed) = ask(&server, &essay(0));
    eventually("a saved prefix", || saved_files(&sandbox).pop());
    assert_eq!(ask(&Server::start(&sandbox, &["--exact"]), &essay(0)).1, computed);
}

/// A sandbox whose state folder has prefixes of format version 1, for two models.
fn with_version_1_prefixes() -> Sandbox {
    let sandbox = Sandbox::new();
    for folder in fs::read_dir(fixture("saved-prefix/prefixes")).unwrap() {
        let key = folder.unwrap().file_name().into_string().unwrap();
        sandbox.copy(&[&format!("saved-prefix/prefixes/{key}")], &format!("state/prefixes/{key}"));
    }
    sandbox
}

/// Continues the conversation that is in those files.
fn next_turn() -> Value {
    let messages = [("user", "Remember this line."), ("assistant", "Yes."), ("user", "Which?")];
    let messages = messages.map(|(role, content)| json!({ "role": role, "content": content }));
    with(&saying(""), json!({ "messages": messages, "logprobs": true }))
}

#[test]
fn prefixes_of_earlier_numerics_are_deleted_and_computed_again() {
    let sandbox = with_version_1_prefixes();
    sandbox.copy(&["container-v1", "tiny-chat"], "tiny");
    let before = saved_files(&sandbox);
    let (cold, whole) = ask(&Server::start(&sandbox, &["--prefix-disk", "0"]), &next_turn());
    let (warm, computed) = ask(&Server::start(&sandbox, &[]), &next_turn());
    assert_eq!((warm, computed), (cold, whole));
    assert!(before.len() == 2 && !before.iter().any(|file| file.exists()));
}

#[test]
fn deleting_a_chat_deletes_the_prefixes_that_name_no_chat() {
    let sandbox = with_version_1_prefixes();
    coli_engine::scheduler::forget(&sandbox.path("state"), "0123456789").unwrap();
    assert!(saved_files(&sandbox).is_empty());
}

#[cfg(unix)]
#[test]
fn nothing_is_saved_from_weights_that_changed_under_the_server() {
    let sandbox = Sandbox::new();
    let (expected, whole) = ask(&Server::start(&sandbox, &["--prefix-disk", "0"]), &essay(0));
    let mut server = Server::start(&sandbox, &["--cap", "0"]);
    let path = sandbox.path("tiny/model.safetensors");
    let original = fs::read(&path).unwrap();
    let mut negated = original.clone();
    negated.iter_mut().rev().take(original.len() / 2).step_by(4).for_each(|byte| *byte ^= 0x80);
    fs::write(&path, negated).unwrap();
    assert!(server.post(CHAT).json(&essay(0)).send().unwrap().status().is_server_error());
    server.daemon.terminate();
    fs::write(&path, original).unwrap();
    assert_eq!(ask(&Server::start(&sandbox, &[]), &essay(0)), (expected, whole));
}
