//! JSON files as people save them.

use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

/// Reads and parses a JSON file. An error names the file.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&crate::text::read(path)?).with_context(|| {
        format!("{} is not the JSON expected; mend it or fetch it again", path.display())
    })
}
