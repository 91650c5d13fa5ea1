//! The properties of a variant that is an object.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Purpose, Schema, Variant, items};

/// Every optional property adds to the work of each token's mask.
const MAX_PROPERTIES: usize = 2000;

pub(crate) struct Property<'a> {
    pub key: &'a str,
    pub required: bool,
    /// The value must fit all of these.
    pub schemas: Vec<&'a Value>,
}

impl<'a> Variant<'a> {
    pub(super) fn required_keys(&self) -> impl Iterator<Item = &'a str> {
        self.stated("required").flat_map(items).filter_map(Value::as_str)
    }

    /// The keys and schemas under `properties` or `patternProperties`.
    pub(super) fn entries(&self, keyword: &str) -> impl Iterator<Item = (&'a String, &'a Value)> {
        self.stated(keyword).filter_map(Value::as_object).flatten()
    }
}

impl<'a> Schema<'a> {
    /// The properties that `object` names, in the schema's order.
    pub fn properties(&self, object: &Variant<'a>) -> Result<Vec<Property<'a>>> {
        self.spend(object.required_keys().count())?;
        let required: HashSet<_> = object.required_keys().collect();
        let mut excluded = HashSet::new();
        // A `oneOf` of `required` lists means "this key or that one, but not both".
        for choice in object.exclusive_unions.iter().flat_map(|union| items(union)) {
            self.spend(1 + items(&choice["required"]).count() / 8)?;
            let keys = items(&choice["required"]).filter_map(Value::as_str);
            if choice.get("properties").is_none() {
                excluded.extend(keys.rev().find(|key| !required.contains(key)));
            }
        }
        let (mut properties, mut seen) = (Vec::new(), HashSet::new());
        let declared = object.entries("properties").map(|(key, _)| key.as_str());
        for key in declared.chain(object.required_keys()).filter(|&key| seen.insert(key)) {
            ensure!(
                properties.len() < MAX_PROPERTIES,
                "an object has more than {MAX_PROPERTIES} properties"
            );
            let mut schemas = self.property(object, key)?;
            if excluded.contains(key) {
                schemas.push(&Value::Bool(false));
            }
            properties.push(Property { key, required: required.contains(key), schemas });
        }
        Ok(properties)
    }

    /// The schemas that the value of `key` must fit.
    pub fn property(&self, object: &Variant<'a>, key: &str) -> Result<Vec<&'a Value>> {
        self.spend(object.parts.len() + key.len() / 16)?;
        let mut schemas = Vec::new();
        for &part in &object.parts {
            let before = schemas.len();
            schemas.extend(part["properties"].get(key));
            for (pattern, schema) in part["patternProperties"].as_object().into_iter().flatten() {
                if self.finds(pattern, key)? == Some(true) {
                    schemas.push(schema);
                }
            }
            if schemas.len() == before {
                schemas.extend(part.get("additionalProperties"));
            }
        }
        Ok(schemas)
    }

    /// The schemas for the keys that `object` does not name.
    pub fn other_properties(&self, object: &Variant<'a>) -> Vec<&'a Value> {
        let mut schemas: Vec<_> = object.stated("additionalProperties").collect();
        // A tool that lists its arguments has no use for others, even if it forgets to say so.
        let at_root = object.parts.iter().any(|&part| std::ptr::eq(part, self.root));
        let lists_them = object.entries("properties").next().is_some()
            || (at_root && (object.has("properties") || self.root.is_null()));
        if self.purpose == Purpose::Tool && lists_them && schemas.is_empty() {
            schemas.push(&Value::Bool(false));
        }
        schemas
    }
}
