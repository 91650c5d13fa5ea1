//! GLM-5.2: MLA over the tokens that an indexer picks, sigmoid routing, one shared
//! expert, and a layer that drafts the token after next.

use anyhow::Result;
use coli_device::ops::{Norm, Rope};
use coli_kernels::Activation;
use serde_json::Value;

use super::Model;
use super::glm::GlmConfig;
use crate::config::{BaseConfig, only, parse};
use crate::layers::indexer::{IndexConfig, Indexer};
use crate::layers::mla::{Mla, MlaConfig, MlaVariant, Sparsity};
use crate::layers::norm::rms_norm;
use crate::layers::residual::{INPUT_NORM, POST_ATTENTION_NORM, PreNorm};
use crate::layers::rope::RopeConfig;
use crate::scope::Scope;
use crate::transformer::{Block, EmbeddingAndHead, FeedForward, Transformer};

struct Config {
    base: BaseConfig,
    glm: GlmConfig,
    mla: MlaConfig,
    index: IndexConfig,
    rope: Rope,
    score_factor: f32,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    only(json, "attention_bias", false)?;
    only(json, "rope_interleave", true)?;
    only(json, "indexer_rope_interleave", true)?;
    let mla: MlaConfig = parse(json)?;
    let yarn: RopeConfig = parse(json)?;
    let config = Config {
        base: BaseConfig { max_position_embeddings: yarn.context()?, ..parse(json)? },
        glm: GlmConfig::parse(json)?,
        index: parse(json)?,
        rope: yarn.scaled(mla.qk_rope_head_dim, yarn.base(10_000.0))?,
        score_factor: yarn.score_factor()?,
        mla,
    };
    let (count, model) = (config.base.num_hidden_layers, root.at("model"));
    let layers = model.at("layers");

    let indexed = (0..count).any(|layer| has_indexer(&layers.at(layer)));
    let blocks = layers.layers(count, |layer, scope| {
        let sparsity = match config.glm.indexes(layer, layer > 0)? {
            _ if !indexed => Sparsity::Dense,
            true => config.indexer(&scope)?,
            false => Sparsity::ReuseTopK,
        };
        config.block(&scope, sparsity, config.glm.feed_forward(&scope, layer, Activation::Silu)?)
    })?;

    let (embedding, exit) = (model.at("embed_tokens"), PreNorm::from(config.norm(&model, "norm")));
    let ends = EmbeddingAndHead::new(&config.base, &embedding, &root.at("lm_head"), exit);
    let drafter =
        config.glm.drafter(&config.base, &layers, &ends, Activation::Silu, |scope, moe| {
            let sparsity =
                if has_indexer(scope) { config.indexer(scope)? } else { Sparsity::Dense };
            config.block(scope, sparsity, moe)
        });
    Ok(Model {
        drafter,
        transformer: Transformer::new(&config.base, ends, blocks)?,
        lossy_past: (!indexed).then_some(config.index.index_topk),
    })
}

/// colibri's containers leave the indexers out.
fn has_indexer(layer: &Scope) -> bool {
    layer.has("self_attn.indexer.wk.weight") != Some(false)
}

impl Config {
    fn norm(&self, scope: &Scope, name: &str) -> Norm {
        rms_norm(scope, name, self.base.hidden_size, self.glm.epsilon())
    }

    fn indexer(&self, layer: &Scope) -> Result<Sparsity> {
        let indexer =
            Indexer::new(&layer.at("self_attn.indexer"), &self.index, Some(&self.rope), None)?;
        Ok(Sparsity::TopK(Box::new(indexer)))
    }

    fn block(&self, scope: &Scope, sparsity: Sparsity, feed_forward: FeedForward) -> Result<Block> {
        // `transformers` fixes the latents' epsilon at 1e-6; the engines that serve GLM do not.
        let variant = MlaVariant {
            epsilon: self.glm.epsilon(),
            rope: Some(self.rope.clone()),
            gated: false,
            sparsity,
        };
        let mixer = Mla::new(&scope.at("self_attn"), &self.mla, variant)?;
        let pre_norm = |name| PreNorm::from(self.norm(scope, name));
        Ok(Block::new(
            pre_norm(INPUT_NORM),
            Box::new(mixer.with_score_factor(self.score_factor)),
            pre_norm(POST_ATTENTION_NORM),
            feed_forward,
        ))
    }
}
