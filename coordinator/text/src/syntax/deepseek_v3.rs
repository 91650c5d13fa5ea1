//! DeepSeek V3, R1 and V3.1: a name and JSON arguments, with a marker between them.

use serde_json::json;

use super::cursor::Cursor;
use super::json::arguments;
use super::value::Notation;
use super::{Calls, Channel, Delimiters, PLAIN, Rule, Syntax, THINK_TAGS, rule};
use crate::conversation::Tool;
use crate::python_json;
use crate::vocabulary::Vocabulary;

const LIST: Delimiters =
    Delimiters { open: "<｜tool▁calls▁begin｜>", close: "<｜tool▁calls▁end｜>" };
const BEGIN: &str = "<｜tool▁call▁begin｜>";
const END: &str = "<｜tool▁call▁end｜>";
pub(super) const AFTER_NAME: &str = "<｜tool▁sep｜>";

const CALL_TAGS: &[Rule] = &[
    rule(Channel::Content, LIST.open, Channel::Content),
    rule(Channel::Content, BEGIN, Channel::Call),
    rule(Channel::Call, END, Channel::Content),
    rule(Channel::Content, LIST.close, Channel::Content),
];

/// V3.1 writes the arguments right after the marker.
pub(super) const BARE: Syntax = Syntax {
    rules: &[THINK_TAGS, CALL_TAGS],
    calls: Some(Calls {
        list: LIST,
        separator: "",
        name: Delimiters { open: BEGIN, close: AFTER_NAME },
        read: |text| Box::pin(read(text)),
        grammar: |grammar, tool| {
            let values = arguments(grammar, tool)?;
            Ok(grammar.between(&bare_head(tool.name()), &values, END))
        },
    }),
    stops: &["<｜end▁of▁sentence｜>"],
    describe_tools: Some(|tools, vocabulary| {
        describe(tools, vocabulary, &format!("{}tool_call_arguments{END}", bare_head(ANY_NAME)))
    }),
    ..PLAIN
};

/// V3 and R1 write the name after the marker, and the arguments in a Markdown fence.
pub(super) const FENCED: Syntax = Syntax {
    calls: Some(Calls {
        list: LIST,
        separator: "\n",
        name: Delimiters { open: AFTER_NAME, close: "\n" },
        read: |text| Box::pin(read(text)),
        grammar: |grammar, tool| {
            let values = arguments(grammar, tool)?;
            Ok(grammar.between(&fenced_head(tool.name()), &values, &format!("\n```{END}")))
        },
    }),
    describe_tools: Some(|tools, vocabulary| {
        let example = format!("{}tool_call_arguments\n```{END}", fenced_head(ANY_NAME));
        describe(tools, vocabulary, &example)
    }),
    ..BARE
};

const ANY_NAME: &str = "tool_call_name";

fn bare_head(name: &str) -> String {
    format!("{BEGIN}{name}{AFTER_NAME}")
}

fn fenced_head(name: &str) -> String {
    format!("{BEGIN}function{AFTER_NAME}{name}\n```json\n")
}

/// The headings and labels are those that V3.1 was trained on.
fn describe(tools: &[Tool], vocabulary: &Vocabulary, example: &str) -> String {
    let section = |tool: &Tool| {
        let description = tool.function()["description"].as_str().unwrap_or_default();
        let none = json!({});
        let schema = Some(tool.parameters()).filter(|schema| !schema.is_null()).unwrap_or(&none);
        let (name, schema) = (tool.name(), python_json::dumps(schema));
        format!("### {name}\nDescription: {description}\n\nParameters: {schema}\n\n")
    };
    let sections = vocabulary.quote(&tools.iter().map(section).collect::<String>());
    let Delimiters { open, close } = LIST;
    format!(
        "## Tools\nThese tools are available:\n\n{sections}To use a tool, write exactly this:\n\
         {open}{example}{close}\n\n`{ANY_NAME}` is the name of a tool above, and \
         `tool_call_arguments` is a JSON object that fits its Parameters. Several calls follow \
         one another in the same list."
    )
}

/// Reads either form, since fine-tunes and re-uploads mix models and templates.
async fn read(text: &mut Cursor) -> Option<()> {
    let mut name = text.until(AFTER_NAME).await?;
    if name.trim() == "function" && !text.comes_next("{").await? {
        name = text.until("\n").await?;
    }
    text.eat("```json").await;
    Notation::Json.call(&name, text).await?;
    while text.eat("`").await {}
    Some(())
}
