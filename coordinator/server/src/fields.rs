//! The fields of a JSON body, with errors that name the one at fault.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::ApiError;

/// The top-level fields of a body. Each is parsed when it is asked for, so unknown ones cost
/// nothing and may hold anything.
pub struct Fields<'a>(HashMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub fn parse(bytes: &'a mut [u8]) -> Result<Self, ApiError> {
        replace_lone_surrogates(bytes);
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        serde_json::from_slice(bytes).map(Self).map_err(|error| {
            ApiError::invalid(format!("the body must be one JSON object, in UTF-8: {error}"))
        })
    }

    /// These fields, with the members of the object `name` over them.
    pub fn with_members_of(&self, name: &'static str) -> Result<Self, ApiError> {
        let members: HashMap<String, &RawValue> = self.get(name)?.unwrap_or_default();
        let mut fields = self.0.clone();
        fields.extend(members.into_iter().filter(|(_, raw)| raw.get() != "null"));
        Ok(Self(fields))
    }

    /// The first of a field's `names` that the body has, or else the first of them.
    pub fn spelling(&self, names: &[&'static str]) -> &'static str {
        let is_given = |name: &&&str| self.0.get(**name).is_some_and(|raw| raw.get() != "null");
        names.iter().find(is_given).unwrap_or(&names[0])
    }

    /// A null is the same as an absent field.
    pub fn get<T: Deserialize<'a>>(&self, name: &'static str) -> Result<Option<T>, ApiError> {
        let Some(raw) = self.0.get(name) else { return Ok(None) };
        parse(raw).map_err(|cause| fault(name, cause))
    }

    /// A field of any type, which is null if absent.
    pub fn value(&self, name: &'static str) -> Result<Value, ApiError> {
        Ok(self.get(name)?.unwrap_or_default())
    }

    pub fn flag(&self, name: &'static str) -> Result<bool, ApiError> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    pub fn count(&self, name: &'static str) -> Result<Option<usize>, ApiError> {
        self.convert(name, |value| count(&value))
    }

    /// Converts a field, which is null if absent. An error is given the field's name.
    pub fn convert<T>(
        &self,
        name: &'static str,
        convert: impl FnOnce(Value) -> anyhow::Result<T>,
    ) -> Result<T, ApiError> {
        convert(self.value(name)?).map_err(|error| fault(name, error))
    }

    pub fn has_items(&self, name: &'static str) -> Result<bool, ApiError> {
        Ok(self.get::<Vec<IgnoredAny>>(name)?.is_some_and(|items| !items.is_empty()))
    }

    /// Converts each item of an array, parsing one at a time. An error is given the item's place.
    pub fn list<T>(
        &self,
        name: &'static str,
        convert: impl Fn(Value) -> anyhow::Result<T>,
    ) -> Result<Vec<T>, ApiError> {
        self.list_to_last(name, |item, _| convert(item))
    }

    /// As [`Self::list`], telling `convert` whether an item is the last.
    pub fn list_to_last<T>(
        &self,
        name: &'static str,
        convert: impl Fn(Value, bool) -> anyhow::Result<T>,
    ) -> Result<Vec<T>, ApiError> {
        let items = self.get::<Vec<&RawValue>>(name)?.unwrap_or_default();
        let placed = |(at, item)| {
            let converted = parse(item).and_then(|item| convert(item, at + 1 == items.len()));
            converted.map_err(|e| ApiError::invalid(format!("{name}[{at}]: {e:#}")).param(name))
        };
        items.iter().copied().enumerate().map(placed).collect()
    }
}

fn parse<'a, T: Deserialize<'a>>(raw: &'a RawValue) -> anyhow::Result<T> {
    serde_json::from_str(raw.get()).map_err(|error| {
        // The position is within the field, so it would mislead.
        let error = error.to_string();
        anyhow::anyhow!("{}", error.rsplit_once(" at line ").map_or(&*error, |(cause, _)| cause))
    })
}

pub fn fault(name: &'static str, cause: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(format!("{name}: {cause:#}")).param(name)
}

/// A count, which some clients write as `100.0`. A negative one is how they say "not set".
pub fn count(value: &Value) -> anyhow::Result<Option<usize>> {
    match value.as_f64() {
        Some(number) if number.fract() == 0.0 => Ok((number >= 0.0).then_some(number as usize)),
        _ if value.is_null() => Ok(None),
        _ => anyhow::bail!("it must be a whole number"),
    }
}

/// Rewrites each `\u` escape of half a surrogate pair as U+FFFD. JavaScript leaves one wherever it
/// cuts a string inside an emoji, and the client then sends it again with every turn.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    const ESCAPE: usize = r"\u0000".len();
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + ESCAPE)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while at < json.len() {
        if json[at] != b'\\' {
            at += 1;
            continue;
        }
        at += match (unit(json, at), unit(json, at + ESCAPE)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => 2 * ESCAPE,
            (Some(0xd800..=0xdfff), _) => {
                json[at..at + ESCAPE].copy_from_slice(br"\ufffd");
                ESCAPE
            }
            // The escaped character may itself be a backslash.
            _ => 2,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unpaired_surrogates_are_replaced() {
        let mut body =
            br#"{"\udc00": 1, "a": "\ud83c \ud83c\ud83c\udf89\udf89 \\ud83c \uD83C"}"#.to_vec();
        let text: Option<String> = Fields::parse(&mut body).unwrap().get("a").unwrap();
        assert_eq!(text.unwrap(), "\u{fffd} \u{fffd}🎉\u{fffd} \\ud83c \u{fffd}");
    }
}
