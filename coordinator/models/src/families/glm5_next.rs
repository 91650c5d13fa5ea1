//! GLM-5.3-Flash: KDA in most layers and sparse MLA in the rest, joined by
//! hyper-connections. Nothing in it encodes positions.

use std::mem::replace;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::glm::GlmConfig;
use super::{Model, language_model};
use crate::config::{BaseConfig, clamped_silu, of_layer, only, parse, text_config};
use crate::layers::hyper::Mhc;
use crate::layers::indexer::{IndexConfig, Indexer, KeyPooling};
use crate::layers::kda::{Kda, KdaConfig};
use crate::layers::mixer::Mixer;
use crate::layers::mla::{Mla, MlaConfig, MlaVariant, Sparsity};
use crate::layers::norm::rms_norm;
use crate::layers::residual::{INPUT_NORM, POST_ATTENTION_NORM, PreNorm};
use crate::scope::Scope;
use crate::transformer::{Block, EmbeddingAndHead, Transformer};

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

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let json = text_config(json);
    only(json, "attention_bias", false)?;
    only(json, "qk_rope_head_dim", 0)?;
    only(json, "mhc", true)?;
    only(json, "index_kpool_compress", true)?;
    let (mut config, base): (Config, BaseConfig) = (parse(json)?, parse(json)?);
    let (glm, mla, index) =
        (GlmConfig::parse(json)?, parse::<MlaConfig>(json)?, parse::<IndexConfig>(json)?);
    if json["linear_attn_config"]["safe_gate"] != false {
        config.linear_attn_config.gate_lower_bound.get_or_insert(-5.0);
    }
    let (epsilon, activation) = (glm.epsilon(), clamped_silu(config.swiglu_limit)?);
    let mhc = Mhc::parse(json, epsilon)?;
    let keeps_tail = config.index_kpool_always_select_tail.unwrap_or(true);
    let pooling = Some(KeyPooling { group: config.index_kpool, keeps_tail });

    let attention = |scope: &Scope, indexes: bool| -> Result<Box<dyn Mixer>> {
        let sparsity = match indexes {
            true => {
                Sparsity::TopK(Box::new(Indexer::new(&scope.at("indexer"), &index, None, pooling)?))
            }
            false => Sparsity::ReuseTopK,
        };
        let variant = MlaVariant { epsilon, rope: None, gated: false, sparsity };
        Ok(Box::new(Mla::new(scope, &mla, variant)?))
    };

    let (model, mut any_indexer) = (language_model(root), false);
    let blocks = model.at("layers").layers(base.num_hidden_layers, |layer, scope| {
        let own = scope.at("self_attn");
        let mixer: Box<dyn Mixer> = match of_layer("layer_types", &config.layer_types, layer)? {
            LayerType::Kda => {
                Box::new(Kda::new(&own, &config.linear_attn_config, base.hidden_size, epsilon)?)
            }
            LayerType::Mla => {
                attention(&own, glm.indexes(layer, replace(&mut any_indexer, true))?)?
            }
        };
        let feed_forward = glm.feed_forward(&scope, layer, activation)?;
        let first = mhc.connection(&scope, "hc_attn", INPUT_NORM);
        let second = mhc.connection(&scope, "hc_ffn", POST_ATTENTION_NORM);
        Ok(Block::new(first, mixer, second, feed_forward))
    })?;
    let (embedding, exit) = (model.at("embed_tokens"), mhc.mean(&model, "norm"));
    let mut ends = EmbeddingAndHead::new(&base, &embedding, &root.at("lm_head"), exit);
    ends.streams = mhc.shape.streams;
    // The draft layer has a plain residual stream.
    let drafter = glm.drafter(&base, &model.at("layers"), &ends, activation, |scope, moe| {
        let pre_norm = |name| PreNorm::from(rms_norm(scope, name, base.hidden_size, epsilon));
        let mixer = attention(&scope.at("self_attn"), true)?;
        Ok(Block::new(pre_norm(INPUT_NORM), mixer, pre_norm(POST_ATTENTION_NORM), moe))
    });
    Ok(Model::new(Transformer::new(&base, ends, blocks)?, drafter))
}
