//! The grammar of arguments that are written one by one, strings bare and the rest as JSON.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::conversation::Tool;
use crate::grammar::{self, Grammar, Member};
use crate::schema::{Purpose, Schema, Variant, plain_type};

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
        grammar.choice(choices).context("no object fits it")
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
            let times = grammar::times(least..=most);
            return Ok(Some(any.map_or_else(|| grammar::text(""), |any| format!("{any}{times}"))));
        }
        let mut members = Vec::new();
        for property in &properties {
            schema.spend(if most < properties.len() { most } else { least })?;
            let key = grammar::text(&(self.escape_key)(property.key));
            let text = self.argument(grammar, schema, &key, &property.schemas)?;
            members.push(Member { text, required: property.required });
        }
        Ok(grammar.in_order(&members, least..=most, ""))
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
    let patterns = schema.patterns(string)?;
    Ok(grammar::matching(patterns.iter().map(String::as_str), string.count_range("Length")))
}
