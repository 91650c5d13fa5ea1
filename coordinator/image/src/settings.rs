//! A model's processor settings, from its JSON files or from the keys of an `mmproj` file.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::size::{Fit, MERGE, Rule};

/// A still image fills both frames of a patch.
pub(crate) const FRAMES: usize = 2;
/// Pillow's number for the bicubic filter.
const BICUBIC: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Settings {
    pub rule: Rule,
    pub patch_side: usize,
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

impl Settings {
    /// The settings in a model's folder or in an `mmproj` file, if it has any.
    pub fn find(model: &Path) -> Result<Option<Self>> {
        let parse = |file: &Path, fields: Result<Value>| {
            let settings = fields.and_then(|fields| Self::parse(&fields));
            settings.map(Some).with_context(|| {
                format!("cannot use the image settings in {}; fetch the file again", file.display())
            })
        };
        if model.is_file() {
            return parse(model, from_mmproj(&coli_gguf::Header::open(model)?));
        }
        let places =
            [("processor_config.json", "/image_processor"), ("preprocessor_config.json", "")];
        for (name, pointer) in places {
            let file = model.join(name);
            if file.is_file()
                && let Some(fields) = coli_host::json::read::<Value>(&file)?.pointer(pointer)
            {
                return parse(&file, Ok(fields.clone()));
            }
        }
        Ok(None)
    }

    fn parse(fields: &Value) -> Result<Self> {
        let fixed = json!({
            "merge_size": MERGE, "temporal_patch_size": FRAMES, "resample": BICUBIC,
            "do_resize": true, "do_rescale": true, "do_normalize": true,
        });
        for (key, only) in fixed.as_object().into_iter().flatten() {
            let value = &fields[key];
            ensure!(
                coli_host::json::is_unset_or(value, only),
                "{key} is {value}, and only {only} is supported"
            );
        }
        let whole = |keys: &[&str], most: u64| {
            let stated = keys.iter().find_map(|key| fields.pointer(key).filter(|v| !v.is_null()));
            let is_allowed = |n: &f64| n.fract() == 0.0 && (1.0..=most as f64).contains(n);
            let number = stated.and_then(Value::as_f64).filter(is_allowed);
            let name = &keys[0][1..];
            number.map(|n| n as usize).with_context(|| format!("{name} must be from 1 to {most}"))
        };
        let patch_side = whole(&["/patch_size"], 256)?;
        let rule = if fields["max_image_tokens"].is_null() {
            let least =
                whole(&["/min_pixels", "/size/shortest_edge", "/size/min_pixels"], 1 << 32)?;
            let most = whole(&["/max_pixels", "/size/longest_edge", "/size/max_pixels"], 1 << 32)?;
            Rule { fit: Fit::Stretch, step: MERGE * patch_side, least, most }
        } else {
            let expands = !fields["patch_expand_factor"].is_null();
            let factor = if expands { whole(&["/patch_expand_factor"], 16)? } else { 1 };
            let step = MERGE * patch_side * factor;
            let area = |key| whole(&[key], 1 << 24).map(|tokens| tokens * step * step);
            let (least, most) = (area("/min_image_tokens")?, area("/max_image_tokens")?);
            Rule { fit: Fit::Pad, step, least, most }
        };
        let channels = |key: &str| {
            serde_json::from_value::<[f32; 3]>(fields[key].clone())
                .with_context(|| format!("{key} must be three numbers"))
        };
        let (mean, deviation) = (channels("image_mean")?, channels("image_std")?);
        ensure!(deviation.iter().all(|&one| one > 0.0), "image_std must be above zero");
        Ok(Self { rule, patch_side, mean, deviation })
    }
}

/// The fields that the publisher's file has. Most `mmproj` files leave out the bounds on an
/// image's size, which are then the family's.
fn from_mmproj(header: &coli_gguf::Header) -> Result<Value> {
    let key = |name: &str| header.get(&format!("clip.vision.{name}")).map(|value| value.to_json());
    let mut fields = json!({
        "patch_size": key("patch_size"), "merge_size": key("spatial_merge_size"),
        "image_mean": key("image_mean"), "image_std": key("image_std"),
    });
    let side = fields["patch_size"].as_u64().unwrap_or(1).clamp(1, 1 << 16);
    let block = (MERGE as u64 * side).pow(2);
    let pixels = |name, tokens: u64| key(name).and_then(|n| n.as_u64()).unwrap_or(tokens * block);
    match header.text("clip.vision.projector_type").or(header.text("clip.projector_type")) {
        Some("qwen3vl_merger") => {
            fields["min_pixels"] = pixels("image_min_pixels", 64).into();
            fields["max_pixels"] = pixels("image_max_pixels", 16_384).into();
        }
        Some("glm5v" | "glm5next") => {
            fields["min_image_tokens"] = (pixels("image_min_pixels", 16) / block).into();
            fields["max_image_tokens"] = (pixels("image_max_pixels", 8000) / block).into();
        }
        other => bail!("its projector, {:?}, is not supported", other.unwrap_or_default()),
    }
    Ok(fields)
}
