//! Keeps a value from fitting a subschema, as `not`, `oneOf` and `else` demand.
//!
//! A grammar cannot say "anything but". So a variant is narrowed until it breaks one of the
//! subschema's rules for certain, in each of the ways that are simple to state.

use anyhow::Result;
use serde_json::Value;

use super::variant::{
    Bound, Derived, Pending, allows_type, counts, entries, item, items, leading_items, listed,
    overlap, strings,
};
use super::{MAX_CHAIN, Schema, Term, Variant, plain_type, type_name};

/// Properties are compared this many levels down.
const MAX_DEPTH: usize = 3 * MAX_CHAIN;

impl<'a> Schema<'a> {
    /// Whether it is plain that no value of `variant` fits `schema`. A step into a property adds
    /// [`MAX_CHAIN`] to `depth`, and one to a subschema of the same value adds a sixteenth of it.
    pub(super) fn is_apart(
        &self,
        variant: &Variant<'a>,
        schema: &'a Value,
        depth: usize,
    ) -> Result<bool> {
        self.glance(2)?;
        if let Some(values) = &variant.values {
            return Ok(!any(values, |value| self.fits(&[Term::fit(schema)], value))?);
        } else if !schema.is_object() || depth >= MAX_DEPTH {
            return Ok(schema == false);
        }
        let is_apart = |schema| self.is_apart(variant, schema, depth + MAX_CHAIN / 16);
        // Older drafts ignore what stands beside a reference, so that is not relied on.
        if let Some(referent) = self.referent(schema)? {
            return is_apart(referent);
        }
        let kind = plain_type(variant.kind);
        let bounds = || [variant.bounds(), Bound::of(schema).collect()].concat();
        if !allows_type(schema, if kind == "number" { "integer" } else { kind })
            || listed(schema).is_some_and(|values| values.iter().all(|one| type_name(one) != kind))
            || overlap(variant.counts(), counts(schema, kind)).is_empty()
            || (kind == "number" && Bound::leave_nothing(&bounds(), variant.kind))
            || (kind == "object" && self.has_property_apart(variant, schema, depth)?)
            || (kind == "string" && self.is_text_apart(variant, schema)?)
            || any(items(&schema["allOf"]), is_apart)?
        {
            return Ok(true);
        }
        let unions =
            ["anyOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array());
        any(unions, |choices| Ok(!any(choices, |choice| Ok(!is_apart(choice)?))?))
    }

    fn has_property_apart(
        &self,
        object: &Variant<'a>,
        schema: &'a Value,
        depth: usize,
    ) -> Result<bool> {
        any(strings(&schema["required"]).chain(object.required_keys()), |key| {
            let ours = self.outlines(&self.property(object, key)?)?;
            let theirs = self.property_of(schema, key)?;
            let is_close =
                |one| Ok(!any(&theirs, |rule| self.is_apart(one, rule, depth + MAX_CHAIN))?);
            Ok(!any(ours.iter(), is_close)?)
        })
    }

    /// The variants within `variant` that do not fit `schema`, which `keyword` rules out.
    pub(super) fn avoiding(
        &self,
        variant: &Variant<'a>,
        schema: &'a Value,
        keyword: &'static str,
        terms: &[Term<'a>],
    ) -> Result<Vec<Variant<'a>>> {
        if self.is_apart(variant, schema, 0)? {
            return Ok(vec![variant.clone()]);
        } else if variant.parts.contains(&schema) {
            return Ok(Vec::new());
        }
        let avoiding_all = |schemas: &'a [Value]| {
            let mut later = variant.clone();
            later.pending.extend(schemas.iter().map(|one| Pending::Avoid(one, keyword)));
            later
        };
        if let Some(referent) = self.referent(schema)? {
            return Ok(vec![avoiding_all(std::slice::from_ref(referent))]);
        }
        let avoid = |schema| Term { schema, avoided_for: Some(keyword) };
        let mut rules = match variant.kind {
            "object" => self.ways_of_an_object(variant, schema, variant, avoid)?,
            "array" => {
                let places =
                    (0..=leading_items(schema)).filter_map(|at| Some((at, item(schema, at)?)));
                let wrong = |(at, rule)| {
                    vec![Derived::Count(at + 1..=usize::MAX), Derived::Item(at, avoid(rule))]
                };
                places.map(wrong).collect()
            }
            "string" => {
                let unlike = self.exact_patterns(schema)?.into_iter().map(Derived::Unlike);
                unlike.chain(listed(schema).map(Derived::Unlisted)).map(|rule| vec![rule]).collect()
            }
            _ => ways_of_a_number(schema),
        };
        let (least, most) = counts(schema, variant.kind).into_inner();
        rules.extend(least.checked_sub(1).map(|fewer| vec![Derived::Count(0..=fewer)]));
        rules.extend(most.checked_add(1).map(|more| vec![Derived::Count(more..=usize::MAX)]));

        let narrowed = |rules: Vec<Vec<Derived<'a>>>| {
            self.spend(rules.len() * (2 + variant.parts.len()))?;
            self.viable(rules.into_iter().map(|rules| variant.with(rules)).collect())
        };
        let mut ways = narrowed(rules)?;
        ways.extend(items(&schema["allOf"]).chunks(1).map(avoiding_all));
        let unions =
            ["anyOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array());
        ways.extend(unions.map(|choices| avoiding_all(choices)));
        if let Some(negated) = schema.get("not") {
            ways.extend(self.within(vec![variant.clone()], Some(negated), terms)?);
        }
        // The last resort is a wrong value under a key that only the other schema knows.
        if ways.is_empty() && variant.kind == "object" && !self.is_lenient() {
            let other = Variant { parts: vec![schema], ..Variant::default() };
            ways = narrowed(self.ways_of_an_object(variant, schema, &other, avoid)?)?;
        }
        Ok(ways)
    }

    /// `object` may lack a key that `schema` requires, or have a wrong value under a key that
    /// `naming` names.
    fn ways_of_an_object(
        &self,
        object: &Variant<'a>,
        schema: &'a Value,
        naming: &Variant<'a>,
        avoid: impl Fn(&'a Value) -> Term<'a>,
    ) -> Result<Vec<Vec<Derived<'a>>>> {
        let is_ours = |key: &str| object.required_keys().any(|ours| ours == key);
        let mut lacked: Vec<_> = strings(&schema["required"]).filter(|key| !is_ours(key)).collect();
        // Nothing is lost by leaving out a key that the object does not name anyway.
        let is_named =
            |key: &str| object.stated("properties").any(|named| named.get(key).is_some());
        if let Some(&unnamed) = lacked.iter().find(|key| !is_named(key)) {
            lacked = vec![unnamed];
        }
        let mut ways: Vec<_> =
            lacked.iter().map(|key| vec![Derived::Property(key, Term::NOTHING)]).collect();
        if lacked.iter().any(|key| !is_named(key))
            && entries(&schema["properties"]).all(|(key, _)| !is_named(key))
        {
            return Ok(ways);
        }
        for key in naming.named_keys() {
            for rule in self.property_of(schema, key)? {
                ways.push(vec![Derived::Has(key), Derived::Property(key, avoid(rule))]);
            }
        }
        Ok(ways)
    }
}

/// A number may lie beyond one of the bounds of `schema`, or between the values that it lists.
fn ways_of_a_number<'a>(schema: &Value) -> Vec<Vec<Derived<'a>>> {
    let mut ways: Vec<_> =
        Bound::of(schema).map(|bound| vec![Derived::Bound(bound.opposite())]).collect();
    if let Some(values) = listed(schema) {
        let mut numbers: Vec<_> = values.iter().filter_map(Value::as_f64).collect();
        numbers.sort_by(f64::total_cmp);
        let past = |at: Option<usize>, is_lower| {
            let &number = numbers.get(at?)?;
            Some(Derived::Bound(Bound { number, is_lower, is_exclusive: true }))
        };
        let gap = |at: usize| {
            past(at.checked_sub(1), true).into_iter().chain(past(Some(at), false)).collect()
        };
        ways.extend((0..=numbers.len()).map(gap));
    }
    ways
}

/// [`Iterator::any`] for a test that can fail.
pub(super) fn any<T>(
    all: impl IntoIterator<Item = T>,
    test: impl FnMut(T) -> Result<bool>,
) -> Result<bool> {
    all.into_iter().map(test).find(|outcome| !matches!(outcome, Ok(false))).unwrap_or(Ok(false))
}
