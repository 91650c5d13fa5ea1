//! One JSON type with all the rules that apply to it.

use std::fmt;
use std::ops::RangeInclusive;

use serde_json::Value;

pub(super) const TYPES: [&str; 7] =
    ["string", "number", "integer", "boolean", "null", "array", "object"];

/// A subschema that a value must fit, or must not. Terms are equal if they are at one place.
#[derive(Clone, Copy)]
pub(crate) struct Term<'a> {
    pub schema: &'a Value,
    /// The keyword because of which the value must not fit it.
    pub avoided_for: Option<&'static str>,
}

/// What tells lists of terms apart.
pub(super) type TermsKey = Vec<(*const Value, bool)>;

impl<'a> Term<'a> {
    pub const NOTHING: Self = Self::fit(&Value::Bool(false));

    pub const fn fit(schema: &'a Value) -> Self {
        Self { schema, avoided_for: None }
    }

    pub(super) fn key(terms: &[Self]) -> TermsKey {
        let address = |term: &Self| (std::ptr::from_ref(term.schema), term.avoided_for.is_some());
        let mut key: Vec<_> = terms.iter().map(address).collect();
        key.sort_unstable();
        key.dedup();
        key
    }
}

/// A rule that no grammar states directly, and that has yet to be turned into ones that it does.
#[derive(Clone, Copy)]
pub(super) enum Pending<'a> {
    /// The subschema that has an `if`.
    Condition(&'a Value),
    /// A key, and the list of keys or the schema that it brings with it.
    Dependency(&'a str, &'a Value),
    /// The subschema that has a `contains`.
    Contains(&'a Value),
    /// The choices of a `oneOf`, and the one that was taken.
    OtherChoices(&'a [Value], usize),
    /// A subschema not to fit, and the keyword that says so.
    Avoid(&'a Value, &'static str),
}

/// A rule that stands in no subschema, but follows from a [`Pending`] one.
#[derive(Clone)]
pub(super) enum Derived<'a> {
    Has(&'a str),
    Property(&'a str, Term<'a>),
    Item(usize, Term<'a>),
    /// The length of a string, or the number of items or properties.
    Count(RangeInclusive<usize>),
    Bound(Bound),
    /// A string is none of these values.
    Unlisted(&'a [Value]),
    /// This pattern is not found in a string.
    Unlike(String),
}

/// One end of a range of numbers.
#[derive(Clone, Copy)]
pub(super) struct Bound {
    pub number: f64,
    pub is_lower: bool,
    pub is_exclusive: bool,
}

impl Bound {
    /// The bounds that a subschema states.
    pub fn of(part: &Value) -> impl Iterator<Item = Self> {
        let ends = [("minimum", "exclusiveMinimum", true), ("maximum", "exclusiveMaximum", false)];
        ends.into_iter().flat_map(move |(closed, open, is_lower)| {
            // In draft 4, `exclusiveMinimum` is a flag on `minimum`.
            [(closed, part[open] == true), (open, true)].into_iter().filter_map(
                move |(keyword, is_exclusive)| {
                    Some(Self { number: part[keyword].as_f64()?, is_lower, is_exclusive })
                },
            )
        })
    }

    pub fn allows(self, number: f64) -> bool {
        if number == self.number {
            !self.is_exclusive
        } else {
            (number > self.number) == self.is_lower
        }
    }

    /// The bound that allows just what this one does not.
    pub fn opposite(self) -> Self {
        Self { is_lower: !self.is_lower, is_exclusive: !self.is_exclusive, ..self }
    }

    /// Whether no number of `kind` is within all of `bounds`.
    pub fn leave_nothing(bounds: &[Self], kind: &str) -> bool {
        let side = |is_lower| bounds.iter().filter(move |bound| bound.is_lower == is_lower);
        side(true).any(|lower| {
            let whole =
                if lower.is_exclusive { lower.number.floor() + 1.0 } else { lower.number.ceil() };
            side(false).any(|upper| match kind {
                "integer" => !upper.allows(whole),
                _ => !(upper.allows(lower.number) && lower.allows(upper.number)),
            })
        })
    }
}

impl fmt::Display for Bound {
    /// Writes its keyword.
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let start = if self.is_exclusive { "exclusiveM" } else { "m" };
        write!(out, "{start}{}imum", if self.is_lower { "in" } else { "ax" })
    }
}

#[derive(Clone, Default)]
pub(crate) struct Variant<'a> {
    /// One of JSON Schema's type names.
    pub kind: &'static str,
    /// The only values allowed, if they are listed. No other rule matters then.
    pub values: Option<Vec<&'a Value>>,
    /// The subschemas whose own keywords apply.
    pub(super) parts: Vec<&'a Value>,
    pub(super) pending: Vec<Pending<'a>>,
    pub(super) derived: Vec<Derived<'a>>,
}

impl<'a> Variant<'a> {
    /// What each part says under `keyword`.
    pub(super) fn stated(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().filter_map(move |&part| part.get(keyword))
    }

    pub fn has(&self, keyword: &str) -> bool {
        self.stated(keyword).next().is_some()
    }

    pub(super) fn with(&self, rules: impl IntoIterator<Item = Derived<'a>>) -> Self {
        let mut narrower = self.clone();
        narrower.derived.extend(rules);
        narrower
    }

    /// The lengths that a string may have, or the numbers of items or properties.
    pub fn counts(&self) -> RangeInclusive<usize> {
        let derived = self.derived.iter().filter_map(|rule| match rule {
            Derived::Count(range) => Some(range.clone()),
            _ => None,
        });
        let stated = self.parts.iter().map(|part| counts(part, self.kind));
        stated.chain(derived).fold(0..=usize::MAX, overlap)
    }

    pub(super) fn bounds(&self) -> Vec<Bound> {
        let derived = self.derived.iter().filter_map(|rule| match rule {
            Derived::Bound(bound) => Some(*bound),
            _ => None,
        });
        self.parts.iter().flat_map(|part| Bound::of(part)).chain(derived).collect()
    }

    /// What an array's item at `index` must fit.
    pub(super) fn item(&self, index: usize) -> Vec<Term<'a>> {
        let derived = self.derived.iter().filter_map(|rule| match rule {
            Derived::Item(at, term) if *at == index => Some(*term),
            _ => None,
        });
        self.parts
            .iter()
            .filter_map(|part| item(part, index))
            .map(Term::fit)
            .chain(derived)
            .collect()
    }

    /// How many of an array's first items have rules of their own.
    pub(super) fn leading_items(&self) -> usize {
        let derived = self.derived.iter().filter_map(|rule| match rule {
            Derived::Item(index, _) => Some(index + 1),
            _ => None,
        });
        self.parts.iter().map(|part| leading_items(part)).chain(derived).max().unwrap_or(0)
    }

    pub(super) fn required_keys(&self) -> impl Iterator<Item = &'a str> {
        let derived = self.derived.iter().filter_map(|rule| match rule {
            Derived::Has(key) => Some(*key),
            _ => None,
        });
        self.stated("required").flat_map(strings).chain(derived)
    }

    /// The keys and schemas under `properties` or `patternProperties`.
    pub(super) fn entries(&self, keyword: &str) -> impl Iterator<Item = (&'a String, &'a Value)> {
        self.stated(keyword).flat_map(entries)
    }

    pub(super) fn allows_type(&self, kind: &str) -> bool {
        self.parts.iter().all(|part| allows_type(part, kind))
    }
}

pub(super) fn allows_type(part: &Value, kind: &str) -> bool {
    let mut known = strings(&part["type"]).filter(|name| TYPES.contains(name)).peekable();
    known.peek().is_none()
        || known.any(|name| name == kind || (name == "number" && kind == "integer"))
}

/// The keywords for the least and the greatest count of something in a value of `kind`.
pub(super) fn counted(kind: &str) -> Option<[&'static str; 2]> {
    match kind {
        "string" => Some(["minLength", "maxLength"]),
        "array" => Some(["minItems", "maxItems"]),
        "object" => Some(["minProperties", "maxProperties"]),
        _ => None,
    }
}

pub(super) fn counts(part: &Value, kind: &str) -> RangeInclusive<usize> {
    let count = |end: usize| part[counted(kind)?[end]].as_f64().map(|count| count as usize);
    count(0).unwrap_or(0)..=count(1).unwrap_or(usize::MAX)
}

pub(super) fn overlap(a: RangeInclusive<usize>, b: RangeInclusive<usize>) -> RangeInclusive<usize> {
    *a.start().max(b.start())..=*a.end().min(b.end())
}

pub(super) fn item(part: &Value, index: usize) -> Option<&Value> {
    match &part["items"] {
        Value::Array(leading) => leading.get(index).or(part.get("additionalItems")),
        _ => part["prefixItems"].get(index).or(part.get("items")),
    }
}

pub(super) fn leading_items(part: &Value) -> usize {
    items(&part["items"]).len().max(items(&part["prefixItems"]).len())
}

/// The only values that a subschema allows, if it lists them.
pub(super) fn listed(part: &Value) -> Option<&[Value]> {
    part.get("const").map(std::slice::from_ref).or(part["enum"].as_array().map(Vec::as_slice))
}

/// The keys that bring other keys or a schema with them.
pub(super) fn dependencies(part: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let keywords = ["dependencies", "dependentRequired", "dependentSchemas"];
    keywords.into_iter().flat_map(|keyword| entries(&part[keyword]))
}

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

/// The strings of a list, or a lone one.
pub(super) fn strings(stated: &Value) -> impl Iterator<Item = &str> {
    items(stated).iter().chain([stated]).filter_map(Value::as_str)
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
