//! Reads arguments that are written one by one, strings bare and the rest as JSON.

use anyhow::Result;
use serde_json::Value;

use super::cursor::{Cursor, Next};
use super::value::{JsonText, Notation, from_python};
use crate::conversation::Tool;
use crate::schema::{Allowance, Purpose, Schema, plain_type, type_name};

/// A value that need not be a string is held back for this many bytes, to see what it is.
const HELD_BYTES: usize = 64;

/// What ends a bare value.
#[derive(Clone, Copy)]
pub(super) struct ValueEnd {
    /// What stands on both sides of the value without being part of it.
    pub gap: &'static str,
    pub tag: &'static str,
    /// A value may quote a tag that is plain text. Such a tag ends it only after the gap, or if
    /// one of these follows.
    pub followers: &'static [&'static str],
}

impl ValueEnd {
    /// A tag with a marker in it, which no value can quote.
    pub const fn marker(tag: &'static str) -> Self {
        Self { gap: "", tag, followers: &[] }
    }

    /// The next piece of the value, or `Some(None)` at its end. `ends` are the tag with and
    /// without the gap.
    async fn piece(self, text: &mut Cursor, ends: &[String]) -> Option<Option<String>> {
        let mut is_quoted = match text.next(ends).await? {
            Next::Text(piece) => return Some(Some(piece)),
            Next::Delimiter(index) => index > 0 || self.gap.is_empty(),
        };
        is_quoted &= !self.followers.is_empty();
        for follower in self.followers {
            is_quoted = is_quoted && text.comes_next(follower).await == Some(false);
        }
        Some(is_quoted.then(|| self.tag.to_owned()))
    }
}

/// Who tells a value's type.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Typing {
    /// Only the tool's schema tells whether `2` is a number or a string.
    Schema,
    /// The model said that it is a string.
    String,
    /// The model said that it is not.
    Json,
}

/// How a value whose beginning has been seen is passed on.
#[derive(PartialEq)]
enum Passing {
    AsString,
    AsJson,
    AtItsEnd,
}

/// An argument as the model wrote it.
struct Written {
    key: String,
    text: String,
    /// Its type depends on the other arguments, so it is sent after them.
    is_deferred: bool,
}

/// A call whose arguments are being read.
pub(super) struct Arguments {
    tool: Option<Tool>,
    written: Vec<Written>,
    has_sent: bool,
}

impl Arguments {
    pub fn start(name: &str, text: &mut Cursor) -> Option<Self> {
        text.start_call(name)?;
        text.write("{");
        let tool = text.tools.iter().find(|tool| tool.name() == name.trim()).cloned();
        Some(Self { tool, written: Vec::new(), has_sent: false })
    }

    /// Reads the value of `key`, up to and past its `end`.
    pub async fn read(
        &mut self,
        text: &mut Cursor,
        key: String,
        typing: Typing,
        end: ValueEnd,
    ) -> Option<()> {
        let ends = text.delimiters(&[&[end.gap, end.tag].concat(), end.tag]);
        let types = match typing {
            Typing::Schema => types_of(&self.schema(), &key),
            Typing::String => vec!["string"],
            Typing::Json => Vec::new(),
        };
        text.take(end.gap).await;
        let (start, mut value) = (text.at, String::new());
        let is_string = !types.is_empty() && types.iter().all(|&kind| kind == "string");
        let mut passing = is_string.then_some(Passing::AsString);
        while passing.is_none() || passing == Some(Passing::AtItsEnd) {
            let Some(piece) = end.piece(text, &ends).await? else {
                self.send_held(text, Written { key, text: value, is_deferred: false }, typing);
                return Some(());
            };
            value += &piece;
            if passing.is_none() && value.len() >= HELD_BYTES {
                passing = Some(passing_of(&value, &types));
            }
        }
        self.send_key(text, &key);
        if passing == Some(Passing::AsJson) {
            text.at = start;
            Notation::Json.copy(text).await?;
            value = text.since(start);
            text.expect(end.tag).await?;
        } else {
            text.write("\"");
            text.write_escaped(&value);
            while let Some(piece) = end.piece(text, &ends).await? {
                text.write_escaped(&piece);
                value += &piece;
            }
            text.write("\"");
        }
        self.written.push(Written { key, text: value, is_deferred: false });
        Some(())
    }

    pub fn end(mut self, text: &mut Cursor) {
        let written = std::mem::take(&mut self.written);
        if written.iter().any(|argument| argument.is_deferred) {
            let values = values(&self.schema(), &written, true);
            for (argument, value) in written.iter().zip(values).filter(|(one, _)| one.is_deferred) {
                self.send_key(text, &argument.key);
                text.write(&value.text);
            }
        }
        text.write("}");
        text.end_call();
    }

    fn schema(&self) -> Schema<'_> {
        let root = self.tool.as_ref().map_or(&Value::Null, Tool::parameters);
        Schema::new(root, Purpose::Tool, Allowance::default())
    }

    fn send_key(&mut self, text: &mut Cursor, key: &str) {
        let comma = if std::mem::replace(&mut self.has_sent, true) { "," } else { "" };
        text.write(&format!("{comma}{}:", Value::from(key)));
    }

    fn send_held(&mut self, text: &mut Cursor, mut argument: Written, typing: Typing) {
        let value = if typing == Typing::Json {
            JsonText::parse(&argument.text).or_else(|| Some(JsonText::string(&argument.text)))
        } else {
            let schema = self.schema();
            argument.is_deferred = unquoted_json(&argument.text).is_some()
                && schema.object_outlines().is_ok_and(|objects| objects.len() > 1)
                && types_of(&schema, &argument.key).contains(&"string");
            values(&schema, std::slice::from_ref(&argument), false).pop()
        };
        if let Some(value) = value.filter(|_| !argument.is_deferred) {
            self.send_key(text, &argument.key);
            text.write(&value.text);
        }
        self.written.push(argument);
    }
}

/// Decides on a long value from its `beginning`. Without any `types`, JSON is taken for JSON.
fn passing_of(beginning: &str, types: &[&str]) -> Passing {
    let may_be_json = match serde_json::from_str::<&serde_json::value::RawValue>(beginning) {
        Ok(_) => true,
        Err(error) => error.is_eof(),
    };
    let kind = match beginning.trim_start().chars().next() {
        _ if !may_be_json => return Passing::AsString,
        Some('{') => "object",
        Some('[') => "array",
        _ => return Passing::AtItsEnd,
    };
    match (types.contains(&"string"), types.contains(&kind)) {
        (false, _) => Passing::AsJson,
        (true, false) => Passing::AsString,
        (true, true) => Passing::AtItsEnd,
    }
}

/// The types that the argument `key` may have.
fn types_of(schema: &Schema, key: &str) -> Vec<&'static str> {
    let mut types = Vec::new();
    for object in schema.object_outlines().unwrap_or_default() {
        let variants = schema.property(&object, key).and_then(|all| schema.outlines(&all));
        types.extend(variants.unwrap_or_default().iter().map(|variant| plain_type(variant.kind)));
    }
    types
}

/// The value that `text` is as JSON, unless that is a string, which would have been written bare.
fn unquoted_json(text: &str) -> Option<JsonText> {
    JsonText::parse(text).filter(|json| !json.value.is_string())
}

/// The values of `written`, which `are_all` the arguments or only some.
fn values(schema: &Schema, written: &[Written], are_all: bool) -> Vec<JsonText> {
    let fitting = fitting_values(schema, written, are_all).ok().flatten();
    fitting.unwrap_or_else(|| written.iter().map(|one| likely_value(schema, one)).collect())
}

/// A reading of the arguments that fits the schema, if there is one.
fn fitting_values(
    schema: &Schema,
    written: &[Written],
    are_all: bool,
) -> Result<Option<Vec<JsonText>>> {
    let has = |key: &str| written.iter().any(|argument| argument.key == key);
    'objects: for object in schema.object_outlines()? {
        if are_all && !schema.has_keys(&object, written.len(), has) {
            continue;
        }
        let mut values = Vec::new();
        for Written { key, text, .. } in written {
            let mut schemas = schema.property(&object, key)?;
            if schemas.is_empty() {
                schemas = schema.other_properties(&object);
            }
            match (unquoted_json(text), JsonText::string(text)) {
                (Some(json), _) if schema.fits(&schemas, &json.value)? => values.push(json),
                (_, string) if schema.fits(&schemas, &string.value)? => values.push(string),
                _ => continue 'objects,
            }
        }
        return Ok(Some(values));
    }
    Ok(None)
}

/// Goes by types alone, for a call that does not fit its schema.
fn likely_value(schema: &Schema, Written { key, text, .. }: &Written) -> JsonText {
    let types = types_of(schema, key);
    let may_be_text = types.contains(&"string");
    let json = unquoted_json(if may_be_text { text } else { from_python(text.trim()) });
    json.filter(|json| !may_be_text || types.contains(&type_name(&json.value)))
        .unwrap_or_else(|| JsonText::string(text))
}
