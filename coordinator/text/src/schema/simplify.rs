//! Rewrites variants as a schema that llguidance compiles exactly.
//!
//! The result has no annotations, no circle of bare references and no keyword that llguidance
//! would refuse without saying where it is.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};

use super::keys::KeyClass;
use super::objects::Property;
use super::variant::{Bound, TYPES, TermsKey, counted, entries, items, strings};
use super::{Schema, Term, Variant};

/// Marks an array whose items must differ, or an object whose keys must.
pub(crate) const DISTINCT: &str = "x-distinct";

const MAX_NESTING: usize = 200;
/// llguidance counts in `i64`. Schemas give larger bounds only to say that there is none.
const MAX_BOUND: f64 = 9e18;

/// Each keyword with the type that it applies to, or none for all.
const UNSUPPORTED: [(&str, Option<&str>); 4] = [
    ("maxContains", Some("array")),
    ("unevaluatedItems", Some("array")),
    ("$dynamicRef", None),
    ("$recursiveRef", None),
];
/// The keywords that most often leave a value nothing to be.
const SUSPECTS: [&str; 8] =
    ["oneOf", "not", "if", "dependencies", "enum", "const", "pattern", "required"];

impl<'a> Schema<'a> {
    /// A schema for the values that fit one of `variants`, which are those of the root.
    pub fn simplify(&self, variants: &[Variant<'a>]) -> Result<Value> {
        let (simple, void) = self.write(variants)?;
        simple.ok_or_else(|| anyhow!("{}", void.unwrap_or_else(|| self.why_void(&self.root()))))
    }

    /// `None` if plainly no value fits.
    pub fn try_simplify(&self, variants: &[Variant<'a>]) -> Result<Option<Value>> {
        Ok(self.write(variants)?.0)
    }

    /// Also tells of a required property that no value fits.
    fn write(&self, variants: &[Variant<'a>]) -> Result<(Option<Value>, Option<String>)> {
        let mut writer = Writer {
            schema: self,
            written: HashMap::new(),
            definitions: Map::new(),
            path: Vec::new(),
            void: None,
        };
        // After an error the path still leads to where it arose.
        match writer.union(variants) {
            Ok(Value::Bool(false)) => Ok((None, writer.void)),
            Ok(mut simple) => {
                simple["$defs"] = writer.definitions.into();
                Ok((Some(simple), None))
            }
            Err(error) => bail!("{}{error:#}", writer.place()),
        }
    }

    /// Names the keyword because of which no value meets `terms`, as far as that can be told.
    pub fn why_void(&self, terms: &[Term<'a>]) -> String {
        let outlines = self.outlines(terms).unwrap_or_default();
        let is_stated = |keyword: &&&str| {
            outlines.iter().any(|outline| outline.has(keyword))
                || terms.iter().any(|term| term.schema.get(keyword).is_some())
        };
        match terms
            .iter()
            .find_map(|term| term.avoided_for)
            .or(SUSPECTS.iter().find(is_stated).copied())
        {
            Some("oneOf") => {
                "no value fits it, since the choices of oneOf overlap; use anyOf".into()
            }
            Some(keyword) => format!("no value fits it; mend its {keyword}"),
            None => "no value fits it; mend its type or its bounds".into(),
        }
    }
}

struct Writer<'s, 'a> {
    schema: &'s Schema<'a>,
    /// A container is defined once and referred to, which also ends a recursion.
    written: HashMap<TermsKey, Value>,
    definitions: Map<String, Value>,
    path: Vec<&'a str>,
    void: Option<String>,
}

impl<'a> Writer<'_, 'a> {
    fn place(&self) -> String {
        let path = self.path[self.path.len().saturating_sub(8)..].join(".");
        if path.is_empty() { path } else { format!("in property `{path:.200}`, ") }
    }

    /// The schema of the item or property called `step`.
    fn child(&mut self, step: &'a str, terms: &[Term<'a>]) -> Result<Value> {
        if terms.is_empty() {
            return Ok(true.into());
        }
        self.path.push(step);
        ensure!(self.path.len() <= MAX_NESTING, "it is nested more than {MAX_NESTING} deep");
        let terms = terms.iter().map(|&term| self.past_bare_reference(term));
        let terms = terms.collect::<Result<Vec<_>>>()?;
        let key = Term::key(&terms);
        if !self.written.contains_key(&key) {
            let variants = self.schema.variants(&terms)?;
            let name = self.written.len().to_string();
            let reference = json!({ "$ref": format!("#/$defs/{name}") });
            self.written.insert(key.clone(), reference);
            let simple = self.union(&variants)?;
            if simple == false || !variants.iter().any(|one| matches!(one.kind, "array" | "object"))
            {
                self.written.insert(key.clone(), simple.clone());
            }
            if simple == false || self.written[&key].get("$ref").is_some() {
                self.definitions.insert(name, simple);
            }
        }
        self.path.pop();
        let simple = self.written[&key].clone();
        self.schema.spend(2 + items(&simple["enum"]).len())?;
        Ok(simple)
    }

    fn past_bare_reference(&self, term: Term<'a>) -> Result<Term<'a>> {
        let idle = ["$ref", "description", "title", "default"];
        let is_bare = entries(term.schema).all(|(keyword, _)| idle.contains(&&**keyword));
        let referent = self.schema.referent(term.schema)?.filter(|_| is_bare);
        Ok(Term { schema: referent.unwrap_or(term.schema), ..term })
    }

    fn union(&mut self, variants: &[Variant<'a>]) -> Result<Value> {
        let mut choices = Vec::new();
        for variant in variants {
            choices.extend(self.variant(variant)?);
        }
        Ok(match choices.len() {
            0 => false.into(),
            1 => choices.remove(0),
            _ => Value::from_iter([("anyOf", choices)]),
        })
    }

    fn variant(&mut self, variant: &Variant<'a>) -> Result<Option<Value>> {
        if let Some(values) = &variant.values {
            return Ok(Some(json!({ "enum": values })));
        }
        if !self.schema.is_lenient() {
            refuse_unsupported(variant)?;
        }
        let (mut simple, mut counts) = (json!({ "type": variant.kind }), variant.counts());
        let has_values = match variant.kind {
            _ if counts.is_empty() => false,
            "string" => {
                let Some(patterns) = self.schema.patterns(variant)? else { return Ok(None) };
                let each =
                    patterns.into_iter().map(|one| json!({ "type": "string", "pattern": one }));
                simple["allOf"] = each.collect();
                true
            }
            "array" => self.write_items(variant, &mut simple)?,
            "object" => self.write_properties(variant, &mut counts, &mut simple)?,
            "number" | "integer" => write_bounds(variant, &mut simple),
            _ => true,
        };
        if let Some([least, most]) = counted(variant.kind) {
            if *counts.start() > 0 {
                simple[least] = (*counts.start()).into();
            }
            if let Ok(count) = i32::try_from(*counts.end()) {
                simple[most] = count.into();
            }
        }
        Ok(has_values.then_some(simple))
    }

    /// Returns whether there are values for all the items that `array` needs.
    fn write_items(&mut self, array: &Variant<'a>, simple: &mut Value) -> Result<bool> {
        let (leading, least) = (array.leading_items(), *array.counts().start());
        let each = (0..=leading).map(|index| self.child("[]", &array.item(index)));
        let mut each = each.collect::<Result<Vec<_>>>()?;
        let has_values = each.iter().take(least).all(|item| item != false);
        simple["items"] = each.pop().into();
        simple["prefixItems"] = each.into();
        if array.stated("uniqueItems").any(|stated| stated == true) {
            let choices = simple["items"]["enum"].as_array().map_or(usize::MAX, Vec::len);
            ensure!(
                choices >= least.saturating_sub(leading),
                "uniqueItems leaves fewer items than minItems; lower that"
            );
            simple[DISTINCT] = true.into();
        }
        Ok(has_values)
    }

    /// Returns whether there are values for all the properties that `object` needs.
    fn write_properties(
        &mut self,
        object: &Variant<'a>,
        counts: &mut RangeInclusive<usize>,
        simple: &mut Value,
    ) -> Result<bool> {
        let (mut required, mut optional, mut named) = (Vec::new(), Vec::new(), Vec::new());
        for Property { key, required: is_required, terms } in self.schema.properties(object)? {
            let void = self.void.take();
            let value = self.child(key, &terms)?;
            if is_required && value == false {
                self.path.push(key);
                let own = || self.place() + &self.schema.why_void(&terms);
                self.void = void.or(self.void.clone()).or_else(|| Some(own()));
                self.path.pop();
                return Ok(false);
            }
            self.void = void;
            named.push(key);
            if value != false {
                if is_required { &mut required } else { &mut optional }.push(key);
            }
            simple["properties"][key] = value;
        }
        let (least, most) = counts.clone().into_inner();
        // llguidance cannot count optional properties together with unnamed ones.
        let is_counted = least > required.len() || most < i32::MAX as usize;
        let mut is_open = false;
        simple["additionalProperties"] = false.into();
        if !is_counted || optional.is_empty() || least > required.len() + optional.len() {
            for KeyClass { pattern, terms } in self.schema.key_classes(object, &named)? {
                let value = self.child("*", &terms)?;
                is_open |= value != false;
                match pattern {
                    Some(pattern) => simple["patternProperties"][pattern] = value,
                    None => simple["additionalProperties"] = value,
                }
            }
        }
        // It can ask for one optional property, so the first of any further ones are required.
        let lacking = least.saturating_sub(required.len() + usize::from(!is_open));
        required.extend(optional.drain(..lacking.min(optional.len())));
        let Some(room) = most.checked_sub(required.len()) else { return Ok(false) };
        if room == 0 {
            optional.drain(..).for_each(|key| simple["properties"][key] = false.into());
        } else if !is_open && room >= optional.len() {
            *counts = least..=usize::MAX;
        } else if is_counted && room > 1 && !optional.is_empty() {
            ensure!(
                self.schema.is_lenient(),
                "maxProperties is below the number of its properties; remove it"
            );
            *counts = least..=usize::MAX;
        }
        if is_open && least > required.len() + 1 {
            simple[DISTINCT] = true.into();
        }
        let has_values = is_open || least <= required.len() + optional.len();
        simple["required"] = required.into();
        Ok(has_values)
    }
}

/// Returns whether some number is within them.
fn write_bounds(number: &Variant, simple: &mut Value) -> bool {
    let bounds = number.bounds();
    let ends = bounds.iter().map(|one| (one.to_string(), one.number.clamp(-MAX_BOUND, MAX_BOUND)));
    let steps =
        number.stated("multipleOf").filter_map(|step| Some(("multipleOf".into(), step.as_f64()?)));
    let each =
        ends.chain(steps).map(|(keyword, bound)| json!({ "type": number.kind, keyword: bound }));
    simple["allOf"] = each.collect();
    let has_multiple = |step: f64| {
        let in_steps = bounds.iter().map(|&one| Bound { number: one.number / step, ..one });
        // Dividing by a fraction is not exact, so that case is left to llguidance.
        step.fract() != 0.0 || !Bound::leave_nothing(&in_steps.collect::<Vec<_>>(), "integer")
    };
    let mut steps =
        number.stated("multipleOf").filter_map(Value::as_f64).filter(|&step| step > 0.0);
    !Bound::leave_nothing(&bounds, number.kind) && steps.all(has_multiple)
}

fn refuse_unsupported(variant: &Variant) -> Result<()> {
    for (keyword, kind) in UNSUPPORTED {
        let applies = kind.is_none_or(|kind| kind == variant.kind) && variant.has(keyword);
        ensure!(!applies, "{keyword} is not supported; remove it");
    }
    match variant.stated("type").flat_map(strings).find(|name| !TYPES.contains(name)) {
        Some(name) => bail!("{name:.100} is not a type; use one of {}", TYPES.join(", ")),
        None => Ok(()),
    }
}
