//! DeepSeek V4's format, which its download has only as Python code.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::vocabulary::Vocabulary;
use crate::{Conversation, Message, Role, Tool, python_json};

const DSML: &str = "｜DSML｜";

pub(crate) struct Encoder {
    /// The publisher's encoder. It is read as text, for its description of tool calls.
    script: PathBuf,
    tools_preamble: Option<String>,
}

impl Encoder {
    pub fn open(folder: &Path) -> Result<Self> {
        let script = folder.join("encoding").join("encoding_dsv4.py");
        let source = script.exists().then(|| coli_host::json::read_text(&script)).transpose()?;
        let tools_preamble = source.and_then(|source| {
            let mut literals = source.split("\"\"\"");
            let preamble = literals.find(|text| text.starts_with("## Tools"))?;
            Some(preamble.replace("\r\n", "\n"))
        });
        Ok(Self { script, tools_preamble })
    }

    pub fn render(&self, conversation: &Conversation, vocabulary: &Vocabulary) -> Result<String> {
        let messages = &conversation.messages;
        let tools = conversation.offered_tools();
        let leading = messages.iter().take_while(|message| message.role == Role::System).count();
        let system: Vec<_> = messages[..leading].iter().map(Message::text).collect();
        let mut out = format!("<｜begin▁of▁sentence｜>{}", vocabulary.quote(&system.join("\n\n")));
        if !tools.is_empty() {
            out += "\n\n";
            out += &self.tools_section(tools, vocabulary)?;
        }
        let keeps_reasoning = conversation.thinks() && !tools.is_empty();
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
        Ok(out + "<｜Assistant｜>" + if conversation.thinks() { "<think>" } else { "</think>" })
    }

    fn tools_section(&self, tools: &[Tool], vocabulary: &Vocabulary) -> Result<String> {
        let preamble = self.tools_preamble.as_ref().with_context(|| {
            format!(
                "tool calls need the publisher's tools preamble, which is not in {}; fetch that \
                 file from the model's repository",
                self.script.display()
            )
        })?;
        let schemas: Vec<_> =
            tools.iter().map(|tool| python_json::dumps(tool.function())).collect();
        Ok(preamble
            .replace("{dsml_token}", DSML)
            .replace("{thinking_start_token}", "<think>")
            .replace("{thinking_end_token}", "</think>")
            .replace("{tool_schemas}", &vocabulary.quote(&schemas.join("\n"))))
    }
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
