//! Checks on the parts of `config.json` that several families have.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use coli_kernels::Activation;
use serde_json::Value;

const REMEDY: &str = "restore the publisher's config.json";

/// The language model's part of a config that may also describe vision and audio.
pub fn text_config(json: &Value) -> &Value {
    json.get("text_config").filter(|text| text.is_object()).unwrap_or(json)
}

/// Refuses a number that would be divided by, looped over or multiplied out of all bounds.
pub fn within(key: &str, value: usize, range: RangeInclusive<usize>) -> Result<usize> {
    let (least, most) = (range.start(), range.end());
    ensure!(
        range.contains(&value),
        "config.json sets {key} to {value}, outside {least} to {most}; {REMEDY}"
    );
    Ok(value)
}

/// Refuses a switch that is set to anything but the one value that is implemented.
pub fn only(json: &Value, key: &str, supported: impl Into<Value>) -> Result<()> {
    let (found, supported) = (&json[key], supported.into());
    ensure!(
        found.is_null() || *found == supported,
        "config.json sets {key} to {found}; this family supports only {supported}"
    );
    Ok(())
}

/// One layer's entry in a list, which may go on past the last layer.
pub fn of_layer<T: Copy>(key: &str, list: &[T], layer: usize) -> Result<T> {
    let entry = list.get(layer).copied();
    entry.with_context(|| format!("config.json's {key} has no entry for layer {layer}; {REMEDY}"))
}

/// The activation of a family with a `swiglu_limit`.
pub fn clamped_silu(limit: Option<f32>) -> Result<Activation> {
    let limit = limit.unwrap_or(10.0);
    ensure!(limit > 0.0 && limit.is_finite(), "config.json sets swiglu_limit to {limit}; {REMEDY}");
    Ok(Activation::ClampedSilu { limit })
}
