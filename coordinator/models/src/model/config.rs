//! Reading a family's part of `config.json`, which may say anything.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Above every real size, and small enough that a product of two cannot overflow.
const MAX_SIZE: u64 = 1 << 20;
const MAX_COUNT: u64 = 1 << 16;

const REMEDY: &str = "restore the publisher's config.json";

/// Deserialises a config, once no size in it is absurd.
pub fn parse<T: DeserializeOwned>(config: &Value) -> Result<T> {
    check_sizes(config)?;
    T::deserialize(config)
        .with_context(|| format!("config.json does not describe this architecture; {REMEDY}"))
}

fn check_sizes(config: &Value) -> Result<()> {
    for (key, value) in config.as_object().into_iter().flatten() {
        let is_count = key.starts_with("num_") || key.starts_with("n_") || key.ends_with("_heads");
        let is_size =
            ["_size", "_dim", "_rank", "_window"].iter().any(|suffix| key.ends_with(suffix));
        let limit = if is_count { MAX_COUNT } else { MAX_SIZE };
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
