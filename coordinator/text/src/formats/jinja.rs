//! A model's own chat template, run as `transformers` runs it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::images::ImageShape;
use super::messages::{
    CallShape, MessageWriter, add_to_system, make_printable, quote_all, recast_system,
};
use super::mutable;
use crate::conversation::{Conversation, Effort, Message, Role, Tool};
use crate::folder::Folder;
use crate::python_json::Style;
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
    changes_values: bool,
    /// Whether each template writes an earlier turn's calls itself. Granite's does not.
    writes_calls: BTreeMap<&'static str, bool>,
    /// How to call tools, where the template leaves that out of a client's own system prompt.
    pub call_instructions: Option<String>,
    pub call_shape: CallShape,
    pub image_shape: ImageShape,
    /// Whether it leaves out, without a word, a system message that is not the first.
    pub drops_late_system: bool,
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
        let changes_values =
            mutable::is_needed(&sources.default) || mutable::is_needed(&sources.for_tools);
        let mut writes_calls = BTreeMap::new();
        for (name, source) in [(DEFAULT, &sources.default), (TOOL_USE, &sources.for_tools)] {
            let mut prepared = prepare(source);
            if changes_values {
                prepared = mutable::prepare(&prepared, &mut environment);
            }
            environment.add_template_owned(name, prepared)?;
            writes_calls.insert(name, source.contains("tool_calls"));
        }
        let knows_tools = sources.for_tools.contains("tools");
        let special_tokens = ["bos_token", "eos_token", "pad_token", "unk_token"]
            .into_iter()
            .filter_map(|key| Some((key.to_owned(), folder.special_token(key)?.into())))
            .collect();
        Ok(Self {
            environment,
            special_tokens,
            knows_tools,
            changes_values,
            writes_calls,
            call_instructions: None,
            call_shape: CallShape::default(),
            image_shape: ImageShape::default(),
            drops_late_system: false,
        })
    }

    pub fn render(
        &self,
        conversation: &Conversation,
        vocabulary: &Vocabulary,
        syntax: &Syntax,
    ) -> Result<String> {
        let mut tools: Vec<_> =
            conversation.offered_tools().iter().map(Tool::declaration).collect();
        let prompt =
            self.render_with(&tools, conversation, vocabulary, syntax).or_else(|refusal| {
                let as_given = tools.clone();
                tools.iter_mut().for_each(make_printable);
                let retry = || self.render_with(&tools, conversation, vocabulary, syntax).ok();
                (tools != as_given).then(retry).flatten().ok_or(refusal)
            })?;
        Ok(syntax.mend_prompt.map(|mend| mend(&prompt)).unwrap_or(prompt))
    }

    fn render_with(
        &self,
        tools: &[Value],
        conversation: &Conversation,
        vocabulary: &Vocabulary,
        syntax: &Syntax,
    ) -> Result<String> {
        let has_tools = !conversation.offered_tools().is_empty();
        let describe = syntax.describe_tools.filter(|_| has_tools && !self.knows_tools);
        let description = describe.map(|write| write(conversation.offered_tools(), vocabulary));
        ensure!(
            self.knows_tools || !has_tools || description.is_some(),
            "this model's chat template has no place for tools; send the request without them"
        );
        let name = if has_tools { TOOL_USE } else { DEFAULT };
        let writer = MessageWriter {
            vocabulary,
            syntax,
            writes_calls: self.writes_calls[name],
            call_shape: self.call_shape,
            image_shape: self.image_shape,
        };
        let variables = self.variables(tools, conversation, vocabulary, syntax);
        let variables: BTreeMap<_, _> =
            variables.into_iter().map(|(key, value)| (key, for_template(&value))).collect();
        let render = |messages: &[Message]| {
            let mut instructions = self.call_instructions.as_deref().filter(|_| has_tools);
            let messages = messages.iter().map(|one| writer.write(one, instructions.take()));
            let mut messages: Vec<_> = messages.collect();
            if let Some(description) = &description {
                add_to_system(&mut messages, description);
            }
            let messages: Vec<_> = messages.into_iter().map(|one| for_template(&one)).collect();
            let mut variables = variables.clone();
            variables.insert("messages".into(), messages.into());
            if self.changes_values {
                variables.values_mut().for_each(|value| *value = mutable::copy(value));
            }
            self.environment.get_template(name)?.render(variables)
        };
        let mut messages = Cow::from(&conversation.messages);
        if let Some(adapt) = syntax.adapt_messages {
            adapt(messages.to_mut());
        }
        // Clients send system messages anywhere; some templates take one at the start, or none.
        if self.drops_late_system && messages.iter().skip(1).any(|one| one.role == Role::System) {
            messages = recast_system(&messages, true).into();
        }
        let messages = &*messages;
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
        tools: &[Value],
        conversation: &Conversation,
        vocabulary: &Vocabulary,
        syntax: &Syntax,
    ) -> Map<String, Value> {
        let mut context = self.special_tokens.clone();
        let declared =
            if tools.is_empty() { Value::Null } else { quote_all(tools.into(), vocabulary) };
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
