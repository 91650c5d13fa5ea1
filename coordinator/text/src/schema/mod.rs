//! Reads a client's JSON Schema, within limits on its depth and size.
//!
//! References, `allOf` and unions are multiplied out into *variants*. A variant is one JSON type
//! with the subschemas that all apply to it, and a value fits a schema if it fits some variant.

mod objects;
mod simplify;
mod strings;
mod validate;

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

pub(crate) use strings::check_pattern;

/// The longest chain of references and unions that describes one value.
const MAX_CHAIN: usize = 64;
/// The steps that one request's schemas may take to read. A property or a listed value takes
/// about ten.
const MAX_STEPS: usize = 400_000;

const TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "null", "array", "object"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// What cannot be enforced is an error.
    Response,
    /// What cannot be enforced is ignored, since agents declare tools with any keyword at all.
    Tool,
}

/// Counts the steps spent on schemas. Its clones share the count.
#[derive(Clone, Default)]
pub(crate) struct Allowance(Rc<Cell<usize>>);

pub(crate) struct Schema<'a> {
    root: &'a Value,
    purpose: Purpose,
    allowance: Allowance,
    /// The subschemas that have an `$id` or an `$anchor`.
    named: OnceCell<HashMap<&'a str, &'a Value>>,
}

#[derive(Clone, Default)]
pub(crate) struct Variant<'a> {
    /// One of JSON Schema's type names.
    pub kind: &'static str,
    /// The only values allowed, if an `enum` or a `const` lists them.
    pub values: Option<Vec<&'a Value>>,
    /// The subschemas whose own keywords apply.
    parts: Vec<&'a Value>,
    /// The lists of the `oneOf`s from which this is one choice.
    exclusive_unions: Vec<&'a Value>,
}

impl<'a> Variant<'a> {
    /// What each part says under `keyword`.
    fn stated(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().filter_map(move |&part| part.get(keyword))
    }

    pub fn has(&self, keyword: &str) -> bool {
        self.stated(keyword).next().is_some()
    }

    /// The range that `minLength` and `maxLength`, or a like pair, leave.
    pub fn count_range(&self, of: &str) -> std::ops::RangeInclusive<usize> {
        let count = |value: &Value| value.as_f64().map(|count| count as usize);
        let least = self.stated(&format!("min{of}")).filter_map(count).max();
        let most = self.stated(&format!("max{of}")).filter_map(count).min();
        least.unwrap_or(0)..=most.unwrap_or(usize::MAX)
    }

    /// The schemas of an array's item at `index`.
    fn item(&self, index: usize) -> Vec<&'a Value> {
        let of_part = |&part: &&'a Value| match &part["items"] {
            Value::Array(leading) => leading.get(index).or(part.get("additionalItems")),
            _ => part["prefixItems"].get(index).or(part.get("items")),
        };
        self.parts.iter().filter_map(of_part).collect()
    }

    fn allows_type(&self, kind: &str) -> bool {
        self.stated("type").all(|stated| {
            let mut known = type_names(stated).filter(|name| TYPES.contains(name)).peekable();
            known.peek().is_none()
                || known.any(|name| name == kind || (name == "number" && kind == "integer"))
        })
    }
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value, purpose: Purpose, allowance: Allowance) -> Self {
        Self { root, purpose, allowance, named: OnceCell::new() }
    }

    pub fn spend(&self, steps: usize) -> Result<()> {
        let spent = &self.allowance.0;
        spent.set(spent.get().saturating_add(steps));
        ensure!(spent.get() <= MAX_STEPS, "it is too large once its unions and $refs are expanded");
        Ok(())
    }

    /// The variants of the root that are objects, as a tool's arguments must be.
    pub fn objects(&self) -> Result<Vec<Variant<'a>>> {
        let mut variants = self.variants(&[self.root])?;
        variants.retain(|variant| variant.kind == "object");
        Ok(variants)
    }

    /// The variants of a value that must fit all of `schemas`.
    pub fn variants(&self, schemas: &[&'a Value]) -> Result<Vec<Variant<'a>>> {
        let mut variants = Vec::new();
        for branch in self.branches(schemas)? {
            let listed = self.listed_values(&branch)?;
            let integers_apart = !branch.allows_type("number");
            for kind in TYPES {
                if !branch.allows_type(kind) || (kind == "integer" && !integers_apart) {
                    continue;
                }
                let of_kind = |value: &&Value| type_name(value) == plain_type(kind);
                let values: Option<Vec<_>> =
                    listed.as_ref().map(|all| all.iter().copied().filter(of_kind).collect());
                if !values.as_ref().is_some_and(Vec::is_empty) {
                    self.spend(4 + branch.parts.len())?;
                    variants.push(Variant { kind, values, ..branch.clone() });
                }
            }
        }
        Ok(variants)
    }

    fn listed_values(&self, branch: &Variant<'a>) -> Result<Option<Vec<&'a Value>>> {
        let constant = branch.stated("const").map(std::slice::from_ref);
        let listed = branch.stated("enum").filter_map(|list| Some(list.as_array()?.as_slice()));
        let Some(candidates) = constant.chain(listed).next() else { return Ok(None) };
        self.spend(10 * candidates.len())?;
        let mut values = Vec::new();
        for value in candidates {
            if self.fits_branch(branch, value, 0)? {
                values.push(value);
            }
        }
        Ok(Some(values))
    }

    /// Like [`variants`](Self::variants), but not yet divided by type.
    fn branches(&self, schemas: &[&'a Value]) -> Result<Vec<Variant<'a>>> {
        let anything = vec![Variant::default()];
        schemas.iter().try_fold(anything, |branches, schema| self.narrow(branches, schema, &[]))
    }

    /// Adds `schema`, to which the subschemas of `chain` led, to each of `branches`.
    fn narrow(
        &self,
        mut branches: Vec<Variant<'a>>,
        schema: &'a Value,
        chain: &[&'a Value],
    ) -> Result<Vec<Variant<'a>>> {
        let is_this = |&other: &&Value| std::ptr::eq(other, schema);
        let forbids_all = schema["not"].as_object().is_some_and(|not| not.is_empty());
        // A schema that leads back to itself describes no value along that way.
        if schema == false || forbids_all || chain.iter().any(is_this) {
            return Ok(Vec::new());
        }
        ensure!(chain.len() < MAX_CHAIN, "it chains more than {MAX_CHAIN} $refs or unions");
        let chain = &[chain, &[schema]].concat();
        self.spend(1 + type_names(&schema["type"]).count() / 8)?;
        for branch in &mut branches {
            self.spend(branch.parts.len())?;
            if !branch.parts.iter().any(is_this) {
                branch.parts.push(schema);
            }
        }
        for part in self.referent(schema)?.into_iter().chain(items(&schema["allOf"])) {
            branches = self.narrow(branches, part, chain)?;
        }
        for keyword in ["anyOf", "oneOf"] {
            let Some(union) = schema.get(keyword).filter(|union| union.is_array()) else {
                continue;
            };
            let before = std::mem::take(&mut branches);
            for choice in items(union) {
                self.spend(before.iter().map(|branch| branch.parts.len()).sum())?;
                branches.extend(self.narrow(before.clone(), choice, chain)?);
            }
            if keyword == "oneOf" {
                branches.iter_mut().for_each(|branch| branch.exclusive_unions.push(union));
            }
        }
        Ok(branches)
    }

    fn referent(&self, schema: &Value) -> Result<Option<&'a Value>> {
        let Some(reference) = schema["$ref"].as_str() else { return Ok(None) };
        self.spend(reference.len() / 64)?;
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let fragment = percent_encoding::percent_decode_str(fragment).decode_utf8_lossy();
        let named = |name: &str| self.named.get_or_init(|| names_in(self.root)).get(name).copied();
        let document = if document.is_empty() { Some(self.root) } else { named(document) };
        let found =
            document.and_then(|document| document.pointer(&fragment).or_else(|| named(&fragment)));
        if found.is_none() && self.purpose == Purpose::Response {
            bail!("$ref {reference:.100} is not in the schema; put it under $defs");
        }
        Ok(found)
    }
}

fn names_in(root: &Value) -> HashMap<&str, &Value> {
    let (mut names, mut pending) = (HashMap::new(), vec![root]);
    while let Some(value) = pending.pop() {
        let own = ["$id", "$anchor"].iter().filter_map(|keyword| value[keyword].as_str());
        names.extend(own.map(|name| (name.trim_matches('#'), value)));
        let children =
            items(value).chain(value.as_object().into_iter().flat_map(|map| map.values()));
        pending.extend(children.filter(|child| child.is_object() || child.is_array()));
    }
    names
}

fn items(list: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn type_names(stated: &Value) -> impl Iterator<Item = &str> {
    items(stated).chain([stated]).filter_map(Value::as_str)
}

/// A type's name in JSON itself, which has no integers.
pub(crate) fn plain_type(kind: &'static str) -> &'static str {
    if kind == "integer" { "number" } else { kind }
}

pub(crate) fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
