//! JSON files as people save them.

use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Reads and parses a JSON file. An error names the file.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&crate::text::read(path)?).with_context(|| {
        format!("{} is not the JSON expected; mend it or fetch it again", path.display())
    })
}

/// Whether a setting is left out or has the value `only`. Programs save 2 as 2.0, so those are equal.
pub fn is_unset_or(setting: &Value, only: &Value) -> bool {
    setting.is_null() || setting == only || setting.is_number() && setting.as_f64() == only.as_f64()
}
