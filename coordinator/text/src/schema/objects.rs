//! The properties that an object names.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::variant::{Derived, entries, items};
use super::{Purpose, Schema, Term, Variant};

/// Every optional property adds to the work of each token's mask.
const MAX_PROPERTIES: usize = 2000;

pub(crate) struct Property<'a> {
    pub key: &'a str,
    pub required: bool,
    pub terms: Vec<Term<'a>>,
}

impl<'a> Variant<'a> {
    /// The keys that are declared or required, once each.
    pub(super) fn named_keys(&self) -> impl Iterator<Item = &'a str> {
        let mut seen = HashSet::new();
        let declared = self.entries("properties").map(|(key, _)| key.as_str());
        declared.chain(self.required_keys()).filter(move |&key| seen.insert(key))
    }
}

impl<'a> Schema<'a> {
    /// The properties that `object` names, in the schema's order.
    pub fn properties(&self, object: &Variant<'a>) -> Result<Vec<Property<'a>>> {
        self.spend(object.required_keys().count())?;
        let required: HashSet<_> = object.required_keys().collect();
        let ruled = object.derived.iter().filter_map(|rule| match rule {
            Derived::Property(key, _) => Some(*key),
            _ => None,
        });
        let (mut properties, mut seen) = (Vec::new(), HashSet::new());
        for key in object.named_keys().chain(self.listed_keys(object)?).chain(ruled) {
            if seen.insert(key) {
                ensure!(
                    properties.len() < MAX_PROPERTIES,
                    "an object has more than {MAX_PROPERTIES} properties"
                );
                let terms = self.property(object, key)?;
                properties.push(Property { key, required: required.contains(key), terms });
            }
        }
        Ok(properties)
    }

    /// What the value of `key` must meet.
    pub fn property(&self, object: &Variant<'a>, key: &str) -> Result<Vec<Term<'a>>> {
        self.glance(object.derived.len())?;
        let mut terms = Vec::new();
        for &part in &object.parts {
            terms.extend(self.property_of(part, key)?.into_iter().map(Term::fit));
            if let Some(rule) = part.get("unevaluatedProperties")
                && !self.evaluates(object, part, key, 0)?
            {
                terms.push(Term::fit(rule));
            }
        }
        terms.extend(object.derived.iter().filter_map(|rule| match rule {
            Derived::Property(named, term) if *named == key => Some(*term),
            _ => None,
        }));
        let names: Vec<_> = object.stated("propertyNames").map(Term::fit).collect();
        if !names.is_empty() && !self.fits(&names, &key.into())? {
            terms.push(Term::NOTHING);
        }
        Ok(terms)
    }

    /// The subschemas that `part` itself has for the value of `key`.
    pub(super) fn property_of(&self, part: &'a Value, key: &str) -> Result<Vec<&'a Value>> {
        self.glance(2 + key.len() / 16)?;
        let mut schemas = Vec::from_iter(part["properties"].get(key));
        for (pattern, schema) in entries(&part["patternProperties"]) {
            if self.finds(pattern, key)? == Some(true) {
                schemas.push(schema);
            }
        }
        if schemas.is_empty() {
            schemas.extend(part.get("additionalProperties"));
        }
        Ok(schemas)
    }

    /// Whether `part`, or a subschema of it that `object` follows, has a rule for `key`.
    fn evaluates(
        &self,
        object: &Variant<'a>,
        part: &'a Value,
        key: &str,
        depth: usize,
    ) -> Result<bool> {
        let mut found = !self.property_of(part, key)?.is_empty();
        let lists =
            ["allOf", "anyOf", "oneOf"].into_iter().flat_map(|keyword| items(&part[keyword]));
        let cases = ["if", "then", "else"].into_iter().filter_map(|keyword| part.get(keyword));
        for inner in lists.chain(cases).chain(self.referent(part)?) {
            let is_followed = object.parts.iter().any(|&other| std::ptr::eq(other, inner));
            found = found
                || (is_followed
                    && depth < object.parts.len()
                    && self.evaluates(object, inner, key, depth + 1)?);
        }
        Ok(found)
    }

    /// What the value of a key must meet that `object` neither names nor has a pattern for.
    pub fn other_properties(&self, object: &Variant<'a>) -> Vec<Term<'a>> {
        let mut terms: Vec<_> = object.stated("additionalProperties").map(Term::fit).collect();
        if terms.is_empty() {
            terms.extend(object.stated("unevaluatedProperties").map(Term::fit));
        }
        // A tool that lists its arguments has no use for others, even if it forgets to say so.
        let at_root = object.parts.iter().any(|&part| std::ptr::eq(part, self.root));
        let lists_them = object.entries("properties").next().is_some()
            || (at_root && (object.has("properties") || self.root.is_null()));
        if self.purpose != Purpose::Response && lists_them && terms.is_empty() {
            terms.push(Term::NOTHING);
        }
        terms
    }
}
