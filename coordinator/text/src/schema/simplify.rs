//! Rewrites variants as a schema that llguidance compiles exactly.
//!
//! The result has no annotations, no circle of bare references and no keyword that llguidance
//! would refuse without saying where it is.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::{Purpose, Schema, TYPES, Variant, items, type_names};

const MAX_NESTING: usize = 200;
/// llguidance counts in `i64`. Schemas give larger bounds only to say that there is none.
const MAX_BOUND: f64 = 9e18;

const BOUNDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const UNSUPPORTED: [&str; 12] = [
    "not",
    "if",
    "uniqueItems",
    "contains",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

impl<'a> Schema<'a> {
    /// A schema for the values that fit one of `variants`.
    pub fn simplify(&self, variants: &[Variant<'a>]) -> Result<Value> {
        self.try_simplify(variants)?.context("no value fits it")
    }

    /// `None` if plainly no value fits.
    pub fn try_simplify(&self, variants: &[Variant<'a>]) -> Result<Option<Value>> {
        let mut writer = Writer {
            schema: self,
            numbers: HashMap::new(),
            definitions: Map::new(),
            path: Vec::new(),
        };
        // After an error the path still leads to where it arose.
        let mut simple = match writer.union(variants) {
            Ok(Value::Bool(false)) => return Ok(None),
            Ok(simple) => simple,
            Err(error) if writer.path.is_empty() => return Err(error),
            Err(error) => {
                let path = writer.path[writer.path.len().saturating_sub(8)..].join(".");
                bail!("in property `{path:.200}`, {error}")
            }
        };
        simple["$defs"] = writer.definitions.into();
        Ok(Some(simple))
    }
}

struct Writer<'s, 'a> {
    schema: &'s Schema<'a>,
    /// The number of each definition, by the subschemas that make it up.
    numbers: HashMap<Vec<Vec<*const Value>>, usize>,
    definitions: Map<String, Value>,
    path: Vec<&'a str>,
}

impl<'a> Writer<'_, 'a> {
    /// The schema of the item or property called `step`.
    fn child(&mut self, step: &'a str, schemas: &[&'a Value]) -> Result<Value> {
        if schemas.is_empty() {
            return Ok(true.into());
        }
        self.path.push(step);
        ensure!(self.path.len() <= MAX_NESTING, "it is nested more than {MAX_NESTING} deep");
        let variants = self.schema.variants(schemas)?;
        let may_recur = |one: &Variant| one.has("$ref") && matches!(one.kind, "array" | "object");
        let simple = if variants.iter().any(may_recur) {
            self.reference(&variants)?
        } else {
            self.union(&variants)?
        };
        self.path.pop();
        Ok(simple)
    }

    /// Defines `variants` once, however many places refer to them.
    fn reference(&mut self, variants: &[Variant<'a>]) -> Result<Value> {
        let says_more = |part: &&&Value| {
            let idle = ["$ref", "description", "title", "default"];
            part.as_object().is_some_and(|part| part.keys().any(|key| !idle.contains(&&**key)))
        };
        let addresses = |variant: &Variant| {
            variant.parts.iter().filter(says_more).map(|&part| std::ptr::from_ref(part)).collect()
        };
        let next = self.numbers.len();
        let number = *self.numbers.entry(variants.iter().map(addresses).collect()).or_insert(next);
        if number == next {
            let simple = self.union(variants)?;
            self.definitions.insert(number.to_string(), simple);
        }
        let impossible = self.definitions.get(&number.to_string()).is_some_and(|one| one == false);
        Ok(if impossible { false.into() } else { json!({ "$ref": format!("#/$defs/{number}") }) })
    }

    fn union(&mut self, variants: &[Variant<'a>]) -> Result<Value> {
        let mut choices = Vec::new();
        for variant in variants {
            choices.extend(self.variant(variant)?);
        }
        // llguidance takes a `oneOf` only if it can prove that no value fits two choices.
        let exclusive = self.schema.purpose == Purpose::Response
            && variants.iter().any(|variant| !variant.exclusive_unions.is_empty());
        Ok(match choices.len() {
            0 => false.into(),
            1 => choices.remove(0),
            _ => object([(if exclusive { "oneOf" } else { "anyOf" }, choices.into())]),
        })
    }

    fn variant(&mut self, variant: &Variant<'a>) -> Result<Option<Value>> {
        if let Some(values) = &variant.values {
            return Ok(Some(json!({ "enum": values })));
        }
        if self.schema.purpose == Purpose::Response {
            refuse_unsupported(variant)?;
        }
        let mut simple = json!({ "type": variant.kind });
        let counted = match variant.kind {
            "string" => {
                let patterns = self.schema.patterns(variant)?.into_iter();
                simple["allOf"] =
                    patterns.map(|one| json!({ "type": "string", "pattern": one })).collect();
                "Length"
            }
            "array" => {
                let leading = variant.stated("prefixItems").chain(variant.stated("items"));
                let leading = leading.map(|list| items(list).count()).max().unwrap_or(0);
                let each = (0..leading).map(|index| self.child("[]", &variant.item(index)));
                simple["prefixItems"] = each.collect::<Result<_>>()?;
                simple["items"] = self.child("[]", &variant.item(leading))?;
                "Items"
            }
            "object" if self.write_properties(variant, &mut simple)? => "Properties",
            "object" => return Ok(None),
            "number" | "integer" => {
                let each = variant.parts.iter().map(|part| bounds(variant.kind, part));
                simple["allOf"] = each.collect();
                return Ok(Some(simple));
            }
            _ => return Ok(Some(simple)),
        };
        let counts = variant.count_range(counted);
        if *counts.start() > 0 {
            simple[format!("min{counted}")] = (*counts.start()).into();
        }
        if let Ok(most) = i32::try_from(*counts.end()) {
            simple[format!("max{counted}")] = most.into();
        }
        Ok((!counts.is_empty()).then_some(simple))
    }

    /// Returns whether each required property has some value that fits.
    fn write_properties(&mut self, object: &Variant<'a>, simple: &mut Value) -> Result<bool> {
        let mut required = Vec::new();
        for property in self.schema.properties(object)? {
            let value = self.child(property.key, &property.schemas)?;
            if property.required && value == false {
                return Ok(false);
            }
            required.extend(property.required.then_some(property.key));
            simple["properties"][property.key] = value;
        }
        simple["required"] = required.into();
        let mut others = self.schema.other_properties(object);
        for (pattern, schema) in object.entries("patternProperties") {
            if self.schema.usable(pattern)? {
                simple["patternProperties"][pattern] = self.child(pattern, &[schema])?;
            } else {
                // Any key might match the pattern.
                others.push(schema);
            }
        }
        // A record's keys are often held to a pattern, which says the same as this.
        if let Some(pattern) = object.stated("propertyNames").find_map(|n| n["pattern"].as_str())
            && !object.has("patternProperties")
            && self.schema.usable(pattern)?
        {
            simple["patternProperties"][pattern] = self.child("*", &others)?;
            others = vec![&Value::Bool(false)];
        }
        simple["additionalProperties"] = self.child("*", &others)?;
        Ok(true)
    }
}

fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    fields.into_iter().collect()
}

/// The bounds that `part` puts on a number of type `kind`.
fn bounds(kind: &str, part: &Value) -> Value {
    let stated = BOUNDS.into_iter().filter_map(|keyword| match &part[keyword] {
        // In draft 4, `exclusiveMinimum` is a flag on `minimum`.
        Value::Bool(flag) => keyword.starts_with("exclusive").then(|| (keyword, json!(flag))),
        bound => Some((keyword, bound.as_f64()?.clamp(-MAX_BOUND, MAX_BOUND).into())),
    });
    object(stated.chain([("type", kind.into())]))
}

fn refuse_unsupported(variant: &Variant) -> Result<()> {
    for keyword in UNSUPPORTED {
        let says_nothing = |stated: &Value| match keyword {
            "uniqueItems" => stated == false,
            "propertyNames" => *stated == json!({ "type": "string" }),
            _ => false,
        };
        ensure!(variant.stated(keyword).all(says_nothing), "{keyword} is not supported; remove it");
    }
    match variant.stated("type").flat_map(type_names).find(|name| !TYPES.contains(name)) {
        Some(name) => bail!("{name:.100} is not a type; use one of {}", TYPES.join(", ")),
        None => Ok(()),
    }
}
