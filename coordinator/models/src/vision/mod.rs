//! Vision towers, which turn an image's patches into rows for the language model.
//!
//! A tower is declared apart from its model, so that it can be loaded late and dropped again, and a
//! fault in it never keeps the text from running.

mod encoding;
mod glm;
mod layers;
mod mmproj;
mod qwen;
#[cfg(test)]
mod tests;
mod tower;

use anyhow::{Context, Result};
use coli_checkpoint::gguf::Description;
use coli_device::ops::Sections;
use serde::Deserialize;
use serde_json::Value;

use crate::config::{REMEDY, text_config};
use crate::families;
use crate::image_tokens::ImageTokens;
use crate::scope::Scope;
use layers::Layers;

pub use encoding::Encoding;
pub use tower::Tower;

/// The start of the publishers' names for a tower's tensors.
pub const TOWER_PREFIX: &str = "model.visual.";

/// One kind of tower, and how it joins its language model.
pub struct Design {
    /// The `model_type`s that have it.
    families: &'static [&'static str],
    /// Declares it from a `vision_config`.
    declare: fn(&Value, &Scope) -> Result<Layers>,
    /// What llama.cpp calls it.
    projectors: &'static [&'static str],
    /// The placeholder's spelling in the vocabulary.
    pub placeholder: &'static str,
    /// M-RoPE's sections, unless the config has its own.
    sections: Option<Sections>,
}

impl Design {
    pub fn of(family: &str) -> Option<&'static Self> {
        [&qwen::DESIGN, &glm::DESIGN].into_iter().find(|design| design.families.contains(&family))
    }

    /// What the language model of this config does with images. Few GGUFs say which token is
    /// the placeholder, so `find` looks for that in the vocabulary.
    pub fn image_tokens(
        &self,
        config: &Value,
        find: impl FnOnce() -> Result<u32>,
    ) -> Result<ImageTokens> {
        let (placeholder, stated) = match Description::of(config)? {
            Some(file) => {
                let stated =
                    file.keys.get("ple.image_token_id").and_then(|id| u32::deserialize(id).ok());
                (stated.map_or_else(find, Ok)?, file.keys.get("rope.dimension_sections").cloned())
            }
            None => {
                let placeholder = u32::deserialize(&config["image_token_id"])
                    .with_context(|| format!("config.json lacks an image_token_id; {REMEDY}"))?;
                let stated = ["rope_parameters", "rope_scaling"]
                    .into_iter()
                    .find_map(|key| text_config(config)[key].get("mrope_section"));
                (placeholder, stated.cloned())
            }
        };
        let sections = self.sections.map(|default| {
            let Some(list) = stated else { return Ok(default) };
            let sizes = Vec::<usize>::deserialize(&list).unwrap_or_default();
            let three = sizes.first_chunk().copied().map(Sections);
            three.with_context(|| format!("M-RoPE's sections cannot be {list}; {REMEDY}"))
        });
        Ok(ImageTokens { placeholder, sections: sections.transpose()? })
    }
}

/// Whether a checkpoint's config describes a tower of a kind that can be run. That of a GGUF only
/// tells whether the family has one.
pub fn has_tower(config: &Value) -> bool {
    let can_see = |config: &Value| config["model_type"].as_str().and_then(Design::of).is_some();
    match Description::of(config) {
        Ok(Some(file)) => families::gguf::adapt(file).is_ok_and(|own| can_see(&own.config)),
        _ => can_see(config) && config["vision_config"].is_object(),
    }
}
