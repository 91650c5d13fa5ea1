//! Arguments that are written one by one, strings bare and the rest as JSON.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::call::{Call, JsonText};
use crate::conversation::Tool;
use crate::grammar::{self, ANY_TEXT, Grammar};
use crate::schema::{Allowance, Purpose, Schema, Variant, plain_type, type_name};

/// An argument as the model wrote it.
pub(super) struct Written {
    pub key: String,
    pub text: String,
}

/// A value whose type the model stated.
pub(super) fn stated_value(text: &str, is_string: bool) -> JsonText {
    let json = if is_string { None } else { JsonText::parse(text) };
    json.unwrap_or_else(|| JsonText::string(text))
}

/// A call whose types only the tool's schema tells: `2` may be a number or a string.
pub(super) fn typed_call(name: &str, written: &[Written], tools: &[Tool]) -> Option<Call> {
    let tool = tools.iter().find(|tool| tool.name() == name.trim());
    let root = tool.map_or(&Value::Null, Tool::parameters);
    let open = || Schema::new(root, Purpose::Tool, Allowance::default());
    let values = fitting_values(&open(), written).ok().flatten().unwrap_or_else(|| {
        let schema = open();
        written.iter().map(|argument| likely_value(&schema, argument)).collect()
    });
    Call::new(name, written.iter().map(|argument| argument.key.clone()).zip(values))
}

/// The value that `text` is as JSON, unless that is a string, which would have been written bare.
fn unquoted_json(text: &str) -> Option<JsonText> {
    JsonText::parse(text).filter(|json| !json.value.is_string())
}

/// A reading of all the arguments that fits the schema, if there is one.
fn fitting_values(schema: &Schema, written: &[Written]) -> Result<Option<Vec<JsonText>>> {
    let has = |key: &str| written.iter().any(|argument| argument.key == key);
    'objects: for object in schema.objects()? {
        if !schema.has_keys(&object, written.len(), has) {
            continue;
        }
        let mut values = Vec::new();
        for Written { key, text } in written {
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
fn likely_value(schema: &Schema, Written { key, text }: &Written) -> JsonText {
    let mut types = Vec::new();
    for object in schema.objects().unwrap_or_default() {
        let variants = schema.property(&object, key).and_then(|all| schema.variants(&all));
        types.extend(variants.iter().flatten().map(|variant| plain_type(variant.kind)));
    }
    let may_be_text = types.contains(&"string");
    let json = unquoted_json(match text.trim() {
        // Templates print scalars as Python does, and models copy that.
        "True" if !may_be_text => "true",
        "False" if !may_be_text => "false",
        "None" if !may_be_text => "null",
        json => json,
    });
    json.filter(|json| !may_be_text || types.contains(&type_name(&json.value)))
        .unwrap_or_else(|| JsonText::string(text))
}

/// The text around one argument in a syntax.
pub(super) struct Layout {
    pub before_key: &'static str,
    pub escape_key: fn(&str) -> String,
    /// The text between the key and a value of the given JSON type.
    pub before_value: fn(&str) -> String,
    pub after_value: &'static str,
}

impl Layout {
    /// The grammar of a tool's arguments, which come in the schema's order.
    pub fn grammar(&self, grammar: &mut Grammar, tool: &Tool) -> Result<String> {
        let schema = grammar.schema(tool.parameters(), Purpose::Tool);
        let mut choices = Vec::new();
        for object in schema.objects()? {
            choices.extend(self.object(grammar, &schema, &object)?);
        }
        ensure!(!choices.is_empty(), "no object fits it");
        Ok(grammar.rule(&choices.join(" | ")))
    }

    /// `None` if no arguments fit `object`.
    fn object<'a>(
        &self,
        grammar: &mut Grammar,
        schema: &Schema<'a>,
        object: &Variant<'a>,
    ) -> Result<Option<String>> {
        let properties = schema.properties(object)?;
        let (least, most) = object.count_range("Properties").into_inner();
        let limits_keys = object.has("patternProperties") || object.has("propertyNames");
        if properties.is_empty() && !limits_keys && most > 0 {
            let others = schema.other_properties(object);
            let any = self.argument(grammar, schema, r"/[0-9a-zA-Z_.-]+/", &others)?;
            let most = if most < 100 { most.to_string() } else { String::new() };
            return Ok(Some(
                any.map_or_else(String::new, |any| format!("{any}{{{least},{most}}}")),
            ));
        }
        // `rest[n]` is what may follow once `n` arguments are written. Counting stops where the
        // bounds no longer matter, which for most tools is at zero.
        let bounded = most < properties.len();
        let top = if bounded { most } else { least.min(properties.len()) };
        let mut rest: Vec<_> = (0..=top).map(|n| (n >= least).then(|| grammar::text(""))).collect();
        for property in properties.iter().rev() {
            schema.spend(top)?;
            let key = grammar::text(&(self.escape_key)(property.key));
            let argument = self.argument(grammar, schema, &key, &property.schemas)?;
            let from_here = |n: usize| {
                let after = if n < top {
                    &rest[n + 1]
                } else if bounded {
                    &None
                } else {
                    &rest[n]
                };
                let written =
                    argument.as_ref().zip(after.as_ref()).map(|(a, b)| format!("{a} {b}"));
                let skipped = rest[n].clone().filter(|_| !property.required);
                let choices: Vec<_> = written.into_iter().chain(skipped).collect();
                (!choices.is_empty()).then(|| grammar.rule(&choices.join(" | ")))
            };
            rest = (0..=top).map(from_here).collect();
        }
        Ok(rest.swap_remove(0))
    }

    /// One argument whose value fits all of `schemas`, or `None` if no value does.
    fn argument<'a>(
        &self,
        grammar: &mut Grammar,
        schema: &Schema<'a>,
        key: &str,
        schemas: &[&'a Value],
    ) -> Result<Option<String>> {
        let mut variants = schema.variants(schemas)?;
        // Types that are announced alike share a rule, since the lexer cannot tell them apart.
        let announcement = |variant: &Variant| (self.before_value)(plain_type(variant.kind));
        variants.sort_by_cached_key(announcement);
        let mut choices = Vec::new();
        for alike in variants.chunk_by(|a, b| announcement(a) == announcement(b)) {
            let values = self.values(grammar, schema, alike)?;
            if !values.is_empty() {
                let before = grammar.literal(&announcement(&alike[0]));
                choices.push(format!("{before} ({})", values.join(" | ")));
            }
        }
        let head = format!("{} {key}", grammar.literal(self.before_key));
        Ok((!choices.is_empty())
            .then(|| grammar.rule(&format!("{head} ({})", choices.join(" | ")))))
    }

    /// The ways to write a value that fits one of `variants`, and to end it.
    fn values<'a>(
        &self,
        grammar: &mut Grammar,
        schema: &Schema<'a>,
        variants: &[Variant<'a>],
    ) -> Result<Vec<String>> {
        let (strings, others): (Vec<_>, Vec<_>) =
            variants.iter().cloned().partition(|variant| variant.kind == "string");
        let mut texts = Vec::new();
        for string in strings.iter().filter(|string| !string.count_range("Length").is_empty()) {
            match bare_string(schema, string)? {
                Some(text) => texts.push(text),
                // Any text includes the JSON of the other types.
                None => return Ok(vec![grammar.until(self.after_value)]),
            }
        }
        let mut values = Vec::new();
        if !texts.is_empty() {
            values.push(grammar.matching_until(&texts.join(" | "), self.after_value));
        }
        if let Some(simple) = schema.try_simplify(&others)? {
            let json = grammar.json(simple, Purpose::Tool);
            values.push(grammar.between("", &json, self.after_value));
        }
        Ok(values)
    }
}

/// A terminal expression for the text of `string`, or `None` if any text will do.
fn bare_string<'a>(schema: &Schema<'a>, string: &Variant<'a>) -> Result<Option<String>> {
    if let Some(values) = &string.values {
        return Ok(Some(grammar::one_of(values.iter().filter_map(|value| value.as_str()))));
    }
    let found_anywhere = |pattern: &String| {
        // A schema's pattern may match anywhere in the text, unless it is anchored.
        let signs = pattern.replace(r"\\", "").replace(r"\^", "").replace(r"\$", "");
        let signs = signs.replace("[^", "");
        let padding = |anchors: [&str; 2]| {
            if anchors.iter().any(|anchor| signs.contains(anchor)) { "" } else { ANY_TEXT }
        };
        let (before, after) = (padding(["^", r"\A"]), padding(["$", r"\z"]));
        format!("({before} {} {after})", grammar::regex(pattern))
    };
    let mut rules: Vec<_> = schema.patterns(string)?.iter().map(found_anywhere).collect();
    rules.extend(string.length_pattern().as_deref().map(grammar::regex));
    Ok((!rules.is_empty()).then(|| format!("({})", rules.join(" & "))))
}
