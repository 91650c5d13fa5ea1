//! The frequencies of rotary position embedding (RoPE), with YaRN's scaling for long contexts.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use coli_device::ops::Rope;
use serde::Deserialize;

/// The rotary fields of a config, in the older and the newer spelling.
#[derive(Deserialize)]
pub struct RopeConfig {
    max_position_embeddings: Option<usize>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    rope_scaling: Option<Parameters>,
    rope_parameters: Option<Parameters>,
}

#[derive(Deserialize)]
struct Parameters {
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    rope_type: Option<String>,
    #[serde(rename = "type")]
    old_type: Option<String>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
}

impl RopeConfig {
    /// As in `transformers`, a `rope_scaling` that someone has added outranks what was saved.
    fn nested(&self) -> impl Iterator<Item = &Parameters> {
        self.rope_scaling.iter().chain(&self.rope_parameters)
    }

    fn scaling(&self) -> Option<(&str, &Parameters)> {
        self.nested().find_map(|nested| {
            let mut kinds = nested.rope_type.iter().chain(&nested.old_type);
            Some((kinds.find(|kind| *kind != "default")?.as_str(), nested))
        })
    }

    pub fn base(&self, default: f64) -> f64 {
        self.nested().find_map(|nested| nested.rope_theta).or(self.rope_theta).unwrap_or(default)
    }

    /// How many of a head's values are turned.
    pub fn partial_width(&self, head_dim: usize, default_share: f64) -> Result<usize> {
        let nested = self.nested().find_map(|nested| nested.partial_rotary_factor);
        let share = nested.or(self.partial_rotary_factor).unwrap_or(default_share);
        ensure!(
            (0.0..=1.0).contains(&share),
            "config.json sets partial_rotary_factor to {share}, which is impossible"
        );
        Ok((head_dim as f64 * share) as usize)
    }

    /// Unscaled RoPE of `width` values. Scaling that would be ignored is refused.
    pub fn plain(&self, width: usize, default_base: f64) -> Result<Rope> {
        if let Some((kind, _)) = self.scaling() {
            bail!(
                "config.json asks for RoPE scaling of type {kind:?}, which this family does not support; remove it to run at the trained context"
            );
        }
        unscaled_rope(width, self.base(default_base))
    }

    /// RoPE with the config's YaRN, if it has one.
    pub fn scaled(&self, width: usize, base: f64) -> Result<Rope> {
        let plain = unscaled_rope(width, base)?;
        let Some(Yarn { factor, trained, settings }) = self.yarn()? else { return Ok(plain) };
        // Pairs that turned often within the trained context keep their frequency.
        let pair_turning = |turns: f64| {
            width as f64 * libm::log(trained / (turns * TAU)) / (2.0 * libm::log(base))
        };
        let mut first = pair_turning(settings.beta_fast.unwrap_or(32.0));
        let mut last = pair_turning(settings.beta_slow.unwrap_or(1.0));
        if settings.truncate != Some(false) {
            (first, last) = (first.floor(), last.ceil());
        }
        (first, last) = (first.max(0.0), last.min(width as f64 - 1.0));
        let span = if last == first { 0.001 } else { last - first };
        let stretch = |(pair, frequency): (usize, &f32)| {
            let slowed = ((pair as f64 - first) / span).clamp(0.0, 1.0) as f32;
            frequency / factor as f32 * slowed + frequency * (1.0 - slowed)
        };
        let growth = |mscale| growth(factor, mscale);
        let magnitude = match (settings.attention_factor, settings.mscale, settings.mscale_all_dim)
        {
            (Some(given), ..) => given,
            (_, Some(own), Some(all)) if own != 0.0 && all != 0.0 => growth(own) / growth(all),
            _ => growth(1.0),
        };
        let frequencies = plain.frequencies.iter().enumerate().map(stretch).collect();
        Ok(Rope { frequencies, magnitude: magnitude as f32 })
    }

    /// YaRN's frequencies alone, for a family that was trained without its attention factor.
    pub fn scaled_frequencies(&self, width: usize, base: f64) -> Result<Rope> {
        let factor = self.yarn()?.and_then(|yarn| yarn.settings.attention_factor);
        ensure!(
            factor.is_none_or(|factor| factor == 1.0),
            "config.json gives YaRN an attention_factor, which this family does not support; remove it"
        );
        Ok(Rope { magnitude: 1.0, ..self.scaled(width, base)? })
    }

    /// What DeepSeek V3's YaRN multiplies whole attention scores by, unrotated values included.
    pub fn score_factor(&self) -> Result<f32> {
        let root = |yarn: Yarn| growth(yarn.factor, yarn.settings.mscale_all_dim.unwrap_or(0.0));
        Ok(self.yarn()?.map(root).map_or(1.0, |root| (root * root) as f32))
    }

    /// The longest context. People who add YaRN to a config leave the trained length in place.
    pub fn context(&self) -> Result<Option<usize>> {
        let stretched = self.yarn()?.map(|yarn| (yarn.factor * yarn.trained) as u32 as usize);
        Ok(self.max_position_embeddings.max(stretched))
    }

    fn yarn(&self) -> Result<Option<Yarn<'_>>> {
        let Some((kind, settings)) = self.scaling() else { return Ok(None) };
        let longest = self.max_position_embeddings.map(|tokens| tokens as f64);
        let trained = settings.original_max_position_embeddings.or(longest);
        let ("yarn", Some(factor @ 1.0..), Some(trained @ 1.0..)) =
            (kind, settings.factor, trained)
        else {
            bail!(
                "config.json asks for RoPE scaling of type {kind:?}; only \"yarn\" with a factor of 1 or more is supported, so set that or remove the scaling"
            );
        };
        Ok(Some(Yarn { factor, trained, settings }))
    }
}

struct Yarn<'a> {
    factor: f64,
    /// The context length before it was stretched.
    trained: f64,
    settings: &'a Parameters,
}

/// How much YaRN lengthens queries and keys, to keep attention as sharp over more tokens.
fn growth(factor: f64, mscale: f64) -> f64 {
    1.0 + 0.1 * mscale * libm::log(factor)
}

/// The `partial_rotary_factor` that turns `rotated` values of a head.
pub fn rotated_share(rotated: usize, head_dim: usize) -> f64 {
    // The half keeps the product with `head_dim` from rounding down.
    let margin = if rotated < head_dim { 0.5 } else { 0.0 };
    (rotated as f64 + margin) / head_dim as f64
}

/// RoPE that turns `width` values of a head.
pub fn unscaled_rope(width: usize, base: f64) -> Result<Rope> {
    ensure!(
        width.is_multiple_of(2) && base > 0.0,
        "config.json implies RoPE over {width} values with base {base}, which is impossible"
    );
    let frequency =
        |pair| 1.0 / libm::pow(base, f64::from(2.0 * pair as f32 / width as f32)) as f32;
    Ok(Rope { frequencies: (0..width / 2).map(frequency).collect(), magnitude: 1.0 })
}
