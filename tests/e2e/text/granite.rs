use coli_convert::source;
use coli_text::{ConversationDraft, Message, TextModel, Tool};
use serde_json::{Value, json};

use super::*;
use crate::support::{Outcome, fixture};

#[test]
#[ignore = "downloads the default model; tests/system/test_granite.py runs it"]
fn real_granite_gives_the_reference_prompts_and_tokens() {
    #[allow(deprecated, reason = "the other provider needs cmake to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let folder = source::resolve("ibm-granite/granite-3.1-1b-a400m-instruct", &|_| Ok(())).unwrap();
    let (text, sandbox) = (TextModel::open(&folder).unwrap(), Sandbox::new());
    let binary = std::env::var_os("COLI").unwrap_or(env!("CARGO_BIN_EXE_coli").into());
    for line in fs::read_to_string(fixture("granite-1b/chat.jsonl")).unwrap().lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let turns: Vec<_> = (case["messages"].as_array().unwrap().iter())
            .map(|turn| (turn["role"].as_str().unwrap(), turn["content"].as_str().unwrap()))
            .collect();
        let messages = turns.iter().map(|&(role, text)| Message::new(role.parse().unwrap(), text));
        let tools = case["tools"].as_array().into_iter().flatten();
        let tools = tools.map(|tool| Tool::new(tool["function"].clone()).unwrap()).collect();
        let draft = ConversationDraft { messages: messages.collect(), tools, ..Default::default() };
        let prompt = text.render(&draft.check().unwrap()).unwrap().tokens;
        assert_eq!(text.decode(&prompt), case["prompt"]);
        assert_eq!(json!(prompt), case["prompt_tokens"]);

        let mut run = Command::new(&binary);
        run.args(["run", "--exact", "--json", "--temp", "0", "--ngen", "32", "--model"]);
        run.arg(&folder).env("COLI_STATE_DIR", sandbox.path("state"));
        match turns[..] {
            [(_, system), (_, user)] if case["tools"].is_null() => {
                run.args(["--system", system, user])
            }
            _ => run.args(["--raw", case["prompt"].as_str().unwrap()]),
        };
        let result = run.json();
        assert_eq!(result["tokens"], case["greedy_tokens"]);
        assert_eq!(result["text"], case["greedy_text"]);
    }
}
