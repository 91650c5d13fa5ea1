//! Saved conversations: none is lost, and each can be listed, resumed and deleted.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::*;
use crate::support::{Outcome, fixture, read_json};

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

pub fn files_ending(sandbox: &Sandbox, folder: &str, extension: &str) -> Vec<PathBuf> {
    let mut files = files_under(&sandbox.path("state").join(folder));
    files.retain(|path| path.extension().is_some_and(|end| end == extension));
    files
}

/// The saved files' contents with their `name`, oldest first.
pub fn conversations(sandbox: &Sandbox) -> Vec<Value> {
    let read = |path: PathBuf| {
        let mut saved = read_json(&path);
        saved["name"] = path.file_stem().unwrap().to_str().into();
        saved
    };
    let mut all: Vec<_> = files_ending(sandbox, "chats", "json").into_iter().map(read).collect();
    all.sort_by_key(|saved| saved["saved_at_ms"].as_i64());
    all
}

/// What the user said in each conversation, in alphabetical order.
fn questions(sandbox: &Sandbox) -> Vec<String> {
    let said = |saved: Value| {
        let messages = saved["messages"].as_array().unwrap().iter();
        let asked = messages.filter(|message| message["role"] == "user");
        asked.map(|message| message["content"].as_str().unwrap()).collect::<Vec<_>>().join("|")
    };
    let mut all: Vec<_> = conversations(sandbox).into_iter().map(said).collect();
    all.sort();
    all
}

/// The name in the row of `--list` that holds `text`.
fn name_of(sandbox: &Sandbox, text: &str) -> String {
    let list = sandbox.coli(["chat", "--list"]).succeeds().stdout;
    let row = list.lines().skip(1).find(|row| row.contains(text));
    row.unwrap_or_else(|| panic!("no {text:?} in:\n{list}")).split(' ').next().unwrap().to_owned()
}

/// `coli chat --resume`, with no model named.
fn resume(sandbox: &Sandbox, name: &str, input: &str) -> Command {
    fs::write(sandbox.path("stdin"), input).unwrap();
    let mut resume = sandbox.coli(["chat", "--threads", "1", "--ngen", "2", "--resume", name]);
    resume.stdin(File::open(sandbox.path("stdin")).unwrap());
    resume
}

#[test]
fn reset_new_and_another_system_prompt_start_over_and_keep_the_old_conversation() {
    let sandbox = endless();
    let fresh = coli(&sandbox, "run", "--temp 1 --seed 5 --ngen 8", "B").succeeds().stdout;
    chat(&sandbox, "--ngen 8", "A\n");
    assert_eq!(chat(&sandbox, "--ngen 8", ":reset\n:typo\n\nB\n").stdout, fresh);
    chat(&sandbox, "--ngen 1 --system S", "C\n");
    chat(&sandbox, "--ngen 1 --new", "D\n:reset\n");
    chat(&sandbox, "--ngen 1", "E\n");
    chat(&sandbox, "--ngen 1 --system S", "F\n");
    assert_eq!(questions(&sandbox), ["A", "B", "C|F", "D", "E"]);
    let last = conversations(&sandbox).pop().unwrap();
    assert_eq!(last["messages"][0], json!({ "role": "system", "content": "S" }));
}

#[test]
fn a_conversation_follows_its_model_through_other_numerics_an_edit_and_a_move() {
    let sandbox = endless();
    chat(&sandbox, "--ngen 1", "A\n");
    chat(&sandbox, "--ngen 1 --exact", "B\n");
    let mut config = read_json(&sandbox.path("model/config.json"));
    config["rms_norm_eps"] = json!(0.001);
    fs::write(sandbox.path("model/config.json"), config.to_string()).unwrap();
    chat(&sandbox, "--ngen 1", "C\n");
    fs::rename(sandbox.path("model"), sandbox.path("moved")).unwrap();
    chat(&sandbox, "--ngen 1 moved", "D\n");
    sandbox.copy(&["granitemoe", "tiny-chat"], "model");
    chat(&sandbox, "--ngen 1", "E\n");
    assert_eq!(questions(&sandbox), ["A|B|C|D", "E"]);
}

#[test]
fn a_second_chat_at_the_same_time_gets_a_conversation_of_its_own() {
    let sandbox = endless();
    chat(&sandbox, "--ngen 1", "A\n");
    let mut first = coli(&sandbox, "chat", "--ngen 1", "");
    first.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut first = first.spawn().unwrap();
    first.stdin.as_mut().unwrap().write_all(b"B\n").unwrap();
    first.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();

    let name = name_of(&sandbox, "  A");
    assert!(chat(&sandbox, "--ngen 1", "C\n").stderr.contains("in use by another chat"));
    sandbox.coli(["chat", "--delete", &name]).fails_with(&["in use"]);
    first.stdin.take().unwrap().write_all(b"D\n").unwrap();
    assert!(first.wait_with_output().unwrap().status.success());
    assert_eq!(questions(&sandbox), ["A|B|D", "C"]);
}

#[test]
fn a_conversation_resumes_with_its_model_and_is_deleted_with_its_prefixes() {
    let sandbox = endless();
    let (secret, other) = ("secret ".repeat(40), "other ".repeat(40));
    chat(&sandbox, "--ngen 2", &format!("{other}\n"));
    let prefixes = || files_ending(&sandbox, "prefixes", "prefix");
    let others = prefixes();
    chat(&sandbox, "--ngen 2 --new", &format!("{secret}\n:reset\n"));
    let name = name_of(&sandbox, "secret");
    resume(&sandbox, &name, "again\n").arg("--exact").succeeds();
    assert_eq!(questions(&sandbox), [other.clone(), format!("{secret}|again")]);
    resume(&sandbox, &name, "").args(["--system", "S"]).fails_with(&["another system prompt"]);
    assert!(!others.is_empty() && prefixes().len() >= others.len() + 2);

    fs::remove_dir_all(sandbox.path("model")).unwrap();
    sandbox.coli(["chat", "--delete", &name]).succeeds();
    assert_eq!((questions(&sandbox), prefixes()), (vec![other], others));
    for name in [&name, "../chats/none"] {
        sandbox.coli(["chat", "--delete", name]).fails_with(&["no conversation", "--list"]);
    }
}

#[test]
fn a_message_without_an_answer_is_kept_but_not_sent_again() {
    let sandbox = endless();
    coli(&sandbox, "chat", "", "REFUSE\n").fails_with(&["refuses"]);
    chat(&sandbox, "--ngen 1", "A\n");
    assert_eq!(questions(&sandbox), ["A"]);
    assert_eq!(conversations(&sandbox)[0]["unanswered"], json!(["REFUSE"]));
}

#[test]
fn damaged_and_newer_files_are_left_alone() {
    let sandbox = endless();
    let files = [("torn", "{\"version\": 2, \"mess"), ("newer", "{\"version\": 3}")];
    let path = |name: &str| sandbox.path(&format!("state/chats/{name}.json"));
    fs::create_dir_all(sandbox.path("state/chats")).unwrap();
    files.iter().for_each(|(name, text)| fs::write(path(name), text).unwrap());
    let log = chat(&sandbox, "--ngen 1", "A\n").stderr;
    assert!(log.contains("torn.json is damaged") && log.contains("has version 3"), "{log}");
    for (name, text) in files {
        assert_eq!(fs::read_to_string(path(name)).unwrap(), text);
        sandbox.coli(["chat", "--delete", name]).succeeds();
    }
    assert_eq!(questions(&sandbox), ["A"]);
}

/// A sandbox whose chats and `--quant` copy are in format version 1. The README of the fixture
/// `saved-chat` says how they were made.
fn after_upgrade() -> Sandbox {
    let sandbox = sandbox();
    sandbox.copy(&["saved-chat/chats"], "state/chats");
    let copy = "state/converted/granitemoe-30d38cf5ad7073ab46dbe3cf98a0c1fe-int4";
    sandbox.copy(&["container-v1", "tiny-chat"], copy);
    sandbox
}

#[test]
fn the_chats_of_version_1_are_all_migrated_whole() {
    let sandbox = after_upgrade();
    let list = sandbox.coli(["chat", "--list"]).succeeds().stdout;
    assert_eq!(list.lines().count(), 1 + 4, "{list}");
    assert_eq!(sandbox.coli(["chat", "--list"]).succeeds().stdout, list);
    for new in conversations(&sandbox) {
        let key = new["release_key"].as_str().unwrap();
        let old = read_json(&fixture(&format!("saved-chat/chats/{key}.json")));
        assert_eq!((&new["messages"], &new["cut"]), (&old["messages"], &old["cut"]));
        assert_eq!(new["version"], 2);
    }
}

#[test]
fn the_chats_of_version_1_go_on_with_their_model() {
    let sandbox = after_upgrade();
    let name = name_of(&sandbox, "Exactly");
    let other = sandbox.copy(&["olmoe", "tiny-chat"], "other");
    resume(&sandbox, &name, "").env("COLI_MODEL", other).fails_with(&["which model"]);

    let log = chat(&sandbox, "--ngen 2 --system Brief", ":more\nA\n").stderr;
    assert!(log.contains("after turn 2") && !log.contains("no cut answer"), "{log}");
    // That chat loaded the model, so the other conversations with it know it too.
    resume(&sandbox, &name, "B\n").succeeds();
    resume(&sandbox, &name_of(&sandbox, "Quantised"), "C\n").succeeds();
    fs::rename(sandbox.path("model"), sandbox.path("tiny")).unwrap();
    let server = crate::server::harness::Server::start(&sandbox, &[]);
    chat(&sandbox, &format!("--ngen 2 --attach {}", server.url), "D\n");
    let expected =
        ["Count to ten.|Two\nlines \\ here|A", "Exactly?|B", "Quantised?|C", "Served?|D"];
    assert_eq!(questions(&sandbox), expected);
}

#[test]
fn deleting_a_chat_of_version_1_removes_its_lines_of_history() {
    let sandbox = after_upgrade();
    sandbox.coli(["chat", "--delete", &name_of(&sandbox, "Count to ten.")]).succeeds();
    let history = fs::read_to_string(sandbox.path("state/chats/history")).unwrap();
    assert_eq!(history, "#V2\n:q\nExactly?\n:q\n");
    assert_eq!(questions(&sandbox), ["Exactly?", "Quantised?", "Served?"]);
}
