//! DeepSeek V4's format, which its download has only as Python code.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::conversation::{Conversation, Effort, Message, Role, Tool};
use crate::folder::Folder;
use crate::python_json;
use crate::syntax::dsml::SYNTAX;
use crate::vocabulary::Vocabulary;

const DSML: &str = "｜DSML｜";
const SCRIPT: &str = "encoding/encoding_dsv4.py";
/// These set a tool's result apart from the user's words, and are not tokens.
pub(super) const RESULT_TAGS: [&str; 2] = ["<tool_result>", "</tool_result>"];

/// Holds the fixed paragraphs of the format. They differ between releases, so they are read from
/// the publisher's encoder, as text.
pub(super) struct Encoder {
    script: PathBuf,
    tools_preamble: Option<String>,
    high_effort: Option<String>,
    max_effort: Option<String>,
}

impl Encoder {
    pub fn open(folder: &Folder) -> Result<Self> {
        let source = folder.text(SCRIPT)?.unwrap_or_default();
        let tools_preamble = source.split("\"\"\"").find(|text| text.starts_with("## Tools"));
        let (high_effort, max_effort) = match source.split_once("\nREASONING_EFFORT_PROMPTS") {
            Some((_, table)) => (string_after(table, "\"high\":"), string_after(table, "\"max\":")),
            // In the first release, high is the default and adds nothing.
            None => {
                let max_effort = string_after(&source, "\nREASONING_EFFORT_MAX =");
                (max_effort.as_ref().map(|_| String::new()), max_effort)
            }
        };
        let (script, tools_preamble) = (folder.path.join(SCRIPT), tools_preamble.map(Into::into));
        Ok(Self { script, tools_preamble, high_effort, max_effort })
    }

    pub fn render(&self, conversation: &Conversation, vocabulary: &Vocabulary) -> Result<String> {
        let messages = &conversation.messages;
        let tools = conversation.offered_tools();
        let leading = messages.iter().take_while(|message| message.role == Role::System).count();
        let system: Vec<_> = messages[..leading].iter().map(Message::text).collect();
        let thinks = SYNTAX.thinks(conversation);
        let mut out = String::from("<｜begin▁of▁sentence｜>");
        out += match conversation.effort.filter(|_| thinks) {
            Some(Effort::Max) => self.paragraph(&self.max_effort, "max effort")?,
            Some(Effort::High) => self.paragraph(&self.high_effort, "high effort")?,
            Some(Effort::Medium) => self.high_effort.as_deref().unwrap_or_default(),
            _ => "",
        };
        out += &vocabulary.quote(&system.join("\n\n"));
        if !tools.is_empty() {
            out += "\n\n";
            out += &self.tools_section(tools, vocabulary)?;
        }
        let keeps_reasoning =
            thinks && (!tools.is_empty() || conversation.turns_off("drop_thinking"));
        let mut in_user_turn = false;
        for message in &messages[leading..] {
            let text = vocabulary.quote(&message.text());
            if message.role == Role::Assistant {
                out += "<｜Assistant｜>";
                if keeps_reasoning {
                    out += "<think>";
                    out += &vocabulary.quote(message.reasoning.as_deref().unwrap_or_default());
                }
                out += &format!("</think>{text}");
                write_calls(message, vocabulary, &mut out);
                out += "<｜end▁of▁sentence｜>";
            } else {
                out += if in_user_turn { "\n\n" } else { "<｜User｜>" };
                out += &match message.role {
                    Role::Tool => format!("<tool_result>{text}</tool_result>"),
                    _ => text,
                };
            }
            in_user_turn = message.role != Role::Assistant;
        }
        Ok(out + "<｜Assistant｜>" + if thinks { "<think>" } else { "</think>" })
    }

    fn paragraph<'a>(&self, text: &'a Option<String>, purpose: &str) -> Result<&'a str> {
        text.as_deref().with_context(|| {
            format!(
                "the publisher's text for {purpose} is not in {}; fetch that file from the \
                 model's repository",
                self.script.display()
            )
        })
    }

    fn tools_section(&self, tools: &[Tool], vocabulary: &Vocabulary) -> Result<String> {
        let preamble = self.paragraph(&self.tools_preamble, "tool calls")?;
        let schemas: Vec<_> =
            tools.iter().map(|tool| python_json::dumps(tool.function())).collect();
        Ok(preamble
            .replace("{dsml_token}", DSML)
            .replace("{thinking_start_token}", "<think>")
            .replace("{thinking_end_token}", "</think>")
            .replace("{tool_schemas}", &vocabulary.quote(&schemas.join("\n"))))
    }
}

/// Joins the adjacent string literals that follow `name` in Python source. Their escapes are JSON's.
fn string_after(source: &str, name: &str) -> Option<String> {
    let rest = source.split_once(name)?.1.trim_start().trim_start_matches('(');
    let literals = serde_json::Deserializer::from_str(rest).into_iter::<String>();
    Some(literals.map_while(Result::ok).collect::<String>()).filter(|text| !text.is_empty())
}

fn write_calls(message: &Message, vocabulary: &Vocabulary, out: &mut String) {
    if message.tool_calls.is_empty() {
        return;
    }
    *out += &format!("\n\n<{DSML}tool_calls>\n");
    for call in &message.tool_calls {
        let parameters = call.argument_map().into_iter().map(|(key, value)| {
            let (key, string) = (vocabulary.quote(&key), value.is_string());
            let value = vocabulary.quote(&python_json::bare(&value));
            format!("<{DSML}parameter name=\"{key}\" string=\"{string}\">{value}</{DSML}parameter>")
        });
        let parameters = parameters.collect::<Vec<_>>().join("\n");
        let name = vocabulary.quote(&call.name);
        *out += &format!("<{DSML}invoke name=\"{name}\">\n{parameters}\n</{DSML}invoke>\n");
    }
    *out += &format!("</{DSML}tool_calls>");
}
