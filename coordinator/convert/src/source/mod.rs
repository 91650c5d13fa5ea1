//! Where a model comes from: a path, a name on this machine, or a hub id and the files of it that
//! coli needs.

mod apps;
mod cached;
pub mod conversions;
mod dense_only;
mod files;
mod indexer;
pub mod library;
mod mmproj;
mod pull;
mod remote;
mod short_names;
mod verify;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use coli_checkpoint::{CONFIG_FILE, Checkpoint, partial};
use coli_hub::{AccessDenied, Hub, ModelId, Repo};
use coli_models::Quant;

use self::cached::Download;
pub use self::cached::cached_folder;
pub(crate) use self::files::{IMAGE_SETTINGS, STAGING_FOLDER, SUPPORT_FILES};
pub use self::indexer::with_indexer;
pub(crate) use self::mmproj::Mmproj;
pub use self::pull::{pull, pull_dense_only};
pub use self::remote::{Approve, Pending};
pub(crate) use self::remote::{Remote, with_connections};
pub use self::verify::{Verdict, verify_download};

/// What the user named.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A folder or a GGUF file.
    Local(PathBuf),
    Hub(ModelId),
}

impl Source {
    /// An existing path wins over any other name of the same spelling.
    pub fn parse(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() || coli_gguf::is_gguf(path) {
            return Ok(Self::Local(path.to_owned()));
        }
        if path.exists() {
            bail!(
                "{model} is a file but no GGUF; name the folder that holds config.json and the safetensors"
            );
        }
        if let Some(named) = Self::by_name(model) {
            return named;
        }
        // Ollama's users and the hub's own pages write an id in this way.
        match model.strip_prefix("hf.co/").unwrap_or(model).parse() {
            Ok(id) => Ok(Self::Hub(id)),
            Err(_) if coli_gguf::names::has_extension(model) => {
                bail!("there is no file {model:?}; `coli list` shows the models on this machine")
            }
            Err(_) => bail!(
                "there is no folder {model:?}{}; name a model's folder, a GGUF file, a hub id such as owner/name, or a model from `coli list`",
                nearby_folders(path)
            ),
        }
    }

    /// What a short name, or a name from [`library::list`] that is no path or hub id, stands for.
    pub fn by_name(name: &str) -> Option<Result<Self>> {
        if let Some(id) = short_names::expand(name) {
            return Some(id.parse().map(Self::Hub));
        }
        let converted = || conversions::find(coli_checkpoint::state_dir()?, name).map(Ok);
        Some(converted().or_else(|| apps::find(name))?.map(Self::Local))
    }
}

/// The folder or file that holds this model, after downloading whatever the cache lacks of a hub id.
pub fn resolve(model: &str, approve: Approve) -> Result<PathBuf> {
    let id = match Source::parse(model)? {
        Source::Local(path) => return Ok(path),
        Source::Hub(id) => id,
    };
    let hub = Hub::from_env()?;
    match Download::find(&hub, &id) {
        Some(download) if download.is_whole => Ok(download.folder),
        Some(download) => {
            tracing::info!("only the dense part of {id} is here; `coli pull` fetches its experts");
            Ok(download.folder)
        }
        None => pull::download_missing(latest(&hub, &id)?, approve),
    }
}

/// What this machine has yet to fetch or make before a model runs.
pub struct Lacking {
    /// The folder that it would be downloaded to.
    pub download: Option<PathBuf>,
    /// Whether `--quant` would write a copy.
    pub copy: bool,
}

/// This uses no network and hashes nothing, so any copy of the `family` passes for a local model's.
pub fn lacking(
    model: &str,
    family: &str,
    quant: Option<Quant>,
    state_dir: &Path,
) -> Result<Lacking> {
    let hub = Hub::from_env()?;
    let download = match Source::parse(model)? {
        Source::Hub(id) if cached(&hub, &id).is_none() => {
            if quant.and_then(|quant| conversions::kept_copy(state_dir, &hub, &id, quant)).is_some()
            {
                return Ok(Lacking { download: None, copy: false });
            }
            Some(hub.cache(&id).folder().to_owned())
        }
        _ => None,
    };
    let has_copy = |quant: Quant| {
        let is_alike = |name: &str| name.split('-').step_by(2).eq([family, quant.name()]);
        conversions::copies(state_dir).iter().any(|copy| is_alike(&copy.name))
    };
    let copy = quant.is_some_and(|quant| download.is_some() || !has_copy(quant));
    Ok(Lacking { download, copy })
}

/// Whether a folder has more of a model than its config.
pub fn has_weights(folder: &Path) -> bool {
    partial::is_in(folder)
        || !files::shards_in(folder).is_empty()
        || !coli_gguf::names::models(coli_gguf::files_under(folder, 0)).is_empty()
}

/// Opens a model without downloading it. Of a hub id that is not cached whole, only the config and
/// the headers are fetched, and reading a tensor fetches its byte range.
pub fn inspect(model: &str) -> Result<Checkpoint> {
    let id = match Source::parse(model)? {
        Source::Local(path) => return Checkpoint::open(&path),
        Source::Hub(id) => id,
    };
    let hub = Hub::from_env()?;
    let repo = match Download::find(&hub, &id) {
        Some(download) if download.is_whole || hub.is_offline() => {
            return Checkpoint::open(&download.folder);
        }
        // The experts must be of the commit whose dense part is here.
        Some(Download { commit, folder, .. }) => {
            // Its index has the tag of a GGUF, which `id` may lack.
            let pulled: ModelId = partial::Index::read(&folder)?.model.parse()?;
            let id = id.with_tag(pulled.tag());
            hub.cached(&id, &commit).map_or_else(|| latest(&hub, &id.at(&commit)), Ok)?
        }
        None => latest(&hub, &id)?,
    };
    Remote::new(repo)?.open()
}

/// The snapshot folder or the GGUF, if the cache has the whole model. This never uses the network.
pub(crate) fn cached(hub: &Hub, id: &ModelId) -> Option<PathBuf> {
    Download::find(hub, id).filter(|download| download.is_whole).map(|download| download.folder)
}

/// The hub's latest commit of a model.
pub(crate) fn latest(hub: &Hub, id: &ModelId) -> Result<Repo> {
    hub.latest(id).map_err(|error| {
        if error.is::<AccessDenied>() {
            return error;
        }
        // `models/granite` is as likely a mistyped folder as a hub id, so this speaks of both.
        let nearby = nearby_folders(Path::new(id.repo()));
        error.context(format!("there is no folder {id}{nearby}, so it was taken for a hub id"))
    })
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
