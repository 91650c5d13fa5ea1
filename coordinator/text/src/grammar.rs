//! Writes the Lark grammar that a constrained reply must follow.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::syntax::{Channel, Syntax};
use super::vocabulary::{Piece, Vocabulary};
use super::{Conversation, Prompt, ResponseFormat, Tool, ToolChoice};

const ANY_TEXT: &str = r"/(.|\n)*/";

/// Collects named rules while expressions that use them are put together.
pub(super) struct Grammar<'a> {
    vocabulary: &'a Vocabulary,
    rules: Vec<String>,
}

/// The grammar for the reply to `prompt`, or `None` if the reply is free.
pub(super) fn for_reply(
    conversation: &Conversation,
    prompt: &Prompt,
    syntax: &Syntax,
    vocabulary: &Vocabulary,
) -> Result<Option<String>> {
    let mut grammar = Grammar { vocabulary, rules: Vec::new() };
    let mut answers = Vec::new();
    if !conversation.must_call() {
        let schema = match &conversation.response_format {
            ResponseFormat::Text => return Ok(None),
            ResponseFormat::JsonObject => json!({ "type": "object" }),
            ResponseFormat::JsonSchema(schema) => schema.clone(),
        };
        // Enough to indent with; a model allowed any amount may write spaces forever.
        let json = grammar.json(schema, json!({ "whitespace_pattern": r"\n?[ \t]{1,32}|\n" }));
        answers.push(grammar.between(syntax.content.0, &json, syntax.content.1));
    }
    if conversation.must_call()
        || (syntax.calls.is_some() && !conversation.offered_tools().is_empty())
    {
        answers.push(grammar.calls(conversation, syntax)?);
    }
    let (open, close) = syntax.reasoning;
    let opens_itself = matches!(vocabulary.pieces(open)[..], [Piece::Marker(..)]);
    let gap = if close == "</think>" { r"/\n\n?/?" } else { "" };
    let reasoning = if prompt.channel == Channel::Reasoning {
        format!("{} {gap}", grammar.until(close))
    } else if opens_itself && conversation.thinks() {
        format!("({} {} {gap})?", grammar.literal(open), grammar.until(close))
    } else {
        String::new()
    };
    Ok(Some(format!("start: {reasoning} ({})\n{}", answers.join(" | "), grammar.rules.join("\n"))))
}

impl Grammar<'_> {
    fn calls(&mut self, conversation: &Conversation, syntax: &Syntax) -> Result<String> {
        let calls = syntax.calls.as_ref().context(
            "this model's way of calling tools is not known, so tool_choice cannot be enforced",
        )?;
        let allowed = conversation.tools.iter().filter(|tool| match &conversation.tool_choice {
            ToolChoice::Named(name) => tool.name() == name,
            _ => true,
        });
        let each: Vec<_> = allowed.map(|tool| (calls.grammar)(self, tool)).collect();
        let mut list = self.rule("", &each.join(" | "));
        let [before, between, after] = calls.frame;
        if !conversation.single_call {
            list = format!("{list} ({} {list})*", self.literal(between));
        }
        Ok(self.between(before, &list, after))
    }

    fn rule(&mut self, attributes: &str, body: &str) -> String {
        let name = format!("rule{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {body}"));
        name
    }

    /// Exactly this text, with markers as their tokens.
    pub fn literal(&self, text: &str) -> String {
        symbols(&self.vocabulary.pieces(text))
    }

    pub fn between(&self, before: &str, expression: &str, after: &str) -> String {
        format!("{} {expression} {}", self.literal(before), self.literal(after))
    }

    /// Any text, then `end`.
    pub fn until(&mut self, end: &str) -> String {
        // The lexer is greedy, so text that begins `end` must be in one lexeme with the free text.
        match &self.vocabulary.pieces(end)[..] {
            [Piece::Text(text)] => self.rule("[lazy]", &format!("{ANY_TEXT} {}", json!(text))),
            [Piece::Text(text), rest @ ..] => {
                let name = format!("TEXT{}", self.rules.len());
                self.rules.push(format!("{name}: {ANY_TEXT} {}", json!(text)));
                format!("{name} {}", symbols(rest))
            }
            pieces => format!("{ANY_TEXT} {}", symbols(pieces)),
        }
    }

    fn json(&mut self, mut schema: Value, options: Value) -> String {
        schema["x-guidance"] = options;
        self.rule("", &format!("%json {schema}"))
    }

    /// All the arguments of a call, as one JSON object.
    pub fn arguments_json(&mut self, tool: &Tool) -> String {
        let mut schema = tool.parameters().as_object().cloned().unwrap_or_default();
        schema.entry("type").or_insert("object".into());
        if schema.contains_key("properties") || tool.parameters().is_null() {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        self.argument_json(&schema.into(), &Value::Null)
    }

    /// One argument as JSON; `root` holds the definitions that `schema` may refer to.
    pub fn argument_json(&mut self, schema: &Value, root: &Value) -> String {
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        for key in ["$defs", "definitions"] {
            schema.extend(root.get(key).map(|definitions| (key.to_owned(), definitions.clone())));
        }
        // Agents declare tools with any keyword at all, and check the arguments themselves.
        let options = json!({
            "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
            "lenient": true, "coerce_one_of": true,
        });
        self.json(schema.into(), options)
    }
}

fn symbols(pieces: &[Piece]) -> String {
    let symbols = pieces.iter().map(|piece| match piece {
        Piece::Text(text) => json!(text).to_string(),
        Piece::Marker(id, _) => format!("<[{id}]>"),
    });
    symbols.collect::<Vec<_>>().join(" ")
}
