//! Where a model comes from: a folder, or a hub id and the files of it that coli needs.

mod cached;
mod dense_only;
mod files;
mod indexer;
mod pull;
mod remote;
mod verify;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use coli_checkpoint::{CONFIG_FILE, Checkpoint, partial};
use coli_hub::{AccessDenied, Hub, ModelId, Repo};

use self::cached::Download;
pub use self::cached::cached_folder;
pub(crate) use self::files::SUPPORT_FILES;
pub use self::indexer::with_indexer;
pub use self::pull::{pull, pull_dense_only};
pub(crate) use self::remote::{Remote, with_connections};
pub use self::verify::{Verdict, verify_download};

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
    let id = match Source::parse(model)? {
        Source::Folder(folder) => return Ok(folder),
        Source::Hub(id) => id,
    };
    let hub = Hub::from_env()?;
    match Download::find(&hub, &id) {
        Some(download) if download.is_whole => Ok(download.folder),
        Some(download) => {
            tracing::info!("only the dense part of {id} is here; `coli pull` fetches its experts");
            Ok(download.folder)
        }
        None => pull::download_missing(latest(&hub, &id)?),
    }
}

/// Whether a folder has more of a model than its config.
pub fn has_weights(folder: &Path) -> bool {
    partial::is_in(folder) || !files::shards_in(folder).is_empty()
}

/// Opens a model without downloading it. Of a hub id that is not cached whole, only the config and
/// the headers are fetched, and reading a tensor fetches its byte range.
pub fn inspect(model: &str) -> Result<Checkpoint> {
    let id = match Source::parse(model)? {
        Source::Folder(folder) => return Checkpoint::open(&folder),
        Source::Hub(id) => id,
    };
    let hub = Hub::from_env()?;
    let repo = match Download::find(&hub, &id) {
        Some(download) if download.is_whole || hub.is_offline() => {
            return Checkpoint::open(&download.folder);
        }
        // The experts must be of the commit whose dense part is here.
        Some(Download { commit, .. }) => {
            hub.cached(&id, &commit).map_or_else(|| latest(&hub, &id.at(&commit)), Ok)?
        }
        None => latest(&hub, &id)?,
    };
    Remote::new(repo)?.open()
}

/// The snapshot folder, if the cache has the whole model. This never uses the network.
pub(crate) fn cached(hub: &Hub, id: &ModelId) -> Option<PathBuf> {
    Download::find(hub, id).filter(|download| download.is_whole).map(|download| download.folder)
}

/// The hub's latest commit of a model.
pub(crate) fn latest(hub: &Hub, id: &ModelId) -> Result<Repo> {
    let repo = hub.latest(id).map_err(|error| {
        if error.is::<AccessDenied>() {
            return error;
        }
        // `models/granite` is as likely a mistyped folder as a hub id, so this speaks of both.
        let nearby = nearby_folders(Path::new(id.repo()));
        error.context(format!("there is no folder {id}{nearby}, so it was taken for a hub id"))
    })?;
    ensure!(
        repo.has(CONFIG_FILE) && repo.files().any(files::is_shard),
        "{id} lacks {CONFIG_FILE} or safetensors weights; name the publisher's own repository, \
         not a GGUF or other export"
    );
    Ok(repo)
}

/// Names the models beside a mistyped folder.
fn nearby_folders(path: &Path) -> String {
    const SHOWN: usize = 4;
    let Some(entries) = path.parent().and_then(|parent| parent.read_dir().ok()) else {
        return String::new();
    };
    let folders = entries.flatten().map(|entry| entry.path());
    let models = folders.filter(|folder| folder.join(CONFIG_FILE).is_file());
    let names: Vec<_> = models.take(SHOWN).map(|folder| folder.display().to_string()).collect();
    if names.is_empty() { String::new() } else { format!(" (there is {})", names.join(", ")) }
}
