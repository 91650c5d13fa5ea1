//! GLM-5.3-Flash: KDA in most layers and indexed latent attention in the rest, joined by
//! hyper-connections. Nothing in it encodes positions.

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::glm::GlmConfig;
use super::language_model;
use crate::layers::config::{clamped_silu, of_layer, only, text_config};
use crate::layers::hyper::HyperConfig;
use crate::layers::indexer::{IndexConfig, KeyPooling, TokenIndexer};
use crate::layers::kda::{Kda, KdaConfig};
use crate::layers::mla::{Mla, MlaConfig, MlaVariant, Sight};
use crate::layers::residual::BLOCK_NORMS;
use crate::layers::transformer::{Block, Ends, Frame, Mixer, Transformer};
use crate::model::{Scope, parse};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
enum LayerType {
    #[serde(rename = "linear_attention")]
    Kda,
    #[serde(
        rename = "deepseek_sparse_attention",
        alias = "indexed_attention",
        alias = "full_attention"
    )]
    Mla,
}

#[derive(Deserialize)]
struct Config {
    layer_types: Vec<LayerType>,
    linear_attn_config: KdaConfig,
    swiglu_limit: Option<f32>,
    index_kpool: usize,
    index_kpool_always_select_tail: Option<bool>,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Transformer> {
    let json = text_config(json);
    only(json, "qk_rope_head_dim", 0)?;
    only(json, "mhc", true)?;
    only(json, "index_kpool_compress", true)?;
    let (mut config, frame): (Config, Frame) = (parse(json)?, parse(json)?);
    let (glm, mla, index) =
        (GlmConfig::parse(json)?, parse::<MlaConfig>(json)?, parse::<IndexConfig>(json)?);
    if json["linear_attn_config"]["safe_gate"] != false {
        config.linear_attn_config.gate_lower_bound.get_or_insert(-5.0);
    }
    let (epsilon, activation) = (glm.epsilon(), clamped_silu(config.swiglu_limit)?);
    let hyper = parse::<HyperConfig>(json)?.shape(epsilon)?;
    let keeps_tail = config.index_kpool_always_select_tail.unwrap_or(true);
    let pooling = Some(KeyPooling { group: config.index_kpool, keeps_tail });

    let (model, mut any_indexer) = (language_model(root), false);
    glm.skip_draft_layers(&model.at("layers"));
    let blocks = model.at("layers").layers(frame.num_hidden_layers, |layer, scope| {
        let own = scope.at("self_attn");
        let mixer: Box<dyn Mixer> = match of_layer("layer_types", &config.layer_types, layer)? {
            LayerType::Kda => {
                Box::new(Kda::new(&own, &config.linear_attn_config, frame.hidden_size, epsilon)?)
            }
            LayerType::Mla => {
                let sight = if glm.indexes(layer, any_indexer)? {
                    Sight::Indexed(Box::new(TokenIndexer::new(
                        &own.at("indexer"),
                        &index,
                        0,
                        pooling,
                    )?))
                } else {
                    Sight::Borrowed
                };
                any_indexer = true;
                Box::new(Mla::new(
                    &own,
                    &mla,
                    MlaVariant { epsilon, rope: None, gated: false, sight },
                )?)
            }
        };
        let feed_forward = glm.feed_forward(&scope, layer, activation)?;
        Ok(Block::new(hyper.connections(&scope, BLOCK_NORMS), mixer, feed_forward))
    })?;
    let ends =
        Ends::new(&frame, (&model, "embed_tokens"), (root, "lm_head"), hyper.mean(&model, "norm"));
    Transformer::new(&frame, Ends { streams: hyper.streams, ..ends }, blocks)
}
