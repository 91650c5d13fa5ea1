//! Where a model comes from: a folder, or a hub id and the files of it that we need.

mod partial;
mod pull;
mod remote;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use coli_checkpoint::Checkpoint;
use coli_hub::{Hub, ModelId};

pub(crate) use self::pull::{SUPPORT_FILES, cached, latest};
pub use self::pull::{pull, pull_dense_only};
pub(crate) use self::remote::{Remote, with_connections};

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

/// Opens a model's folder, which may hold a whole model or a dense-only download.
pub fn open(folder: &Path) -> Result<Checkpoint> {
    Checkpoint::open(folder)
}

/// Whether a folder has more of a model than its config.
pub fn has_weights(folder: &Path) -> bool {
    let mut entries = folder.read_dir().into_iter().flatten().flatten();
    coli_checkpoint::partial::is_in(folder)
        || entries.any(|entry| pull::is_shard(&entry.file_name().to_string_lossy()))
}

/// Opens a model without downloading it. Of a hub id that is not cached whole, only the config and
/// the headers are fetched, and reading a tensor fetches its byte range.
pub fn inspect(model: &str) -> Result<Checkpoint> {
    let id = match Source::parse(model)? {
        Source::Folder(folder) => return open(&folder),
        Source::Hub(id) => id,
    };
    let hub = Hub::from_env()?;
    let local =
        cached(&hub, &id).or_else(|| pull::cached_dense(&hub, &id).filter(|_| hub.is_offline()));
    match local {
        Some(folder) => open(&folder),
        None => Remote::new(latest(&hub, &id)?)?.open(),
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
