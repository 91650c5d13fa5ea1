//! Rotary position embedding.

use std::f64::consts::TAU;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use coli_kernels::Rows;
use coli_kernels::simd::vectorised;
use serde::Deserialize;

use crate::model::Compute;

/// The rotary fields of a config, in the older and the newer spelling.
#[derive(Deserialize)]
pub struct RopeConfig {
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
    attention_factor: Option<f64>,
}

impl RopeConfig {
    fn nested(&self) -> impl Iterator<Item = &Parameters> {
        self.rope_parameters.iter().chain(&self.rope_scaling)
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

    /// Unscaled rotation of `width` values. Scaling that would be ignored is refused.
    pub fn plain(&self, width: usize, default_base: f64) -> Result<Rope> {
        if let Some((kind, _)) = self.scaling() {
            bail!(
                "config.json asks for RoPE scaling of type {kind:?}, which this family does not support; remove it to run at the trained context"
            );
        }
        Rope::new(width, self.base(default_base))
    }

    /// Rotation with the config's YaRN, if it has one, but without YaRN's magnitude factor.
    pub fn yarn(&self, width: usize, base: f64) -> Result<Rope> {
        let plain = Rope::new(width, base)?;
        let Some((kind, yarn)) = self.scaling() else { return Ok(plain) };
        let ("yarn", Some(factor @ 1.0..), Some(trained @ 1.0..), None | Some(1.0)) =
            (kind, yarn.factor, yarn.original_max_position_embeddings, yarn.attention_factor)
        else {
            bail!(
                "config.json's RoPE scaling must be \"yarn\" with a factor, an original_max_position_embeddings and no attention_factor"
            );
        };
        // Pairs that turned often within the trained context keep their frequency.
        let pair_turning =
            |turns: f64| width as f64 * (trained / (turns * TAU)).ln() / (2.0 * base.ln());
        let first = pair_turning(yarn.beta_fast.unwrap_or(32.0)).floor().max(0.0);
        let last = pair_turning(yarn.beta_slow.unwrap_or(1.0)).ceil().min(width as f64 - 1.0);
        let span = if last == first { 0.001 } else { last - first };
        let stretch = |(pair, frequency): (usize, &f32)| {
            let slowed = ((pair as f64 - first) / span).clamp(0.0, 1.0) as f32;
            frequency / factor as f32 * slowed + frequency * (1.0 - slowed)
        };
        Ok(Rope { frequencies: plain.frequencies.iter().enumerate().map(stretch).collect() })
    }
}

#[derive(Clone, PartialEq)]
pub struct Rope {
    frequencies: Arc<[f32]>,
}

/// The cosines and then the sines of each row's position. Layers share them.
pub struct Angles(Rows);

impl Rope {
    /// Turns `width` values of a head.
    pub fn new(width: usize, base: f64) -> Result<Self> {
        ensure!(
            width.is_multiple_of(2) && base > 0.0,
            "config.json implies RoPE over {width} values with base {base}, which is impossible"
        );
        let frequency = |pair| 1.0 / base.powf(f64::from(2.0 * pair as f32 / width as f32)) as f32;
        Ok(Self { frequencies: (0..width / 2).map(frequency).collect() })
    }

    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    pub fn angles(&self, compute: Compute, positions: &[usize]) -> Angles {
        let mut angles = Rows::zeros(positions.len(), self.width());
        angles.update(compute.thread_pool, |index, row| {
            let (cosines, sines) = row.split_at_mut(self.frequencies.len());
            for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(&*self.frequencies)
            {
                // The product is rounded to f32, as it was in training.
                let turn = f64::from(positions[index] as f32 * frequency).sin_cos();
                (*sine, *cosine) = (turn.0 as f32, turn.1 as f32);
            }
        });
        Angles(angles)
    }
}

impl Angles {
    /// Rotates the start of `head`, pairing each value of its first half with one of the second.
    pub fn rotate_halves(&self, row: usize, head: &mut [f32]) {
        let (cosines, sines) = self.0[row].split_at(self.0.width() / 2);
        let (firsts, seconds) = head.split_at_mut(cosines.len());
        vectorised(
            #[inline(always)]
            || {
                for ((first, second), (cosine, sine)) in
                    firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines))
                {
                    (*first, *second) =
                        (*first * cosine - *second * sine, *second * cosine + *first * sine);
                }
            },
        );
    }

    /// Rotates the start of `head`, pairing neighbours.
    pub fn rotate_first_pairs(&self, row: usize, head: &mut [f32]) {
        self.turn_pairs(row, head, 1.0);
    }

    /// Rotates the end of `head`, pairing neighbours.
    pub fn rotate_last_pairs(&self, row: usize, head: &mut [f32]) {
        self.turn_pairs(row, self.last(head), 1.0);
    }

    /// Undoes [`Self::rotate_last_pairs`].
    pub fn restore_last_pairs(&self, row: usize, head: &mut [f32]) {
        self.turn_pairs(row, self.last(head), -1.0);
    }

    fn last<'a>(&self, head: &'a mut [f32]) -> &'a mut [f32] {
        let start = head.len() - self.0.width();
        &mut head[start..]
    }

    fn turn_pairs(&self, row: usize, values: &mut [f32], direction: f32) {
        let (cosines, sines) = self.0[row].split_at(self.0.width() / 2);
        vectorised(
            #[inline(always)]
            || {
                let pairs = values.as_chunks_mut().0.iter_mut();
                for ([even, odd], (cosine, sine)) in pairs.zip(cosines.iter().zip(sines)) {
                    let sine = sine * direction;
                    (*even, *odd) = (*even * cosine - *odd * sine, *odd * cosine + *even * sine);
                }
            },
        );
    }
}
