//! Finding the containers on this machine: `--quant` copies, and those of `coli convert`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coli_checkpoint::{JOURNAL_FILE, MANIFEST_FILE, Manifest, TOWER_FILE, checksum};
use coli_gguf::MMPROJ_FILE;
use coli_host::json;
use coli_hub::{Hub, ModelId};
use coli_models::Quant;
use serde::{Deserialize, Serialize};

use super::cached::Download;
use super::files::{STAGING_FOLDER, SUPPORT_FILES};

/// The folder of `--quant` copies, in the state folder.
pub(crate) const COPIES_FOLDER: &str = "converted";
const NOTES_FOLDER: &str = "conversions";
const FINGERPRINT_DIGITS: usize = 32;
const SHOWN_DIGITS: usize = 8;

/// What the state folder remembers of a container.
#[derive(Serialize, Deserialize)]
struct Note {
    folder: PathBuf,
    /// The hub id that a `--quant` copy was made from, once that download has been removed.
    removed_source: Option<String>,
}

pub struct Conversion {
    pub name: String,
    pub folder: PathBuf,
}

/// Whether a conversion has been begun or finished in the folder.
pub fn is_in(folder: &Path) -> bool {
    [MANIFEST_FILE, JOURNAL_FILE].iter().any(|name| folder.join(name).is_file())
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn notes(state_dir: &Path) -> impl Iterator<Item = Note> + use<> {
    let paths = entries(&state_dir.join(NOTES_FOLDER)).into_iter();
    paths.filter_map(|path| json::read::<Note>(&path).ok()).filter(|note| is_in(&note.folder))
}

/// The `--quant` copies, each named after its folder with only the start of the fingerprint.
pub fn copies(state_dir: &Path) -> Vec<Conversion> {
    let shortened = |word: &str| {
        let start = word.get(..SHOWN_DIGITS).filter(|_| word.len() == FINGERPRINT_DIGITS);
        start.unwrap_or(word).to_owned()
    };
    let copy = |folder: PathBuf| {
        let words: Vec<_> = folder.file_name()?.to_str()?.split('-').map(shortened).collect();
        is_in(&folder).then(|| Conversion { name: words.join("-"), folder })
    };
    entries(&state_dir.join(COPIES_FOLDER)).into_iter().filter_map(copy).collect()
}

/// The `--quant` copies, and then the folders that `coli convert` wrote, which go by their paths.
pub(super) fn all(state_dir: &Path) -> Vec<Conversion> {
    let converted = notes(state_dir).filter(|note| note.removed_source.is_none());
    let by_path = |Note { folder, .. }| Conversion { name: folder.display().to_string(), folder };
    copies(state_dir).into_iter().chain(converted.map(by_path)).collect()
}

pub(super) fn find(state_dir: &Path, name: &str) -> Option<PathBuf> {
    copies(state_dir).into_iter().find(|copy| copy.name == name).map(|copy| copy.folder)
}

/// Records a container, and the removed download whose id it is to answer to with `--quant`.
pub fn remember(state_dir: &Path, folder: &Path, removed_source: Option<&ModelId>) -> Result<()> {
    let folder = coli_host::canonical(folder)?;
    let name = format!("{:016x}.json", checksum(folder.as_os_str().as_encoded_bytes()));
    let note = Note { folder, removed_source: removed_source.map(ModelId::to_string) };
    coli_host::write_atomic(&state_dir.join(NOTES_FOLDER).join(name), &serde_json::to_vec(&note)?)
}

/// The `--quant` copy of a download that has been removed, and not fetched again.
pub fn kept_copy(state_dir: &Path, hub: &Hub, id: &ModelId, quant: Quant) -> Option<PathBuf> {
    let is_meant = |removed: ModelId| {
        let is_tag = |tag: &str| removed.tag().is_some_and(|own| own.eq_ignore_ascii_case(tag));
        removed.with_tag(None) == id.with_tag(None) && id.tag().is_none_or(is_tag)
    };
    let is_it = |note: &Note| {
        note.removed_source.as_ref().is_some_and(|removed| removed.parse().is_ok_and(is_meant))
            && Manifest::read(&note.folder)
                .ok()
                .flatten()
                .is_some_and(|it| it.quant == quant.name())
    };
    let kept = notes(state_dir).find(is_it)?;
    Download::find(hub, id).is_none().then_some(kept.folder)
}

/// What a conversion wrote in `folder`, without anything that a user has put beside it.
pub fn own_files(folder: &Path) -> Vec<PathBuf> {
    let is_weights = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let stem = name.strip_suffix(".safetensors");
        name == STAGING_FOLDER || stem.is_some_and(|it| it == "dense" || it.starts_with("experts-"))
    };
    // The manifest goes last, so that a removal which is interrupted can be repeated.
    let small =
        SUPPORT_FILES.into_iter().chain([TOWER_FILE, MMPROJ_FILE, JOURNAL_FILE, MANIFEST_FILE]);
    let small = small.map(|name| folder.join(name)).filter(|path| path.exists());
    entries(folder).into_iter().filter(is_weights).chain(small).collect()
}
