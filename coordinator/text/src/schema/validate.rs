//! Tells whether a value fits a schema, by the keywords that grammars enforce.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::strings::format_pattern;
use super::{Schema, Variant, type_name};

/// `not` can lead back to its own schema, so the depth needs a limit of its own.
const MAX_DEPTH: usize = 64;

impl<'a> Schema<'a> {
    /// Whether `value` fits all of `schemas`.
    pub fn fits(&self, schemas: &[&'a Value], value: &Value) -> Result<bool> {
        self.fits_at(schemas, value, 0)
    }

    fn fits_at(&self, schemas: &[&'a Value], value: &Value, depth: usize) -> Result<bool> {
        ensure!(depth < MAX_DEPTH, "a value is nested more than {MAX_DEPTH} deep");
        for branch in self.branches(schemas)? {
            if self.fits_branch(&branch, value, depth + 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn fits_branch(
        &self,
        branch: &Variant<'a>,
        value: &Value,
        depth: usize,
    ) -> Result<bool> {
        self.spend(branch.parts.len() + value.as_str().map_or(0, str::len) / 16)?;
        let whole = value.as_f64().is_some_and(|number| number.fract() == 0.0);
        let mut fits = branch.allows_type(if whole { "integer" } else { type_name(value) })
            && branch.stated("const").all(|constant| same(constant, value));
        for list in branch.stated("enum").filter_map(Value::as_array) {
            // Searching a list for each of its own entries would take quadratic time.
            if !list.as_ptr_range().contains(&std::ptr::from_ref(value)) {
                self.spend(list.len() / 16)?;
                fits &= list.iter().any(|entry| same(entry, value));
            }
        }
        for forbidden in branch.stated("not") {
            fits = fits && !self.fits_at(&[forbidden], value, depth)?;
        }
        match value {
            Value::Number(number) => fits &= number.as_f64().is_some_and(|x| in_range(branch, x)),
            Value::String(text) => {
                fits &= branch.count_range("Length").contains(&text.chars().count());
                let stated = |keyword| branch.stated(keyword).filter_map(Value::as_str);
                let formats = stated("format").filter_map(format_pattern);
                for pattern in stated("pattern").map(str::to_owned).chain(formats) {
                    fits = fits && self.finds(&pattern, text)? != Some(false);
                }
            }
            Value::Array(entries) => {
                fits &= branch.count_range("Items").contains(&entries.len());
                for (index, entry) in entries.iter().enumerate() {
                    fits = fits && self.fits_at(&branch.item(index), entry, depth)?;
                }
            }
            Value::Object(map) => {
                fits &= self.has_keys(branch, map.len(), |key| map.contains_key(key));
                for (key, entry) in map {
                    fits = fits && self.fits_at(&self.property(branch, key)?, entry, depth)?;
                }
            }
            Value::Null | Value::Bool(_) => {}
        }
        Ok(fits)
    }

    /// Whether an object with `count` keys has those that `object` requires.
    pub fn has_keys(&self, object: &Variant, count: usize, has: impl Fn(&str) -> bool) -> bool {
        object.count_range("Properties").contains(&count) && object.required_keys().all(has)
    }
}

/// JSON Schema takes 1 and 1.0 for one value.
fn same(a: &Value, b: &Value) -> bool {
    a == b || (a.is_number() && a.as_f64() == b.as_f64())
}

fn in_range(branch: &Variant, number: f64) -> bool {
    let bounds = |keyword| branch.stated(keyword).filter_map(Value::as_f64);
    bounds("minimum").all(|bound| number >= bound)
        && bounds("maximum").all(|bound| number <= bound)
        && bounds("exclusiveMinimum").all(|bound| number > bound)
        && bounds("exclusiveMaximum").all(|bound| number < bound)
        && bounds("multipleOf").map(|step| number / step).all(|n| (n - n.round()).abs() < 1e-9)
}
