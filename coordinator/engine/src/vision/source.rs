//! Finding a model's tower and its image settings, or saying why it has none.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coli_checkpoint::Checkpoint;
use coli_checkpoint::gguf::Description;
use coli_device::Device;
use coli_image::Processor;
use coli_models::image_tokens::ImageTokens;
use coli_models::{Blueprint, Design, TOWER_PREFIX, Tower, has_tower};

const MODELS_THAT_SEE: &str = "Qwen3.6, Qwen3.8-Flash-Next, Qwen4 and GLM-5.3-Flash can";

/// All that is known of a tower before its weights are read.
pub struct Source {
    design: &'static Design,
    pub(super) checkpoint: Arc<Checkpoint>,
    /// This copy is never loaded.
    pub(crate) described: Tower,
    pub(super) processor: Processor,
    pub(super) tokens: ImageTokens,
}

impl Source {
    /// Looks in the model's `checkpoints`, of which the first has the dense weights.
    pub(crate) fn find(
        checkpoints: [&Arc<Checkpoint>; 2],
        blueprint: &Blueprint,
        most_tokens: Option<usize>,
    ) -> Result<Self> {
        let (config, shown) = (checkpoints[0].config(), checkpoints[1].location());
        let is_from_gguf = Description::of(config)?.is_some();
        let Some(design) = Design::of(&blueprint.family).filter(|_| has_tower(config)) else {
            bail!("this model cannot see images; {MODELS_THAT_SEE}");
        };
        let (checkpoint, processor) = match is_from_gguf {
            true => in_mmproj(checkpoints, most_tokens),
            false => in_own_files(checkpoints, most_tokens),
        }
        .context("this model cannot see images")?;
        let describe = || {
            let described = Tower::new(design, &checkpoint, blueprint.exact)?;
            let tokens = design.image_tokens(config, || token_id(shown, design.placeholder))?;
            let (width, hidden) = (described.width(), blueprint.dimensions.hidden);
            ensure!(
                width == hidden && (tokens.placeholder as usize) < blueprint.dimensions.vocab,
                "it is another model's, with rows of {width} values for embeddings of {hidden} and the placeholder {}; download this model's own",
                tokens.placeholder
            );
            ensure!(
                described.patch_side() == processor.patch_side(),
                "its patch_size differs from that of the image settings; download both again"
            );
            Ok((described, tokens))
        };
        let (described, tokens) = describe().with_context(|| {
            let file = checkpoint.location().display();
            format!("this model cannot see images, for a fault in the vision tower of {file}")
        })?;
        Ok(Self { design, checkpoint, described, processor, tokens })
    }

    pub(super) fn load(&self, device: &dyn Device, exact: bool) -> Result<Tower> {
        self.checkpoint.verify_tower()?;
        let tower = Tower::new(self.design, &self.checkpoint, exact)?;
        tower.load(&self.checkpoint, device).map(|()| tower)
    }
}

fn in_own_files(
    checkpoints: [&Arc<Checkpoint>; 2],
    most_tokens: Option<usize>,
) -> Result<(Arc<Checkpoint>, Processor)> {
    let folder = checkpoints[1].location().display();
    let has_tower = |checkpoint: &&Arc<Checkpoint>| {
        let mut own = checkpoint.tensors().filter(|(name, _)| name.starts_with(TOWER_PREFIX));
        own.next().is_some_and(|first| {
            [first].into_iter().chain(own).all(|(_, tensor)| checkpoint.holds(tensor.extent))
        })
    };
    let Some(checkpoint) = checkpoints.into_iter().find(has_tower) else {
        match checkpoints[1].manifest() {
            Some(_) => bail!(
                "the container {folder} was made without the vision tower; repeat the `coli convert` that made it, which adds only the tower"
            ),
            None => bail!(
                "{folder} lacks the vision tower's tensors ({TOWER_PREFIX}*); get the publisher's files with `coli pull`"
            ),
        }
    };
    let mut settings =
        checkpoints.into_iter().map(|own| Processor::open(own.folder(), most_tokens).transpose());
    let processor = settings.find_map(|found| found).with_context(|| {
        format!(
            "{folder} has no preprocessor_config.json or processor_config.json; repeat the `coli pull` or `coli convert` that made it, or copy the publisher's file there"
        )
    })?;
    Ok((Arc::clone(checkpoint), processor?))
}

fn in_mmproj(
    checkpoints: [&Arc<Checkpoint>; 2],
    most_tokens: Option<usize>,
) -> Result<(Arc<Checkpoint>, Processor)> {
    let file = checkpoints.into_iter().find_map(|own| coli_gguf::mmproj_beside(own.location()));
    let file = file.with_context(|| {
        let model = checkpoints[1].location().display();
        format!("there is no mmproj file beside {model}; repeat `coli pull`, or put the one from the same repository there")
    })?;
    let processor = Processor::open(&file, most_tokens)?.context("it has no image settings")?;
    Ok((Arc::new(Checkpoint::open_mmproj(&file)?), processor))
}

/// A token's id in the vocabulary of a GGUF, or of a container that was made from one.
fn token_id(model: &Path, spelling: &str) -> Result<u32> {
    let header =
        coli_gguf::keys_file(model)?.map(|file| coli_gguf::Header::open(&file)).transpose()?;
    let tokens = header.as_ref().and_then(|header| header.get("tokenizer.ggml.tokens"));
    let id = tokens.and_then(|all| all.items().position(|token| token.text() == Some(spelling)));
    let id = id.with_context(|| format!("the vocabulary lacks {spelling}; use another upload"))?;
    Ok(id as u32)
}
