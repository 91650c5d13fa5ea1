//! Request bodies: bounded reading, and fields that say what is wrong with them.

use std::collections::HashMap;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::ApiError;

/// About four times the text of a million-token context.
const MAX_BYTES: usize = 16 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn read(body: Body) -> Result<Bytes, ApiError> {
    let too_large = || {
        let message =
            format!("the body is over {} MiB or was cut short; send less", MAX_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if body.size_hint().lower() > MAX_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(READ_TIMEOUT, axum::body::to_bytes(body, MAX_BYTES)).await {
        Ok(bytes) => bytes.map_err(|_| too_large()),
        Err(_) => Err(ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive within {READ_TIMEOUT:?}; send it again"),
        )),
    }
}

/// The top-level fields of a body. Each is parsed when it is asked for, so unknown ones cost
/// nothing and may hold anything.
pub struct Fields<'a>(HashMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, ApiError> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        serde_json::from_slice(bytes).map(Self).map_err(|error| {
            ApiError::invalid(format!("the body must be one JSON object, in UTF-8: {error}"))
        })
    }

    /// A null is the same as an absent field.
    pub fn get<T: DeserializeOwned>(&self, name: &'static str) -> Result<Option<T>, ApiError> {
        let Some(raw) = self.0.get(name) else { return Ok(None) };
        serde_json::from_str(raw.get()).map_err(|error| {
            // The position is within the field, so it would mislead.
            let error = error.to_string();
            fault(name, error.rsplit_once(" at line ").map_or(&*error, |(cause, _)| cause))
        })
    }

    pub fn require<T: DeserializeOwned>(&self, name: &'static str) -> Result<T, ApiError> {
        self.get(name)?.ok_or_else(|| fault(name, "this field is required"))
    }

    pub fn flag(&self, name: &'static str) -> Result<bool, ApiError> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    /// A count, which some clients write as `100.0`. A negative one is how they say "not set".
    pub fn count(&self, name: &'static str) -> Result<Option<usize>, ApiError> {
        match self.get::<f64>(name)? {
            Some(number) if number.fract() != 0.0 => Err(fault(name, "it must be a whole number")),
            number => Ok(number.filter(|&number| number >= 0.0).map(|number| number as usize)),
        }
    }

    /// Converts a field, which is null if absent. An error is given the field's name.
    pub fn convert<T>(
        &self,
        name: &'static str,
        convert: impl FnOnce(Value) -> anyhow::Result<T>,
    ) -> Result<T, ApiError> {
        convert(self.get(name)?.unwrap_or_default()).map_err(|error| fault(name, error))
    }

    /// Converts each item of an array. An error is given the item's place.
    pub fn list<T>(
        &self,
        name: &'static str,
        convert: impl Fn(Value) -> anyhow::Result<T>,
    ) -> Result<Vec<T>, ApiError> {
        let items = self.get::<Vec<Value>>(name)?.unwrap_or_default().into_iter().enumerate();
        let placed = |at, error| ApiError::invalid(format!("{name}[{at}]: {error:#}")).param(name);
        items.map(|(at, item)| convert(item).map_err(|error| placed(at, error))).collect()
    }
}

pub fn fault(name: &'static str, cause: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(format!("{name}: {cause:#}")).param(name)
}

/// A string that `object` must have.
pub fn string(object: &Value, key: &str) -> anyhow::Result<String> {
    optional_string(object, key).ok_or_else(|| anyhow::anyhow!("`{key}` must be a string"))
}

pub fn optional_string(object: &Value, key: &str) -> Option<String> {
    object[key].as_str().map(str::to_owned)
}

/// The texts of a message's content: null, a string, or an array of parts.
pub fn text_parts(content: &Value) -> anyhow::Result<Vec<String>> {
    match content {
        Value::Null => Ok(Vec::new()),
        Value::Array(parts) => parts.iter().map(text_part).collect(),
        part => Ok(vec![text_part(part)?]),
    }
}

pub fn text_part(part: &Value) -> anyhow::Result<String> {
    match (part, part["type"].as_str()) {
        (Value::String(text), _) => Ok(text.clone()),
        (Value::Object(_), None | Some("text" | "input_text" | "output_text")) => {
            string(part, "text")
        }
        (_, Some("refusal")) => string(part, "refusal"),
        (_, Some(kind)) => anyhow::bail!(
            "content of type {kind:?} is not supported; this server reads text only, so leave out \
             images, audio and files"
        ),
        (_, None) => anyhow::bail!("content must be a string or an array of text parts"),
    }
}
