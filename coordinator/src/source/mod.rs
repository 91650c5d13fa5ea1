//! Where a model comes from: a folder, or a hub id and the files of it that we need.

mod pull;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use coli_hub::{Hub, ModelId};

pub use self::pull::pull;

/// What the user named.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Folder(PathBuf),
    Hub(ModelId),
}

impl Source {
    /// An existing folder wins over a hub id of the same spelling.
    pub fn parse(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(Self::Folder(path.to_owned()));
        }
        if path.exists() {
            bail!("{model} is a file; name the folder that holds config.json and the safetensors");
        }
        match model.parse() {
            Ok(id) => Ok(Self::Hub(id)),
            Err(_) => bail!(
                "there is no folder {model:?}{}; name a model's folder, or a hub id such as owner/name",
                nearby_folders(path)
            ),
        }
    }
}

/// The folder that holds this model, after downloading whatever the cache lacks of a hub id.
pub fn resolve(model: &str) -> Result<PathBuf> {
    match Source::parse(model)? {
        Source::Folder(folder) => Ok(folder),
        Source::Hub(id) => pull::cached_or_pull(&Hub::from_env()?, &id),
    }
}

/// Names the models beside a mistyped folder.
fn nearby_folders(path: &Path) -> String {
    const SHOWN: usize = 4;
    let Some(entries) = path.parent().and_then(|parent| parent.read_dir().ok()) else {
        return String::new();
    };
    let folders = entries.flatten().map(|entry| entry.path());
    let models = folders.filter(|folder| folder.join("config.json").is_file());
    let names: Vec<_> = models.take(SHOWN).map(|folder| folder.display().to_string()).collect();
    if names.is_empty() { String::new() } else { format!(" (there is {})", names.join(", ")) }
}
