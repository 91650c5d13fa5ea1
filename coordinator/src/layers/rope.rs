//! Rotary position embedding.

use anyhow::{Result, bail, ensure};
use coli_common::Rows;
use coli_common::kernels::vectorised;
use serde::Deserialize;

use crate::model::Compute;

/// The rotary fields of a config, in the older and the newer spelling.
#[derive(Deserialize)]
pub struct RopeConfig {
    rope_theta: Option<f64>,
    rope_scaling: Option<Parameters>,
    rope_parameters: Option<Parameters>,
}

#[derive(Deserialize)]
struct Parameters {
    rope_theta: Option<f64>,
    rope_type: Option<String>,
    #[serde(rename = "type")]
    old_type: Option<String>,
}

impl RopeConfig {
    /// The base of unscaled rotation. Scaling that would be ignored is refused.
    pub fn theta(&self, default: f64) -> Result<f64> {
        let nested = || self.rope_parameters.iter().chain(&self.rope_scaling);
        let mut kinds = nested().flat_map(|nested| nested.rope_type.iter().chain(&nested.old_type));
        if let Some(kind) = kinds.find(|kind| *kind != "default") {
            bail!(
                "config.json asks for RoPE scaling of type {kind:?}, which this family does not support; remove it to run at the trained context"
            );
        }
        Ok(nested().find_map(|nested| nested.rope_theta).or(self.rope_theta).unwrap_or(default))
    }
}

pub struct Rope {
    frequencies: Vec<f32>,
}

/// The cosines and then the sines of each row's position. Layers share them.
pub struct Angles(Rows);

impl Rope {
    /// Turns `width` values of a head.
    pub fn new(width: usize, theta: f64) -> Result<Self> {
        ensure!(
            width.is_multiple_of(2) && theta > 0.0,
            "config.json implies RoPE over {width} values with base {theta}, which is impossible"
        );
        let frequency = |pair| 1.0 / theta.powf(f64::from(2.0 * pair as f32 / width as f32)) as f32;
        Ok(Self { frequencies: (0..width / 2).map(frequency).collect() })
    }

    pub fn angles(&self, compute: Compute, positions: &[usize]) -> Angles {
        let mut angles = Rows::zeros(positions.len(), 2 * self.frequencies.len());
        angles.update(compute.team, |index, row| {
            let (cosines, sines) = row.split_at_mut(self.frequencies.len());
            for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(&self.frequencies)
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
}
