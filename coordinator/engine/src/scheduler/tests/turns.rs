//! What an agent's later turns reuse, however the template treats the earlier replies.

use std::fs;

use coli_text::{ConversationDraft, Message, Role};
use tempfile::TempDir;

use super::*;
use crate::generate::{Input, Request, generate};

/// Templates by how they open a reply, and how they show it afterwards.
const STYLES: [(&str, &str); 4] = [
    ("", "{{ m.content }}"),
    ("<think>", "<think>{{ m.reasoning_content }}</think>{{ m.content }}"),
    ("<think>", "{{ m.content }}"),
    // The opening has no marker that coli knows, and is taken back.
    ("(no thought)", "{{ m.content }}"),
];

fn with_style(model: &str, (opening, shown): (&str, &str)) -> Rig {
    let folder = TempDir::new().unwrap();
    for file in fs::read_dir(fixture("tiny-chat")).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    let template = [
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}",
        shown,
        "{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}[assistant]",
        opening,
    ];
    fs::write(folder.path().join("chat_template.jinja"), template.concat()).unwrap();
    Rig { text: Arc::new(TextModel::open(folder.path()).unwrap()), ..Rig::new(model) }
}

#[test]
fn a_later_turn_finds_nearly_all_of_the_earlier_prompt_cached() {
    // These have a plain cache, a recurrence, and windows.
    for model in ["granitemoe", "qwen3.6", "mimo-v2"] {
        for style in STYLES {
            let rig = with_style(model, style);
            let (scheduler, mut earlier) = (rig.start(Config::default()), 0);
            let mut messages = vec![Message::new(Role::User, "abcdefghij".repeat(28))];
            for turn in 0..3 {
                let draft = ConversationDraft { messages: messages.clone(), ..Default::default() };
                let input = Input::Chat(Box::new(draft.check().unwrap()));
                let mut replies =
                    generate(&scheduler, Request::new(input, job(&[], 0).params, 4)).unwrap();
                while replies.blocking_next().unwrap().is_some() {}
                let usage = replies.usage();
                assert!(usage.cached * 100 >= earlier * 95, "{model} {style:?} {turn}: {usage:?}");
                earlier = usage.prompt;
                let reply =
                    Message { reasoning: Some("hm".into()), ..Message::new(Role::Assistant, "so") };
                messages.extend([reply, Message::new(Role::User, "more")]);
            }
        }
    }
}

#[test]
fn a_recurrent_model_learns_where_prompts_branch() {
    let rig = Rig::new("qwen3.6");
    let scheduler = rig.start(Config::default());
    let branch = |seed| job(&[prompt(0, 330), prompt(seed, 60)].concat(), 2);
    let turns = [1, 2, 3].map(|seed| run(&scheduler, branch(seed)));
    assert_eq!(turns.each_ref().map(|(_, turn)| turn.cached_tokens), [0, 0, 320]);
    assert_eq!(turns[2].0, rig.reference(branch(3)));
}
