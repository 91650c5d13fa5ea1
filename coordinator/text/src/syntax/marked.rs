//! The grammar of values whose keys are bare and whose strings stand between two markers.

use std::collections::HashMap;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::conversation::Tool;
use crate::grammar::{self, ANY_TEXT, Grammar, Member};
use crate::schema::{Purpose, entries, items};

/// A key ends at its colon, and is not taken for a string or for the object's end.
const ANY_KEY: &str = r#"/[^\s:"}]([^:]*[^\s:])?/"#;

/// The arguments of `tool`. Keys come in the order of the alphabet, as the model was taught them.
pub(super) fn grammar(grammar: &mut Grammar, tool: &Tool, quote: &str) -> Result<String> {
    let schema = grammar.parameters(tool);
    let root = schema.simplify(&schema.objects()?)?;
    grammar.quote_with(quote);
    grammar.watch("", &root);
    let mut writer = Writer { grammar, quote, root: &root, defined: HashMap::new() };
    writer.value(&root).context("no object fits it")
}

/// Follows a simplified schema. Its methods give `None` if no value fits.
struct Writer<'a, 'g> {
    grammar: &'a mut Grammar<'g>,
    quote: &'a str,
    root: &'a Value,
    /// The rule for each `$ref`, and for any value under the empty name.
    defined: HashMap<&'a str, String>,
}

impl<'a> Writer<'a, '_> {
    fn value(&mut self, schema: &'a Value) -> Option<String> {
        if schema == false {
            return None;
        } else if !schema.is_object() {
            return Some(self.defined("", Self::any_value));
        } else if let Some(name) = schema["$ref"].as_str() {
            let referent = self.root.pointer(&name[1..]).filter(|&referent| referent != false)?;
            return Some(self.defined(name, |writer| writer.value(referent)));
        } else if let Some(choices) = schema["anyOf"].as_array() {
            let choices = choices.iter().filter_map(|choice| self.value(choice)).collect();
            return self.grammar.choice(choices);
        } else if let Some(values) = schema["enum"].as_array() {
            let choices = values.iter().map(|value| self.constant(value)).collect();
            return self.grammar.choice(choices);
        }
        match schema["type"].as_str()? {
            "string" => self.string(schema),
            "array" => self.array(schema),
            "object" => self.object(schema),
            _ => {
                let mut scalar = schema.clone();
                scalar.as_object_mut()?.remove("$defs");
                Some(self.grammar.json(scalar, Purpose::Tool))
            }
        }
    }

    /// The rule called `name`, whose body may refer to it.
    fn defined(&mut self, name: &'a str, body: impl FnOnce(&mut Self) -> Option<String>) -> String {
        if let Some(rule) = self.defined.get(name) {
            return rule.clone();
        }
        let rule = self.grammar.declare();
        self.defined.insert(name, rule.clone());
        let body = body(self).unwrap_or_else(|| rule.clone());
        self.grammar.complete(&rule, &body);
        rule
    }

    fn any_value(&mut self) -> Option<String> {
        let scalar = json!({ "type": ["number", "boolean", "null"] });
        let any = &Value::Null;
        let choices = [self.string(any)?, self.array(any)?, self.object(any)?];
        Some(format!("{} | {}", self.grammar.json(scalar, Purpose::Tool), choices.join(" | ")))
    }

    fn constant(&self, value: &Value) -> String {
        let joined = |parts: Vec<String>| parts.join(r#" "," "#);
        match value {
            Value::String(text) => {
                self.grammar.between(self.quote, &grammar::text(text), self.quote)
            }
            Value::Array(all) => {
                let items = all.iter().map(|item| self.constant(item));
                format!(r#""[" {} "]""#, joined(items.collect()))
            }
            Value::Object(map) => {
                let members = sorted(map)
                    .into_iter()
                    .map(|(key, value)| format!("{} {}", self.key(key), self.constant(value)));
                format!(r#""{{" {} "}}""#, joined(members.collect()))
            }
            scalar => grammar::text(&scalar.to_string()),
        }
    }

    /// A key and its colon. One that would not be read back if it were bare is written as a string.
    fn key(&self, key: &str) -> String {
        if key.is_empty() || key.contains([':', '"', '}']) || key.trim() != key {
            return format!(r#"{} ":""#, self.constant(&key.into()));
        }
        grammar::text(&format!("{key}:"))
    }

    fn string(&mut self, schema: &Value) -> Option<String> {
        let patterns = items(&schema["allOf"]).iter().filter_map(|one| one["pattern"].as_str());
        let text = grammar::matching(patterns, counts(schema, "Length"));
        let text = self.grammar.terminal(text.as_deref().unwrap_or(ANY_TEXT));
        Some(self.grammar.between(self.quote, &text, self.quote))
    }

    fn array(&mut self, schema: &'a Value) -> Option<String> {
        let (least, most) = counts(schema, "Items").into_inner();
        let given = items(&schema["prefixItems"]);
        let leading: Vec<_> = given.iter().take(most).map_while(|one| self.value(one)).collect();
        let later = self.value(&schema["items"]).filter(|_| leading.len() == given.len());
        let count = leading.len();
        let range = least.saturating_sub(count)..=most - count;
        let mut rest = self.repeated(later, range, count > 0)?;
        for (index, item) in leading.iter().enumerate().rev() {
            let comma = if index > 0 { r#"",""# } else { "" };
            let optional = if index < least { "" } else { "?" };
            rest = self.grammar.rule(&format!("({comma} {item} {rest}){optional}"));
        }
        Some(self.grammar.rule(&format!(r#""[" {rest} "]""#)))
    }

    /// `item`s with commas between them, and before them too if they `follow` others.
    fn repeated(&mut self, item: Option<String>, counts: Counts, follow: bool) -> Option<String> {
        let (least, most) = counts.into_inner();
        let Some(item) = item.filter(|_| most > 0) else {
            return (least == 0).then(String::new);
        };
        let item = self.grammar.rule(&item);
        let more = grammar::times(least.saturating_sub(1)..=most - 1);
        let (comma, optional) =
            (if follow { r#"",""# } else { "" }, if least == 0 { "?" } else { "" });
        let more = if most > 1 { format!(r#"("," {item}){more}"#) } else { String::new() };
        Some(format!("({comma} {item} {more}){optional}"))
    }

    /// An object has the properties that it names, or else any that its patterns allow.
    fn object(&mut self, schema: &'a Value) -> Option<String> {
        let counts = counts(schema, "Properties");
        let named = schema["properties"].as_object().map(sorted).unwrap_or_default();
        let body = if named.is_empty() {
            let patterns = entries(&schema["patternProperties"]);
            let mut kinds: Vec<_> = patterns.map(|(key, value)| (Some(&**key), value)).collect();
            if kinds.is_empty() {
                kinds.push((None, &schema["additionalProperties"]));
            }
            let members = kinds.into_iter().filter_map(|(pattern, value)| {
                let terms = [Some(ANY_KEY.into()), grammar::matching(pattern, 0..=usize::MAX)];
                let terms: Vec<_> = terms.into_iter().flatten().collect();
                let key = self.grammar.terminal(&format!(r#"({}) ":""#, terms.join(" & ")));
                Some(format!("{key} {}", self.value(value)?))
            });
            let members = members.collect();
            let member = self.grammar.choice(members);
            self.repeated(member, counts, false)?
        } else {
            let members = named.into_iter().map(|(key, value)| Member {
                text: self.value(value).map(|value| format!("{} {value}", self.key(key))),
                required: items(&schema["required"]).iter().any(|name| name == key),
            });
            let members: Vec<_> = members.collect();
            self.grammar.in_order(&members, counts, ",")?
        };
        Some(self.grammar.rule(&format!(r#""{{" {body} "}}""#)))
    }
}

type Counts = std::ops::RangeInclusive<usize>;

fn counts(schema: &Value, of: &str) -> Counts {
    let count = |end: &str| schema[format!("{end}{of}")].as_u64().map(|count| count as usize);
    count("min").unwrap_or(0)..=count("max").unwrap_or(usize::MAX)
}

/// The order of Jinja's `dictsort`.
fn sorted(map: &Map<String, Value>) -> Vec<(&String, &Value)> {
    let mut entries: Vec<_> = map.iter().collect();
    entries.sort_by_cached_key(|(key, _)| key.to_lowercase());
    entries
}
