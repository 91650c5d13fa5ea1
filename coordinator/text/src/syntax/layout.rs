//! The grammar of arguments that are written one by one, strings bare and the rest as JSON.

use anyhow::{Context, Result, bail};

use crate::conversation::Tool;
use crate::grammar::{self, Grammar, Member};
use crate::schema::{Purpose, Schema, Term, Variant, plain_type};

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
        let schema = grammar.parameters(tool);
        let mut choices = Vec::new();
        let objects = schema.objects()?;
        for object in &objects {
            choices.extend(self.object(grammar, &schema, object)?);
        }
        match grammar.choice(choices) {
            Some(arguments) => Ok(arguments),
            // Simplifying finds the property that is to blame.
            None => bail!(schema.simplify(&objects).err().context("no object fits it")?),
        }
    }

    /// `None` if no arguments fit `object`.
    fn object<'a>(
        &self,
        grammar: &mut Grammar,
        schema: &Schema<'a>,
        object: &Variant<'a>,
    ) -> Result<Option<String>> {
        let properties = schema.properties(object)?;
        let (least, most) = object.counts().into_inner();
        let limits_keys = object.has("patternProperties") || object.has("propertyNames");
        if properties.is_empty() && !limits_keys && most > 0 {
            let others = schema.other_properties(object);
            let any = self.argument(grammar, schema, None, &others)?;
            let times = grammar::times(least..=most);
            return Ok(Some(any.map_or_else(|| grammar::text(""), |any| format!("{any}{times}"))));
        }
        let mut members = Vec::new();
        for property in &properties {
            schema.spend(if most < properties.len() { most } else { least })?;
            let text = self.argument(grammar, schema, Some(property.key), &property.terms);
            let text = text.with_context(|| format!("in property `{:.200}`", property.key))?;
            members.push(Member { text, required: property.required });
        }
        Ok(grammar.in_order(&members, least..=most, ""))
    }

    /// The argument `key`, or one of any name, whose value meets `terms`. `None` if no value does.
    fn argument<'a>(
        &self,
        grammar: &mut Grammar,
        schema: &Schema<'a>,
        key: Option<&str>,
        terms: &[Term<'a>],
    ) -> Result<Option<String>> {
        let mut variants = schema.variants(terms)?;
        let key = key.map(self.escape_key);
        // Types that are announced alike share a rule, since the lexer cannot tell them apart.
        let announcement = |variant: &Variant| (self.before_value)(plain_type(variant.kind));
        variants.sort_by_cached_key(announcement);
        let mut choices = Vec::new();
        for alike in variants.chunk_by(|a, b| announcement(a) == announcement(b)) {
            let named = key.as_ref().map(|key| format!("{}{key}", self.before_key));
            let lead = named.unwrap_or_default() + &announcement(&alike[0]);
            let values = self.values(grammar, schema, alike, &lead)?;
            if !values.is_empty() {
                let before = grammar.literal(&announcement(&alike[0]));
                choices.push(format!("{before} ({})", values.join(" | ")));
            }
        }
        let key = key.as_deref().map_or_else(|| "/[0-9a-zA-Z_.-]+/".into(), grammar::text);
        let head = format!("{} {key}", grammar.literal(self.before_key));
        Ok((!choices.is_empty())
            .then(|| grammar.rule(&format!("{head} ({})", choices.join(" | ")))))
    }

    /// The ways to write a value that follows `lead` and fits one of `variants`, and to end it.
    fn values<'a>(
        &self,
        grammar: &mut Grammar,
        schema: &Schema<'a>,
        variants: &[Variant<'a>],
        lead: &str,
    ) -> Result<Vec<String>> {
        let (strings, others): (Vec<_>, Vec<_>) =
            variants.iter().cloned().partition(|variant| variant.kind == "string");
        let mut texts = Vec::new();
        let simple = schema.try_simplify(&others)?;
        simple.iter().for_each(|simple| grammar.watch(lead, simple));
        for string in &strings {
            if let Some(values) = &string.values {
                texts.push(grammar::one_of(values.iter().filter_map(|value| value.as_str())));
            } else if let Some(patterns) = schema.patterns(string)? {
                match grammar::matching(patterns.iter().map(String::as_str), string.counts()) {
                    Some(text) => texts.push(text),
                    // Any text includes the JSON of the other types.
                    None => return Ok(vec![grammar.until(self.after_value)]),
                }
            }
        }
        let mut values = Vec::new();
        if !texts.is_empty() {
            values.push(grammar.matching_until(&texts.join(" | "), self.after_value));
        }
        if let Some(simple) = simple {
            let json = grammar.json(simple, Purpose::Tool);
            values.push(grammar.between("", &json, self.after_value));
        }
        Ok(values)
    }
}
