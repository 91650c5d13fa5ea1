//! Which of a folder's or a repository's files hold the model's weights.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

pub const INDEX_FILE: &str = "model.safetensors.index.json";
const UNSHARDED_FILE: &str = "model.safetensors";
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// The shards of a model with these `files` and this text of an [`INDEX_FILE`]. The index may
/// name shards that are not among the files.
pub fn choose_shards(files: &[&str], index: Option<&str>) -> Result<BTreeSet<String>> {
    let is_adapter =
        |name: &str| name.starts_with("adapter_model.") || name.starts_with("adapters.");
    // Subfolders hold other exports, and macOS leaves a hidden `._` twin of files on foreign drives.
    let is_shard = |name: &str| {
        name.ends_with(".safetensors") && !name.starts_with('.') && !name.contains('/')
    };
    if let Some(adapter) = files.iter().find(|name| is_adapter(name)) {
        // With its config, `transformers` applies the adapter. Nothing says whether the weights
        // include it already, and a wrong guess would answer as the base model.
        ensure!(
            !files.contains(&ADAPTER_CONFIG),
            "{adapter} is a LoRA adapter, which coli does not apply; merge it into the base model \
             (PEFT's merge_and_unload), or remove {ADAPTER_CONFIG} to run the weights beside it as \
             they are"
        );
        tracing::warn!("{adapter} is an adapter without its {ADAPTER_CONFIG}, and is not applied");
    }
    let present = files.iter().filter(|name| is_shard(name) && !is_adapter(name));
    let present: BTreeSet<_> = present.map(|&name| name.to_owned()).collect();
    let Some(index) = index else { return Ok(present) };
    let indexed = indexed_shards(index)
        .with_context(|| format!("{INDEX_FILE} is damaged; fetch it again"))?;
    if !present.is_empty() && !files.iter().any(|&name| indexed.contains(name)) {
        tracing::warn!(
            "none of the shards that {INDEX_FILE} names is there, so the .safetensors files beside \
             it are used"
        );
        return Ok(present);
    }
    if present.contains(UNSHARDED_FILE) && !indexed.contains(UNSHARDED_FILE) {
        tracing::warn!(
            "the shards that {INDEX_FILE} names are used, and {UNSHARDED_FILE} is not; to run that \
             file, move them away"
        );
    }
    Ok(indexed)
}

/// The files that an index names.
fn indexed_shards(index: &str) -> Result<BTreeSet<String>> {
    // An index can have half a million names, so they are borrowed from the text.
    #[derive(Deserialize, PartialEq, Eq, Hash)]
    struct Name<'a>(#[serde(borrow)] Cow<'a, str>);
    #[derive(Deserialize)]
    struct Index<'a> {
        #[serde(borrow)]
        weight_map: HashMap<Name<'a>, Name<'a>>,
    }
    let index: Index = serde_json::from_str(index)?;
    let names: BTreeSet<&str> = index.weight_map.values().map(|name| &*name.0).collect();
    for name in &names {
        ensure!(
            Path::new(name).file_name().is_some_and(|file| file == *name),
            "{name:?} is no plain file name"
        );
    }
    Ok(names.into_iter().map(str::to_owned).collect())
}
