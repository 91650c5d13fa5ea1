//! A model's own chat template, run as `transformers` runs it.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use crate::python_json::{self, Style};
use crate::syntax::Syntax;
use crate::vocabulary::Vocabulary;
use crate::{Conversation, Effort, Message, Role, Tool, special_token};

const NAME: &str = "chat_template";

/// The template's source, from wherever the folder keeps it; `settings` is `tokenizer_config.json`.
pub(super) fn find_source(folder: &Path, settings: &Value) -> Result<Option<String>> {
    let file = folder.join("chat_template.jinja");
    if file.exists() {
        return coli_host::json::read_text(&file).map(Some);
    }
    let separate = crate::read_optional(folder, "chat_template.json")?;
    Ok([settings, &separate].into_iter().find_map(|holder| {
        let source = match &holder[NAME] {
            Value::Array(named) => &named.iter().find(|one| one["name"] == "default")?["template"],
            single => single,
        };
        source.as_str().map(str::to_owned)
    }))
}

pub(crate) struct Template {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
    knows_tools: bool,
    /// Whether it writes an earlier turn's calls itself. Granite's does not.
    writes_calls: bool,
}

impl Template {
    pub fn new(source: String, settings: &Value) -> Result<Self, Error> {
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
        let (knows_tools, writes_calls) = (source.contains("tools"), source.contains("tool_calls"));
        environment.add_template_owned(NAME, prepare(&source))?;
        let special_tokens = ["bos_token", "eos_token", "pad_token", "unk_token"]
            .into_iter()
            .filter_map(|key| Some((key.to_owned(), special_token(settings, key)?.into())))
            .collect();
        Ok(Self { environment, special_tokens, knows_tools, writes_calls })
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
        let settings = self.settings(conversation, vocabulary, syntax);
        let render = |messages: &[Message]| {
            let mut context = settings.clone();
            let messages = messages.iter().map(|one| self.message(one, vocabulary, syntax));
            context.insert("messages".into(), messages.collect());
            self.environment.get_template(NAME)?.render(Serde(&context))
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
    fn settings(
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
        if let Some(thinking) = conversation.thinking {
            context.insert("enable_thinking".into(), thinking.into());
            context.insert("thinking".into(), thinking.into());
        }
        let effort = if conversation.thinks() { conversation.effort } else { Some(Effort::None) };
        if let Some(word) = effort.and_then(syntax.effort) {
            context.insert("reasoning_effort".into(), word.into());
        }
        context
    }

    fn message(&self, message: &Message, vocabulary: &Vocabulary, syntax: &Syntax) -> Value {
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
            fields["content"] = text.replace(&vocabulary.quote(opener), opener).into();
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

/// Makes the changes that Python's Jinja makes to a source as it reads it.
fn prepare(source: &str) -> String {
    // `generation` blocks only mark what a trainer should learn from.
    let mut source = source.replace("\r\n", "\n");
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
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let style = Style {
        indent: indent.map(|v| v.as_usize().map_or_else(|| v.to_string(), |n| " ".repeat(n))),
        separators: separators.and_then(|pair| Some(<[String; 2]>::try_from(pair).ok()?.into())),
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
