//! The container that `--quant` keeps in the state folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use coli_checkpoint::{Checkpoint, JOURNAL_FILE, MANIFEST_FILE};
use coli_models::{Blueprint, Quant};

use crate::conversion::Conversion;
use crate::output::Occupied;
use crate::recipe::{Recipe, holds_experts, rewrites_experts, tower_tensors};
use crate::source::conversions::COPIES_FOLDER;
use crate::source::{IMAGE_SETTINGS, Mmproj};

const SPACE_REMEDY: &str = "make room, or point --state-dir at a larger disk";

/// The container that `--quant` runs from. It is converted on first use, and repaired if it is
/// damaged.
///
/// If its manifest lists no experts, they stay in `source`: they are small enough already, or a
/// dense-only download lacks them. If nothing would shrink, this is the source's own path.
pub fn quantised(
    source: &Arc<Checkpoint>,
    blueprint: &Blueprint,
    quant: Quant,
    state_dir: &Path,
) -> Result<PathBuf> {
    let copy = QuantCopy::new(source, blueprint, quant, state_dir)?;
    let recipe = || Recipe::new(source, blueprint, quant, copy.has_experts);
    if recipe()?.changes_nothing() {
        tracing::info!("--quant {quant} would shrink nothing, so the model runs as it is stored");
        return Ok(source.location().to_owned());
    }
    if !copy.has_experts {
        tracing::info!(
            "--quant {quant} applies to the dense weights; the experts run as they are stored"
        );
    }
    let (own, folder) = (copy.own_folder()?, copy.folder()?);
    if copy.open(&folder).is_some_and(|container| copy.is_sound(container)) {
        return Ok(folder);
    }
    let convert_into = |folder: &Path| -> Result<()> {
        let recipe = recipe()?.fitted_to(folder, blueprint);
        let conversion = Conversion::new(source, None, &recipe)?;
        conversion.run(folder, SPACE_REMEDY).map(drop)
    };
    match convert_into(&folder) {
        Ok(()) => return Ok(folder),
        Err(error) if !error.is::<Occupied>() => return Err(error),
        // The name proves that the copy is of these weights, so its manifest must be damaged.
        Err(_) if folder == own => {
            for name in [MANIFEST_FILE, JOURNAL_FILE] {
                let _ = fs::remove_file(own.join(name));
            }
        }
        Err(_) => tracing::info!("{} is not a copy of these weights, and stays", folder.display()),
    }
    convert_into(&own)?;
    Ok(own)
}

/// The container that [`quantised`] has finished already, whether or not it is still sound.
pub fn existing(
    source: &Arc<Checkpoint>,
    blueprint: &Blueprint,
    quant: Quant,
    state_dir: &Path,
) -> Result<Option<PathBuf>> {
    let copy = QuantCopy::new(source, blueprint, quant, state_dir)?;
    // This spares the hashing of a model that has never been converted.
    if !copy.parent.exists() {
        return Ok(None);
    }
    Ok(Some(copy.folder()?).filter(|folder| copy.open(folder).is_some()))
}

struct QuantCopy<'a> {
    source: &'a Arc<Checkpoint>,
    family: &'a str,
    quant: Quant,
    has_experts: bool,
    parent: PathBuf,
}

impl<'a> QuantCopy<'a> {
    fn new(
        source: &'a Arc<Checkpoint>,
        blueprint: &'a Blueprint,
        quant: Quant,
        state_dir: &Path,
    ) -> Result<Self> {
        let has_experts = rewrites_experts(blueprint, quant) && holds_experts(source, blueprint)?;
        let (family, parent) = (&blueprint.family, state_dir.join(COPIES_FOLDER));
        Ok(Self { source, family, quant, has_experts, parent })
    }

    fn named(&self, fingerprint: &str) -> PathBuf {
        let part = if self.has_experts { "" } else { "-dense" };
        self.parent.join(format!("{}-{fingerprint}-{}{part}", self.family, self.quant))
    }

    fn own_folder(&self) -> Result<PathBuf> {
        Ok(self.named(&self.source.fingerprint()?))
    }

    /// A copy under the sampled fingerprint stays where it is, since workers may name that path.
    fn folder(&self) -> Result<PathBuf> {
        let own = self.own_folder()?;
        if own.exists() {
            return Ok(own);
        }
        let sampled = self.named(&self.source.sampled_fingerprint()?);
        Ok(if sampled.exists() { sampled } else { own })
    }

    /// The folder's container, if it is known to be made from the source.
    fn open(&self, folder: &Path) -> Option<Checkpoint> {
        let container = Checkpoint::open(folder).ok()?;
        let manifest = container.manifest()?;
        let source = manifest.checked_source.as_ref().unwrap_or(&manifest.source);
        (*source == self.source.fingerprint().ok()?).then_some(container)
    }

    /// Whether the source has a tower or its settings, and a copy that runs without it has not.
    fn lacks_for_images(&self, container: &Checkpoint) -> bool {
        let lacks = |name: &str| !container.folder().join(name).exists();
        let mut tower = tower_tensors(self.source).peekable();
        let is_given = |name: &&str| self.source.folder().join(name).exists();
        self.has_experts
            && match tower.peek() {
                Some(_) => {
                    tower.any(|name| container.tensor(name).is_none())
                        || IMAGE_SETTINGS.into_iter().filter(is_given).any(lacks)
                }
                None => Mmproj::of(self.source, None).is_some() && lacks(coli_gguf::MMPROJ_FILE),
            }
    }

    /// This reads the weights only if a file has been touched, or a read has met damage.
    fn is_sound(&self, container: Checkpoint) -> bool {
        let container = Arc::new(container);
        let experts = if self.has_experts { &container } else { self.source };
        if container.config() != self.source.config() || self.lacks_for_images(&container) {
            return false;
        }
        if container.is_known_sound() {
            return true;
        }
        let is_sound = container.manifest().is_some_and(|manifest| !manifest.tensors.is_empty())
            && Blueprint::with_experts(&container, experts, false).is_ok()
            && container.verify_all().is_empty();
        if is_sound {
            container.note_sound();
        }
        is_sound
    }
}
