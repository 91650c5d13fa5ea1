//! The RoPE of one kind of layer, which may be proportional: the halves of a whole head are paired,
//! but only a share of the pairs turns.

use anyhow::{Result, ensure};
use coli_device::ops::Rope;
use serde::Deserialize;

use super::rope::unscaled_rope;
use crate::config::above_zero;

#[derive(Deserialize)]
pub struct LayerRope {
    rope_type: Option<Kind>,
    rope_theta: f64,
    partial_rotary_factor: Option<f64>,
    /// This divides every frequency.
    factor: Option<f32>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Default,
    Proportional,
}

impl LayerRope {
    pub fn rope(&self, head_dim: usize) -> Result<Rope> {
        let (share, factor) =
            (self.partial_rotary_factor.unwrap_or(1.0), self.factor.unwrap_or(1.0));
        ensure!(
            self.rope_type == Some(Kind::Proportional) || (share, factor) == (1.0, 1.0),
            "config.json gives RoPE a partial_rotary_factor or a factor, which this family supports only with the rope_type \"proportional\""
        );
        ensure!(
            (0.0..=1.0).contains(&share),
            "config.json sets partial_rotary_factor to {share}, which is impossible"
        );
        let (turning, factor) =
            ((share * head_dim as f64) as usize / 2, above_zero("factor", factor)?);
        let mut rope = unscaled_rope(head_dim, self.rope_theta)?;
        let own = |(pair, frequency): (usize, &f32)| {
            if pair < turning { frequency / factor } else { 0.0 }
        };
        rope.frequencies = rope.frequencies.iter().enumerate().map(own).collect();
        Ok(rope)
    }
}
