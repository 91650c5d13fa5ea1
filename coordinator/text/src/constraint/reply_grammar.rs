//! The grammar of a whole reply: its reasoning, then content in the format asked for, or calls.

use anyhow::{Context, Result, bail, ensure};
use llguidance::api::TopLevelGrammar;
use serde_json::json;

use super::gbnf;
use crate::conversation::{Conversation, ResponseFormat, ToolChoice};
use crate::formats::Prompt;
use crate::grammar::{self, Grammar};
use crate::schema::{self, Purpose};
use crate::syntax::{Channel, Syntax};
use crate::vocabulary::Vocabulary;

/// The most bytes of a client's grammar or regex.
const MAX_SOURCE: usize = 64 << 10;
/// The most rules and groups of a client's grammar. Each may deepen the compiler's recursion.
const MAX_OPENINGS: usize = 8000;
/// The most bytes of all the choices together.
const MAX_CHOICES: usize = 1 << 20;

pub(crate) fn for_completion(
    format: &ResponseFormat,
    vocabulary: &Vocabulary,
) -> Result<TopLevelGrammar> {
    let mut grammar = Grammar::new(vocabulary);
    let content = content(&mut grammar, format)?;
    Ok(grammar.finish(&content))
}

pub(crate) fn for_chat(
    conversation: &Conversation,
    prompt: &Prompt,
    syntax: &Syntax,
    vocabulary: &Vocabulary,
) -> Result<TopLevelGrammar> {
    let mut grammar = Grammar::new(vocabulary);
    let mut answers = Vec::new();
    if !conversation.must_call() {
        let content = content(&mut grammar, &conversation.response_format)?;
        answers.push(grammar.between(syntax.content.open, &content, syntax.content.close));
    }
    if conversation.must_call()
        || (syntax.calls.is_some() && !conversation.offered_tools().is_empty())
    {
        answers.push(calls(&mut grammar, conversation, syntax)?);
    }
    let (open, close) = (syntax.reasoning.open, syntax.reasoning.close);
    let gap = if close == "</think>" { r"/\n\n?/?" } else { "" };
    let reasoning = if prompt.channel == Channel::Reasoning {
        format!("{} {gap}", grammar.until(close))
    } else if vocabulary.marker(open).is_some() && syntax.thinks(conversation) {
        format!("({} {} {gap})?", grammar.literal(open), grammar.until(close))
    } else {
        String::new()
    };
    Ok(grammar.finish(&format!("{reasoning} ({})", answers.join(" | "))))
}

fn content(grammar: &mut Grammar, format: &ResponseFormat) -> Result<String> {
    if let ResponseFormat::Regex(source) | ResponseFormat::Grammar(source) = format {
        ensure!(
            source.len() <= MAX_SOURCE,
            "give a regex or grammar of at most {MAX_SOURCE} bytes"
        );
    }
    if let ResponseFormat::Grammar(source) = format {
        ensure!(
            source.matches([':', '(', '[']).count() <= MAX_OPENINGS,
            "the grammar has more than {MAX_OPENINGS} opening brackets and colons; simplify it"
        );
    }
    Ok(match format {
        ResponseFormat::Text => grammar::ANY_TEXT.into(),
        ResponseFormat::JsonObject => grammar.json(json!({ "type": "object" }), Purpose::Response),
        ResponseFormat::JsonSchema(root) => {
            ensure!(
                root.is_object() || root == true,
                "the response's schema must be a JSON object"
            );
            let schema = grammar.schema(root, Purpose::Response);
            let simple = schema.variants(&[root]).and_then(|all| schema.simplify(&all));
            match simple {
                Ok(simple) => grammar.json(simple, Purpose::Response),
                Err(error) => bail!("the response's schema cannot be enforced: {error:#}"),
            }
        }
        ResponseFormat::Regex(pattern) => {
            schema::check_pattern(pattern)?;
            grammar::regex(pattern)
        }
        ResponseFormat::Choice(choices) => {
            let bytes: usize = choices.iter().map(|choice| choice.len() + 16).sum();
            ensure!(!choices.is_empty(), "the list of choices is empty; give at least one");
            ensure!(bytes <= MAX_CHOICES, "the choices take over {MAX_CHOICES} bytes; give fewer");
            grammar.terminal(&grammar::one_of(choices.iter().map(String::as_str)))
        }
        ResponseFormat::Grammar(source) if gbnf::recognises(source) => {
            grammar.embed(gbnf::to_lark(source)?)
        }
        ResponseFormat::Grammar(source) => grammar.embed(source.clone()),
    })
}

fn calls(grammar: &mut Grammar, conversation: &Conversation, syntax: &Syntax) -> Result<String> {
    let calls = syntax.calls.as_ref().context(
        "this model's way of calling tools is not known, so tool_choice cannot be enforced",
    )?;
    let allowed = conversation.tools.iter().filter(|tool| match &conversation.tool_choice {
        ToolChoice::Named(name) => tool.name() == name,
        _ => true,
    });
    let mut each = Vec::new();
    for tool in allowed {
        match (calls.grammar)(grammar, tool) {
            Ok(call) => each.push(call),
            Err(error) => bail!("the schema of tool {} cannot be enforced: {error:#}", tool.name()),
        }
    }
    let mut list = grammar.rule(&each.join(" | "));
    if !conversation.single_call {
        list = format!("{list} ({} {list})*", grammar.literal(calls.separator));
    }
    Ok(grammar.between(calls.list.open, &list, calls.list.close))
}
