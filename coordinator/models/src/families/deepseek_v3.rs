//! DeepSeek V3, R1 and Kimi K2: GLM-5.2 without an indexer, and with YaRN.

use anyhow::{Result, ensure};
use coli_kernels::Activation;
use serde_json::{Value, json};

use super::Model;
use super::glm::GlmConfig;
use crate::config::{BaseConfig, only, parse, with_defaults};
use crate::layers::mla::{Mla, MlaConfig, MlaVariant, Sparsity};
use crate::layers::norm::rms_norm;
use crate::layers::residual::{INPUT_NORM, POST_ATTENTION_NORM, PreNorm};
use crate::layers::rope::RopeConfig;
use crate::scope::Scope;
use crate::transformer::{Block, EmbeddingAndHead, FeedForward, Transformer};

/// The publishers' code fixes this, whatever `rms_norm_eps` says.
const LATENT_EPSILON: f32 = 1e-6;

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    only(json, "attention_bias", false)?;
    only(json, "moe_layer_freq", 1)?;
    only(json, "rope_interleave", true)?;
    only(json, "topk_method", "noaux_tc")?;
    ensure!(
        !json["q_lora_rank"].is_null(),
        "config.json has no q_lora_rank; this family supports only queries that pass through a latent"
    );
    let json = &with_defaults(json, json!({ "n_group": 8, "topk_group": 4, "rms_norm_eps": 1e-6 }));
    let (glm, mla, yarn) =
        (GlmConfig::parse(json)?, parse::<MlaConfig>(json)?, parse::<RopeConfig>(json)?);
    let base = BaseConfig { max_position_embeddings: yarn.context()?, ..parse(json)? };
    let rope = yarn.scaled(mla.qk_rope_head_dim, yarn.base(10_000.0))?;
    let pre_norm =
        |scope: &Scope, name| PreNorm::from(rms_norm(scope, name, base.hidden_size, glm.epsilon()));

    let block = |scope: &Scope, feed_forward: FeedForward| -> Result<Block> {
        let variant = MlaVariant {
            epsilon: LATENT_EPSILON,
            rope: Some(rope.clone()),
            gated: false,
            sparsity: Sparsity::Dense,
        };
        let mixer = Mla::new(&scope.at("self_attn"), &mla, variant)?;
        Ok(Block::new(
            pre_norm(scope, INPUT_NORM),
            Box::new(mixer.with_score_factor(yarn.score_factor()?)),
            pre_norm(scope, POST_ATTENTION_NORM),
            feed_forward,
        ))
    };

    let (model, layers) = (root.at("model"), root.at("model.layers"));
    let blocks = layers.layers(base.num_hidden_layers, |layer, scope| {
        block(&scope, glm.feed_forward(&scope, layer, Activation::Silu)?)
    })?;
    let (embedding, exit) = (model.at("embed_tokens"), pre_norm(&model, "norm"));
    let ends = EmbeddingAndHead::new(&base, &embedding, &root.at("lm_head"), exit);
    let drafter = glm.drafter(&base, &layers, &ends, Activation::Silu, block);
    Ok(Model::new(Transformer::new(&base, ends, blocks)?, drafter))
}
