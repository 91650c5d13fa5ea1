//! GLM-4.5 to 4.7: GLM-5.2's experts in a plain decoder, with RoPE on half of each head.

use anyhow::Result;
use coli_kernels::Activation;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Model;
use super::decoder::{self, QueryKeyNorm, Variant};
use super::glm::GlmConfig;
use crate::config::{parse, with_defaults};
use crate::scope::Scope;

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    use_qk_norm: bool,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let json =
        &with_defaults(json, json!({ "first_k_dense_replace": 1, "routed_scaling_factor": 1 }));
    let (config, glm) = (parse::<Config>(json)?, GlmConfig::parse(json)?);
    let variant = Variant {
        default_epsilon: glm.epsilon(),
        query_key_norm: if config.use_qk_norm { QueryKeyNorm::PerHead } else { QueryKeyNorm::None },
        rotated_share: Some(0.5),
        output_bias: false,
        ..Variant::PLAIN
    };
    let (layers, activation) = (root.at("model.layers"), Activation::Silu);
    decoder::with_drafter(
        json,
        root,
        &variant,
        |layer, scope| glm.feed_forward(scope, layer, activation),
        |base, ends, block| glm.drafter(base, &layers, ends, activation, block),
    )
}
