//! The grammar of a whole reply: its reasoning, then content in the format asked for, or calls.

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::gbnf;
use crate::conversation::{Conversation, ResponseFormat, Tool, ToolChoice};
use crate::formats::Prompt;
use crate::grammar::{self, Grammar, Source};
use crate::schema::{self, Purpose};
use crate::syntax::{Calls, Channel, Delimiters, Syntax};
use crate::vocabulary::{Piece, Vocabulary};

/// The most bytes of a client's grammar or regex.
const MAX_SOURCE: usize = 64 << 10;
/// The most rules and groups of a client's grammar. Each may deepen the compiler's recursion.
const MAX_OPENINGS: usize = 8000;
/// The most bytes of all the choices together.
const MAX_CHOICES: usize = 1 << 20;

pub(crate) fn for_completion(format: &ResponseFormat, vocabulary: &Vocabulary) -> Result<Source> {
    let mut grammar = Grammar::new(vocabulary);
    grammar.head(&[], true);
    let content = content(&mut grammar, format)?;
    Ok(grammar.finish(&content))
}

/// With `loosely`, only the names are enforced of the tools that are not strict.
pub(crate) fn for_chat(
    conversation: &Conversation,
    prompt: &Prompt,
    syntax: &Syntax,
    vocabulary: &Vocabulary,
    loosely: bool,
) -> Result<Source> {
    let mut grammar = Grammar::new(vocabulary);
    let (open, close) = (syntax.reasoning.open, syntax.reasoning.close);
    grammar.head(&[open, syntax.call_opener()], false);
    grammar.head(&[close, syntax.content.open], prompt.channel != Channel::Reasoning);
    let answer = answer(&mut grammar, conversation, syntax, loosely)?;
    let gap = if close == "</think>" { r"/\n{1,3}/?" } else { "" };
    let reasoning = if prompt.channel == Channel::Reasoning {
        format!("{} {gap}", grammar.until(close))
    } else if matches!(vocabulary.pieces(open)[..], [Piece::Marker { .. }, ..])
        && syntax.thinks(conversation)
    {
        format!("({} {} {gap})?", grammar.literal(open), grammar.until(close))
    } else {
        String::new()
    };
    let lead = match syntax.lead {
        lead if lead.is_empty() || prompt.channel == Channel::Reasoning => String::new(),
        lead => format!("{}?", grammar::text(lead)),
    };
    Ok(grammar.finish(&format!("{lead} {reasoning} ({answer})")))
}

/// What follows the reasoning.
fn answer(
    grammar: &mut Grammar,
    conversation: &Conversation,
    syntax: &Syntax,
    loosely: bool,
) -> Result<String> {
    let (format, Delimiters { open, close }) = (&conversation.response_format, syntax.content);
    let offered = syntax.calls.as_ref().filter(|_| !conversation.offered_tools().is_empty());
    let Some(calls) = offered else {
        ensure!(
            !conversation.must_call(),
            "this model's way of calling tools is not known, so tool_choice cannot be enforced"
        );
        let content = content(grammar, format)?;
        return Ok(grammar.between(open, &content, close));
    };
    let is_formatted = *format != ResponseFormat::Text && !conversation.must_call();
    let content = is_formatted.then(|| content(grammar, format)).transpose()?;
    let mut list = one_call(grammar, conversation, calls, loosely)?;
    if !conversation.single_call && !syntax.single_call {
        list = format!("{list} ({} {list})*", grammar.literal(calls.separator));
    }
    let only_calls = grammar.between(calls.list.open, &list, calls.list.close);
    if conversation.must_call() {
        return Ok(only_calls);
    }
    if let Some(content) = content {
        return Ok(format!("{} | {only_calls}", grammar.between(open, &content, close)));
    }
    // The model may talk before it calls, but its talk must not open a call by itself.
    let openers =
        syntax.rules().filter(|rule| (rule.from, rule.to) == (Channel::Content, Channel::Call));
    let talk = grammar.text_without(openers.map(|rule| rule.delimiter));
    let before_calls = match syntax.preamble {
        Some(Delimiters { open, close }) => grammar.between(open, &talk, close),
        None => talk.clone(),
    };
    let (first, last) =
        (grammar.literal_after_text(calls.list.open), grammar.literal(calls.list.close));
    let only_talk = grammar.between(open, &talk, close);
    Ok(format!("{only_talk} | {before_calls} {first} {list} {last} | {only_calls}"))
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
            let simple = schema.variants(&schema.root()).and_then(|all| schema.simplify(&all));
            match simple {
                Ok(simple) => {
                    grammar.watch("", &simple);
                    grammar.json(simple, Purpose::Response)
                }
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

fn one_call(
    grammar: &mut Grammar,
    conversation: &Conversation,
    calls: &Calls,
    loosely: bool,
) -> Result<String> {
    let allowed = conversation.tools.iter().filter(|tool| match &conversation.tool_choice {
        ToolChoice::Named(name) => tool.name() == name,
        _ => true,
    });
    let mut each = Vec::new();
    for tool in allowed {
        let name = tool.name();
        grammar.head(&[&[calls.name.open, name, calls.name.close].concat()], false);
        let exact = (tool.is_strict() || !loosely).then(|| (calls.grammar)(grammar, tool));
        each.push(match exact {
            Some(Ok(call)) => call,
            Some(Err(error)) if tool.is_strict() => {
                bail!("the schema of the strict tool {name} cannot be enforced: {error:#}")
            }
            _ => (calls.grammar)(grammar, &Tool::new(json!({ "name": name, "parameters": {} }))?)?,
        });
    }
    Ok(grammar.rule(&each.join(" | ")))
}
