//! Which of a repository's files make up the model.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coli_checkpoint::{CONFIG_FILE, INDEX_FILE, MANIFEST_FILE, choose_shards};
use coli_gguf::{KEYS_FILE, names};
use coli_hub::Repo;

const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(crate) const IMAGE_SETTINGS: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
/// A download runs without these files, so one that lacks them still counts as whole.
pub(super) const OPTIONAL_FILES: [&str; 3] = [TOOL_TEMPLATE, IMAGE_SETTINGS[0], IMAGE_SETTINGS[1]];

/// Where the shards of a hub model wait for their turn, in a conversion's folder.
pub(crate) const STAGING_FOLDER: &str = "coli-shards";

/// What the engine and the text layer read beside the weights, where a model has them.
pub(crate) const SUPPORT_FILES: [&str; 15] = [
    CONFIG_FILE,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    "tiktoken.model",
    "qwen.tiktoken",
    "encoding/encoding_dsv4.py",
    "encoding/encoding.py",
    KEYS_FILE,
    IMAGE_SETTINGS[0],
    IMAGE_SETTINGS[1],
];

/// Every file but the shards that a download may hold.
pub(super) fn small_files() -> impl Iterator<Item = &'static str> {
    SUPPORT_FILES.into_iter().chain([INDEX_FILE, MANIFEST_FILE])
}

/// Whether a file may hold the model's weights. Subfolders hold other exports of the same ones.
pub(super) fn is_shard(name: &str) -> bool {
    name.ends_with(".safetensors") && !name.contains('/') && !name.starts_with('.')
}

/// The safetensors files in a folder, without any dangling link.
pub(super) fn shards_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| is_shard(name) && folder.join(name).is_file()).collect()
}

pub(super) fn has_safetensors(repo: &Repo) -> bool {
    repo.has(CONFIG_FILE) && repo.files().any(is_shard)
}

/// The files of the GGUF that the repository's id means, unless it means the safetensors.
pub(super) fn gguf_parts(repo: &Repo) -> Result<Option<Vec<String>>> {
    let (id, models) = (repo.pinned_id(), names::models(repo.files()));
    if id.tag().is_none() && has_safetensors(repo) {
        return Ok(None);
    }
    ensure!(
        id.tag().is_some() || !models.is_empty(),
        "{} has neither {CONFIG_FILE} with safetensors weights nor a GGUF; name the publisher's \
         own repository",
        id.repo()
    );
    let model = names::choose(&models, id.tag());
    let parts = names::parts(model.with_context(|| format!("cannot use {}", id.repo()))?);
    for part in &parts {
        ensure!(repo.has(part), "{} lacks {part}; use another upload", id.repo());
    }
    Ok(Some(parts))
}

/// The shards that a whole copy would open. An index can run to 60 MB, so it is read only if the
/// names leave a doubt.
pub(super) fn shard_names(repo: &Repo) -> Result<Vec<String>> {
    let files: Vec<_> = repo.files().collect();
    let shards: Vec<_> = repo.files().filter(|name| is_shard(name)).map(String::from).collect();
    let needs_index = repo.has(INDEX_FILE) && !is_full_set(&shards);
    let index = needs_index.then(|| read_text(repo, INDEX_FILE)).transpose()?;
    let chosen = choose_shards(&files, index.as_deref())?;
    Ok(chosen.into_iter().filter(|name| repo.has(name)).collect())
}

/// Whether these are one unsharded file, or as many files as each `-of-N` says.
pub(super) fn is_full_set(names: &[String]) -> bool {
    let total = |name: &str| name.strip_suffix(".safetensors")?.rsplit_once("-of-")?.1.parse().ok();
    names == ["model.safetensors"]
        || (!names.is_empty() && names.iter().all(|name| total(name) == Some(names.len())))
}

pub(super) fn read_text(repo: &Repo, name: &str) -> Result<String> {
    let bytes = repo.read(name)?;
    Ok(coli_host::text::decode(&bytes).with_context(|| format!("cannot read {name}"))?.into_owned())
}
