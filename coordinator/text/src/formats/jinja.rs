//! A model's own chat template, run as `transformers` runs it.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use crate::conversation::{Conversation, Effort, Message, Role, Tool};
use crate::folder::Folder;
use crate::python_json::{self, Style};
use crate::syntax::Syntax;
use crate::vocabulary::Vocabulary;

/// The names that `transformers` gives the templates for requests without and with tools.
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// A folder's templates. Most have one, which serves for both.
pub(super) struct Sources {
    pub default: String,
    pub for_tools: String,
}

impl Sources {
    pub fn find(folder: &Folder) -> Result<Option<Self>> {
        let separate = folder.json("chat_template.json")?;
        let in_json = |name: &str| {
            [&folder.tokenizer_config, &separate].into_iter().find_map(|holder| {
                let source = match &holder["chat_template"] {
                    Value::Array(list) => &list.iter().find(|one| one["name"] == name)?["template"],
                    Value::Object(named) => named.get(name)?,
                    single if name == DEFAULT => single,
                    _ => return None,
                };
                source.as_str().map(str::to_owned)
            })
        };
        let in_file = |name| folder.text(name).map(|text| text.filter(|t| !t.trim().is_empty()));
        let for_tools = in_file("additional_chat_templates/tool_use.jinja")?;
        // A template in a file of its own replaces all those in JSON.
        let (default, for_tools) = match in_file("chat_template.jinja")? {
            None => (in_json(DEFAULT), for_tools.or_else(|| in_json(TOOL_USE))),
            default => (default, for_tools),
        };
        let default = default.or_else(|| for_tools.clone());
        Ok(default.map(|default| Self { for_tools: for_tools.unwrap_or(default.clone()), default }))
    }
}

pub(super) struct Template {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
    knows_tools: bool,
    /// Whether each template writes an earlier turn's calls itself. Granite's does not.
    writes_calls: BTreeMap<&'static str, bool>,
    /// How to call tools, where the template leaves that out of a client's own system prompt.
    pub call_instructions: Option<String>,
}

impl Template {
    pub fn new(sources: &Sources, folder: &Folder) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // minijinja can iterate over none. Python cannot, and templates test `tools` this way.
        environment
            .add_test("iterable", |v: minijinja::Value| !v.is_none() && v.try_iter().is_ok());
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        let mut writes_calls = BTreeMap::new();
        for (name, source) in [(DEFAULT, &sources.default), (TOOL_USE, &sources.for_tools)] {
            environment.add_template_owned(name, prepare(source))?;
            writes_calls.insert(name, source.contains("tool_calls"));
        }
        let knows_tools = sources.for_tools.contains("tools");
        let special_tokens = ["bos_token", "eos_token", "pad_token", "unk_token"]
            .into_iter()
            .filter_map(|key| Some((key.to_owned(), folder.special_token(key)?.into())))
            .collect();
        Ok(Self { environment, special_tokens, knows_tools, writes_calls, call_instructions: None })
    }

    pub fn render(
        &self,
        conversation: &Conversation,
        vocabulary: &Vocabulary,
        syntax: &Syntax,
    ) -> Result<String> {
        ensure!(
            self.knows_tools || conversation.offered_tools().is_empty(),
            "this model's chat template has no place for tools; send the request without them"
        );
        let has_tools = !conversation.offered_tools().is_empty();
        let name = if has_tools { TOOL_USE } else { DEFAULT };
        let writer = MessageWriter { vocabulary, syntax, writes_calls: self.writes_calls[name] };
        let variables = self.variables(conversation, vocabulary, syntax);
        let variables: BTreeMap<_, _> =
            variables.into_iter().map(|(key, value)| (key, for_template(&value))).collect();
        let render = |messages: &[Message]| {
            let mut instructions = self.call_instructions.as_deref().filter(|_| has_tools);
            let messages = messages.iter().map(|one| writer.write(one, instructions.take()));
            let messages: Vec<_> = messages.map(|message| for_template(&message)).collect();
            let mut variables = variables.clone();
            variables.insert("messages".into(), messages.into());
            self.environment.get_template(name)?.render(variables)
        };
        // Clients send system messages anywhere; some templates take one at the start, or none.
        let messages = &conversation.messages;
        render(messages)
            .or_else(|refusal| {
                let recast = |keep_first| render(&recast_system(messages, keep_first));
                let has_system = messages.iter().any(|message| message.role == Role::System);
                let retried = has_system.then(|| recast(true).or_else(|_| recast(false)).ok());
                retried.flatten().ok_or(refusal)
            })
            .map_err(|error| anyhow!("the model's chat template refused the conversation: {error}"))
    }

    /// The template's variables, other than the messages.
    fn variables(
        &self,
        conversation: &Conversation,
        vocabulary: &Vocabulary,
        syntax: &Syntax,
    ) -> Map<String, Value> {
        let mut context = self.special_tokens.clone();
        let tools = conversation.offered_tools();
        let declared = tools.iter().map(Tool::declaration).collect();
        let declared = if tools.is_empty() { Value::Null } else { quote_all(declared, vocabulary) };
        context.insert("tools".into(), declared);
        context.insert("documents".into(), Value::Null);
        context.insert("add_generation_prompt".into(), true.into());
        let given = conversation.template_variables.iter();
        context
            .extend(given.map(|(key, value)| (key.clone(), quote_all(value.clone(), vocabulary))));
        let thinks = syntax.thinks(conversation);
        if conversation.thinking.is_some() {
            context.insert("enable_thinking".into(), thinks.into());
            if context.get("thinking").is_none_or(Value::is_boolean) {
                context.insert("thinking".into(), thinks.into());
            }
        }
        let effort = if thinks { conversation.effort } else { Some(Effort::None) };
        if let Some(word) = effort.and_then(syntax.effort) {
            context.insert("reasoning_effort".into(), word.into());
        }
        context
    }
}

/// Gives messages the shape that templates expect, with the client's text quoted.
struct MessageWriter<'a> {
    vocabulary: &'a Vocabulary,
    syntax: &'a Syntax,
    writes_calls: bool,
}

impl MessageWriter<'_> {
    /// A system prompt gets the `call_instructions`, unless it has some of its own.
    fn write(&self, message: &Message, call_instructions: Option<&str>) -> Value {
        let Self { vocabulary, syntax, .. } = self;
        let mut fields = json!({ "role": message.role.as_str(), "content": message.text() });
        let optional = [
            ("name", message.name.clone()),
            ("reasoning_content", message.reasoning.clone()),
            ("tool_call_id", message.tool_call_id.as_deref().map(syntax.call_id)),
        ];
        for (key, value) in optional {
            if let Some(value) = value {
                fields[key] = value.into();
            }
        }
        let mut fields = quote_all(fields, vocabulary);
        let opener = syntax.call_opener();
        if message.role == Role::System && !self.writes_calls {
            // Such a template leaves it to the system prompt to name the marker that begins a call.
            let text = vocabulary.quote(&message.text());
            let mut text = text.replace(&vocabulary.quote(opener), opener);
            if let Some(instructions) = call_instructions.filter(|_| !text.contains(opener)) {
                text = format!("{text}\n\n{instructions}");
            }
            fields["content"] = text.into();
        }
        if message.tool_calls.is_empty() {
            return fields;
        }
        let functions = message.tool_calls.iter().map(|call| {
            quote_all(json!({ "name": call.name, "arguments": call.argument_map() }), vocabulary)
        });
        if self.writes_calls {
            let calls = message.tool_calls.iter().zip(functions).map(|(call, function)| {
                let id = vocabulary.quote(&(syntax.call_id)(&call.id));
                json!({ "id": id, "type": "function", "function": function })
            });
            fields["tool_calls"] = calls.collect();
        } else {
            let text = vocabulary.quote(&message.text());
            let calls = python_json::dumps(&functions.collect());
            fields["content"] = format!("{text}{opener}{calls}").into();
        }
        fields
    }
}

fn for_template(value: &Value) -> minijinja::Value {
    Serde(value).into()
}

/// Readies a source that was written for Python's Jinja.
fn prepare(source: &str) -> String {
    // Blank lines that an editor left after the last block would end up in every prompt.
    let source = Some(source.trim_end()).filter(|text| text.ends_with("%}")).unwrap_or(source);
    let mut source = source.replace("\r\n", "\n");
    // `generation` blocks only mark what a trainer should learn from.
    for (tag, neutral) in [("generation", "if true"), ("endgeneration", "endif")] {
        for open in ["{% ", "{%- "] {
            source = source.replace(&format!("{open}{tag} "), &format!("{open}{neutral} "));
        }
    }
    source
}

/// Turns system messages into user text, but for the leading ones if `keep_first`, and joins
/// neighbours so that roles still alternate.
fn recast_system(messages: &[Message], keep_first: bool) -> Vec<Message> {
    let mut recast: Vec<Message> = Vec::new();
    let mut leading = keep_first;
    for mut message in messages.iter().cloned() {
        leading &= message.role == Role::System;
        if message.role == Role::System && !leading {
            message.role = Role::User;
        }
        let joins = matches!(message.role, Role::System | Role::User);
        match recast.last_mut().filter(|last| joins && last.role == message.role) {
            Some(last) => last.parts.extend(["\n\n".to_owned(), message.text()]),
            None => recast.push(message),
        }
    }
    recast
}

/// Quotes every string in `value`, keys included.
fn quote_all(value: Value, vocabulary: &Vocabulary) -> Value {
    match value {
        Value::String(text) => vocabulary.quote(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| quote_all(item, vocabulary)).collect(),
        Value::Object(map) => map
            .into_iter()
            .map(|(key, item)| (vocabulary.quote(&key), quote_all(item, vocabulary)))
            .collect(),
        scalar => scalar,
    }
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn tojson(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<minijinja::Value>>("indent")?.filter(|v| !v.is_none());
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or_default();
    let style = Style {
        indent: indent.map(|v| v.as_usize().map_or_else(|| v.to_string(), |n| " ".repeat(n))),
        item_separator: separators.first().cloned(),
        key_separator: separators.get(1).cloned(),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or_default(),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or_default(),
    };
    Ok(style.dumps(&serde_json::to_value(&value).map_err(invalid)?))
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(invalid(message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("{format:?} is not a date format")))?;
    Ok(text)
}
