//! The format of DeepSeek V4 and V4.1, which their downloads have only as Python code.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::conversation::{Conversation, Effort, Message, Role, Tool};
use crate::folder::Folder;
use crate::python_json;
use crate::syntax::Syntax;
use crate::syntax::dsml::{Dsml, V4, V4_1};
use crate::vocabulary::Vocabulary;

const DSML: &str = "｜DSML｜";
const SYSTEM: &str = "<｜System｜>";

/// Holds the fixed paragraphs of the format. They differ between releases, so they are read from
/// the publisher's encoder, as text.
pub(super) struct Encoder {
    /// V4.1 marks system messages, states its effort as a number and has other tags.
    is_v4_1: bool,
    script: PathBuf,
    tools_preamble: Option<String>,
    high_effort: Option<String>,
    max_effort: Option<String>,
}

impl Encoder {
    pub fn open(folder: &Folder) -> Result<Self> {
        let is_v4_1 = folder.model_type().starts_with("deepseek_v41");
        let script = if is_v4_1 { "encoding/encoding.py" } else { "encoding/encoding_dsv4.py" };
        let source = folder.text(script)?.unwrap_or_default();
        let tools_preamble = source.split("\"\"\"").find(|text| text.starts_with("## Tools"));
        let (high_effort, max_effort) = match source.split_once("\nREASONING_EFFORT_PROMPTS") {
            Some((_, table)) => (string_after(table, "\"high\":"), string_after(table, "\"max\":")),
            // In the first release, high is the default and adds nothing.
            None => {
                let max_effort = string_after(&source, "\nREASONING_EFFORT_MAX =");
                (max_effort.as_ref().map(|_| String::new()), max_effort)
            }
        };
        let (script, tools_preamble) = (folder.path.join(script), tools_preamble.map(Into::into));
        Ok(Self { is_v4_1, script, tools_preamble, high_effort, max_effort })
    }

    fn dsml(&self) -> &'static Dsml {
        if self.is_v4_1 { &V4_1 } else { &V4 }
    }

    pub fn syntax(&self) -> &'static Syntax {
        &self.dsml().syntax
    }

    pub fn render(&self, conversation: &Conversation, vocabulary: &Vocabulary) -> Result<String> {
        let messages = &conversation.messages;
        let tools = conversation.offered_tools();
        let leading = messages.iter().take_while(|message| message.role == Role::System).count();
        let leading = if self.is_v4_1 { leading.min(1) } else { leading };
        let system: Vec<_> = messages[..leading].iter().map(Message::text).collect();
        let thinks = self.syntax().thinks(conversation);
        let mut out = String::from("<｜begin▁of▁sentence｜>");
        if self.is_v4_1 && (thinks || leading > 0 || !tools.is_empty()) {
            out += SYSTEM;
        }
        if thinks {
            out += &self.effort(conversation)?;
        }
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
                write_calls(message, self.dsml(), vocabulary, &mut out);
                out += "<｜end▁of▁sentence｜>";
            } else if self.is_v4_1 && message.role == Role::System {
                out += &format!("{SYSTEM}{text}");
                in_user_turn = false;
                continue;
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

    /// The paragraph that tells a model that reasons how much to.
    fn effort(&self, conversation: &Conversation) -> Result<String> {
        if self.is_v4_1 {
            let score = match conversation.template_variables.get("reasoning_effort") {
                Some(given) => given.as_u64().filter(|score| (1..=100).contains(score)).context(
                    "reasoning_effort is neither a level nor a whole number from 1 to 100; give one",
                )?,
                None => match conversation.effort {
                    Some(Effort::Minimal | Effort::Low) => 50,
                    Some(Effort::Max) => 100,
                    _ => 75,
                },
            };
            return Ok(format!(
                "Reasoning Effort: {score} (range 1-100, the higher the value, the more thorough \
                 the reasoning)\n\n"
            ));
        }
        Ok(String::from(match conversation.effort {
            Some(Effort::Max) => self.paragraph(&self.max_effort, "max effort")?,
            Some(Effort::High) => self.paragraph(&self.high_effort, "high effort")?,
            Some(Effort::Medium) => self.high_effort.as_deref().unwrap_or_default(),
            _ => "",
        }))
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
        let [list, invoke, parameter] = self.dsml().names;
        Ok(preamble
            .replace("{dsml_token}", DSML)
            .replace("{tc_block_name}", list)
            .replace("{tool_call_tag_name}", invoke)
            .replace("{tool_parameter_tag_name}", parameter)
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

fn write_calls(message: &Message, dsml: &Dsml, vocabulary: &Vocabulary, out: &mut String) {
    if message.tool_calls.is_empty() {
        return;
    }
    let [list, invoke, parameter] = dsml.names.map(|name| format!("{DSML}{name}"));
    *out += &format!("\n\n<{list}>\n");
    for call in &message.tool_calls {
        let parameters = call.argument_map().into_iter().map(|(key, value)| {
            let (key, string) = (vocabulary.quote(&key), value.is_string());
            let value = vocabulary.quote(&python_json::bare(&value));
            format!("<{parameter} name=\"{key}\" string=\"{string}\">{value}</{parameter}>")
        });
        let parameters = parameters.collect::<Vec<_>>().join("\n");
        let name = vocabulary.quote(&call.name);
        *out += &format!("<{invoke} name=\"{name}\">\n{parameters}\n</{invoke}>\n");
    }
    *out += &format!("</{list}>");
}
