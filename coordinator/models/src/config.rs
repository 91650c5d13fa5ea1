//! Reading a family's part of `config.json`, which may say anything.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use coli_kernels::Activation;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// This is above every real size, and small enough that a product of two cannot overflow.
pub const MAX_SIZE: u64 = 1 << 20;
const MAX_COUNT: u64 = 1 << 16;
pub const MAX_LAYERS: usize = 1024;

pub const REMEDY: &str = "restore the publisher's config.json";

/// The fields that every family has.
#[derive(Deserialize)]
pub struct BaseConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub max_position_embeddings: Option<usize>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

/// Deserialises a config, once no size in it is absurd.
pub fn parse<T: DeserializeOwned>(config: &Value) -> Result<T> {
    check_sizes(config)?;
    serde_path_to_error::deserialize(config)
        .with_context(|| format!("config.json does not describe this architecture; {REMEDY}"))
}

fn check_sizes(config: &Value) -> Result<()> {
    for (key, value) in config.as_object().into_iter().flatten() {
        let is_count = key.starts_with("num_") || key.starts_with("n_") || key.ends_with("_heads");
        let is_size =
            ["_size", "_dim", "_rank", "_window"].iter().any(|suffix| key.ends_with(suffix));
        let limit = if is_count { MAX_COUNT } else { MAX_SIZE };
        // This one counts the rows of a table on disk, and has a limit of its own.
        let is_size = is_size && key != "engram_vocab_size";
        let absurd = (is_count || is_size) && value.as_u64().is_some_and(|size| size > limit);
        ensure!(!absurd, "config.json sets {key} to {value}, above the limit of {limit}; {REMEDY}");
        check_sizes(value)?;
    }
    Ok(())
}

/// Refuses a zero in any of these fields, before something is divided by it.
pub fn positive(fields: &[(&str, usize)]) -> Result<()> {
    for (key, value) in fields {
        ensure!(*value > 0, "config.json sets {key} to 0; {REMEDY}");
    }
    Ok(())
}

/// Refuses a bound or a factor that is not a finite number above zero.
pub fn above_zero(key: &str, value: f32) -> Result<f32> {
    ensure!(value > 0.0 && value.is_finite(), "config.json sets {key} to {value}; {REMEDY}");
    Ok(value)
}

/// The language model's part of a config that may also describe vision and audio.
pub fn text_config(json: &Value) -> &Value {
    json.get("text_config").filter(|text| text.is_object()).unwrap_or(json)
}

/// The config with `defaults` for the keys that it leaves out or sets to null, where a family's are
/// not its relative's.
pub fn with_defaults(json: &Value, mut defaults: Value) -> Value {
    for (key, value) in json.as_object().into_iter().flatten().filter(|(_, it)| !it.is_null()) {
        defaults[key] = value.clone();
    }
    defaults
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
        coli_host::json::is_unset_or(found, &supported),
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
    Ok(Activation::ClampedSilu { limit: above_zero("swiglu_limit", limit.unwrap_or(10.0))? })
}

/// How many draft layers a config announces, under any of the names that publishers use.
pub fn draft_layers(json: &Value) -> Option<usize> {
    let keys = ["num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"];
    keys.iter().find_map(|&key| json[key].as_u64()).map(|count| count as usize)
}
