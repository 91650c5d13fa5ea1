//! Tells whether a value fits a schema.

use anyhow::Result;
use serde_json::Value;

use super::exclusions::any;
use super::strings::stated_patterns;
use super::variant::{Bound, allows_type, counts, dependencies, item, items, strings};
use super::{Schema, Term, Variant, type_name};

/// A schema may lead back to itself without end. No value fits along that way.
const MAX_DEPTH: usize = 100;

impl<'a> Schema<'a> {
    pub fn fits(&self, terms: &[Term<'a>], value: &Value) -> Result<bool> {
        let breaks = |term: &Term<'a>| {
            Ok(self.fits_at(term.schema, value, 0)? == term.avoided_for.is_some())
        };
        Ok(!any(terms, breaks)?)
    }

    fn fits_at(&self, schema: &'a Value, value: &Value, depth: usize) -> Result<bool> {
        self.glance(1 + value.as_str().map_or(0, str::len) / 16)?;
        if !schema.is_object() || depth == MAX_DEPTH {
            return Ok(schema != false && depth < MAX_DEPTH);
        }
        Ok(self.is_listed_and_typed(schema, value)?
            && !self.breaks_a_rule_of_its_type(schema, value, depth + 1)?
            && self.fits_subschemas(schema, value, depth + 1)?)
    }

    fn is_listed_and_typed(&self, schema: &Value, value: &Value) -> Result<bool> {
        let whole = value.as_f64().is_some_and(|number| number.fract() == 0.0);
        let mut fits = schema.get("const").is_none_or(|constant| same(constant, value));
        // Searching a list for each of its own entries would take quadratic time.
        if let Some(list) = schema["enum"].as_array()
            && !list.as_ptr_range().contains(&std::ptr::from_ref(value))
        {
            self.glance(list.len() / 4)?;
            fits &= list.iter().any(|entry| same(entry, value));
        }
        Ok(fits && allows_type(schema, if whole { "integer" } else { type_name(value) }))
    }

    fn breaks_a_rule_of_its_type(
        &self,
        schema: &'a Value,
        value: &Value,
        depth: usize,
    ) -> Result<bool> {
        let breaks = |schema, value| Ok(!self.fits_at(schema, value, depth)?);
        let miscounts = |count: usize| !counts(schema, type_name(value)).contains(&count);
        Ok(match value {
            Value::Number(number) => number.as_f64().is_none_or(|number| {
                let steps = schema["multipleOf"].as_f64().map_or(0.0, |step| number / step);
                !Bound::of(schema).all(|bound| bound.allows(number))
                    || (steps - steps.round()).abs() > 1e-9
            }),
            Value::String(text) => {
                miscounts(text.chars().count())
                    || any(stated_patterns(schema), |pattern| {
                        Ok(self.finds(&pattern, text)? == Some(false))
                    })?
            }
            Value::Array(entries) => {
                let repeats = |(at, entry): (usize, &Value)| {
                    self.glance(at / 4)?;
                    Ok(entries[..at].iter().any(|earlier| same(earlier, entry)))
                };
                let mut contained = 0;
                for entry in entries.iter().filter(|_| schema.get("contains").is_some()) {
                    contained += u64::from(!breaks(&schema["contains"], entry)?);
                }
                let count = |keyword, default| schema[keyword].as_u64().unwrap_or(default);
                let wanted = count("minContains", 1)..=count("maxContains", u64::MAX);
                let ruled = entries
                    .iter()
                    .enumerate()
                    .filter_map(|(at, entry)| Some((item(schema, at)?, entry)));
                miscounts(entries.len())
                    || (schema.get("contains").is_some() && !wanted.contains(&contained))
                    || (schema["uniqueItems"] == true && any(entries.iter().enumerate(), repeats)?)
                    || any(ruled, |(rule, entry)| breaks(rule, entry))?
            }
            Value::Object(map) => {
                let lacks_one = |keys| strings(keys).any(|key| !map.contains_key(key));
                let brought = dependencies(schema).filter(|(key, _)| map.contains_key(*key));
                miscounts(map.len())
                    || lacks_one(&schema["required"])
                    || any(brought, |(_, needs)| Ok(lacks_one(needs) || breaks(needs, value)?))?
                    || any(map, |(key, entry)| {
                        Ok(!self.fits_at(&schema["propertyNames"], &key.as_str().into(), depth)?
                            || any(self.property_of(schema, key)?, |rule| breaks(rule, entry))?)
                    })?
            }
            Value::Null | Value::Bool(_) => false,
        })
    }

    fn fits_subschemas(&self, schema: &'a Value, value: &Value, depth: usize) -> Result<bool> {
        let fits = |schema| self.fits_at(schema, value, depth);
        let case = schema
            .get("if")
            .map(fits)
            .transpose()?
            .map(|met| &schema[if met { "then" } else { "else" }]);
        let all = self.referent(schema)?.into_iter().chain(items(&schema["allOf"])).chain(case);
        if any(all, |one| Ok(!fits(one)?))? || any(schema.get("not"), fits)? {
            return Ok(false);
        }
        let mut fitting = 0;
        for choice in items(&schema["oneOf"]) {
            fitting += usize::from(fits(choice)?);
        }
        // A tool whose choices cannot be told apart is better called than not.
        let fits_one = fitting == 1 || (fitting > 1 && self.is_lenient());
        Ok((fits_one || !schema["oneOf"].is_array())
            && (!schema["anyOf"].is_array() || any(items(&schema["anyOf"]), fits)?))
    }

    /// Whether an object with `count` keys has those that `object` requires.
    pub fn has_keys(&self, object: &Variant, count: usize, has: impl Fn(&str) -> bool) -> bool {
        object.counts().contains(&count) && object.required_keys().all(has)
    }
}

/// JSON Schema takes 1 and 1.0 for one value.
fn same(a: &Value, b: &Value) -> bool {
    a == b || (a.is_number() && a.as_f64() == b.as_f64())
}
