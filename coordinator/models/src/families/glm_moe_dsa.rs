//! GLM-5.2: latent attention over the tokens that an indexer picks, sigmoid routing, one shared
//! expert, and a layer that drafts the token after next.

use std::sync::Once;

use anyhow::Result;
use coli_kernels::Activation;
use serde_json::Value;

use super::glm::GlmConfig;
use crate::layers::config::only;
use crate::layers::indexer::{IndexConfig, TokenIndexer};
use crate::layers::mla::{Mla, MlaConfig, MlaVariant, Sight};
use crate::layers::norm::RmsNorm;
use crate::layers::residual::{BLOCK_NORMS, PreNorm};
use crate::layers::rope::{Rope, RopeConfig};
use crate::layers::transformer::{Block, Ends, FeedForward, Frame, Join, Transformer};
use crate::model::{Role, Scope, parse};

struct Config {
    frame: Frame,
    glm: GlmConfig,
    mla: MlaConfig,
    index: IndexConfig,
    rope: Rope,
}

pub fn declare(json: &Value, root: &Scope) -> Result<Transformer> {
    only(json, "rope_interleave", true)?;
    only(json, "indexer_rope_interleave", true)?;
    let mla: MlaConfig = parse(json)?;
    let rope = parse::<RopeConfig>(json)?.plain(mla.qk_rope_head_dim, 10_000.0)?;
    let config = Config {
        frame: parse(json)?,
        glm: GlmConfig::parse(json)?,
        mla,
        index: parse(json)?,
        rope,
    };
    let (count, model) = (config.frame.num_hidden_layers, root.at("model"));
    let layers = model.at("layers");

    let indexed = (0..count).any(|layer| has_indexer(&layers.at(layer)));
    let blocks = layers.layers(count, |layer, scope| {
        let sight = match config.glm.indexes(layer, layer > 0)? {
            _ if !indexed => Sight::All,
            true => config.indexer(&scope)?,
            false => Sight::Borrowed,
        };
        config.block(&scope, sight, config.glm.feed_forward(&scope, layer, Activation::Silu)?)
    })?;
    if !indexed && root.has("model.norm.weight") == Some(true) {
        static SAID: Once = Once::new();
        let budget = config.index.index_topk;
        SAID.call_once(|| tracing::warn!(
            "these weights lack the sparse-attention indexer: up to {budget} tokens of context that changes nothing; past that every token is attended to, which is slower and departs from the trained model. `coli convert` from the publisher's checkpoint keeps the indexer"
        ));
    }

    let exit = PreNorm::from(config.norm(&model, "norm"));
    let ends = Ends::new(&config.frame, (&model, "embed_tokens"), (root, "lm_head"), exit);
    config.glm.skip_draft_layers(&layers);
    let draft = layers.at(count).draft();
    if config.holds_draft_layer(&draft) {
        draft.drafter(config.drafter(&draft, &ends)?);
    }
    Transformer::new(&config.frame, ends, blocks)
}

/// colibri's containers leave the indexers out.
fn has_indexer(layer: &Scope) -> bool {
    layer.has("self_attn.indexer.wk.weight") != Some(false)
}

impl Config {
    fn norm(&self, scope: &Scope, name: &str) -> RmsNorm {
        RmsNorm::new(scope, name, self.frame.hidden_size, self.glm.epsilon())
    }

    fn indexer(&self, layer: &Scope) -> Result<Sight> {
        let scope = layer.at("self_attn.indexer");
        Ok(Sight::Indexed(Box::new(TokenIndexer::new(
            &scope,
            &self.index,
            self.rope.width(),
            None,
        )?)))
    }

    fn block(&self, scope: &Scope, sight: Sight, feed_forward: FeedForward) -> Result<Block> {
        // `transformers` fixes the latents' epsilon at 1e-6; the engines that serve GLM do not.
        let variant = MlaVariant {
            epsilon: self.glm.epsilon(),
            rope: Some(self.rope.clone()),
            gated: false,
            sight,
        };
        let mixer = Mla::new(&scope.at("self_attn"), &self.mla, variant)?;
        let connections = BLOCK_NORMS.map(|name| PreNorm::from(self.norm(scope, name)));
        Ok(Block::new(connections, Box::new(mixer), feed_forward))
    }

    /// The multi-token prediction (MTP) layer: one more block between the model's own embedding
    /// and head.
    fn drafter(&self, scope: &Scope, model: &Ends) -> Result<Transformer> {
        let (hidden, layer) = (self.frame.hidden_size, self.frame.num_hidden_layers);
        let sight = if has_indexer(scope) { self.indexer(scope)? } else { Sight::All };
        let block =
            self.block(scope, sight, self.glm.moe(scope, layer, Activation::Silu)?.into())?;
        let exit = PreNorm::from(self.norm(scope, "shared_head.norm"));
        let ends = Ends {
            embedding_norm: Some(self.norm(scope, "enorm")),
            join: Some(Join {
                state_norm: self.norm(scope, "hnorm"),
                projection: scope.linear("eh_proj", hidden, 2 * hidden, Role::Sensitive),
            }),
            ..Ends::of(model.embedding.clone(), model.head.clone(), exit)
        };
        Transformer::new(&self.frame, ends, vec![block])
    }

    /// Its files are optional, and people skip some or all of them to save disk.
    fn holds_draft_layer(&self, scope: &Scope) -> bool {
        let expert = |expert| scope.has(&format!("mlp.experts.{expert}.up_proj.weight"));
        // Our own container has no tensor for any single expert.
        let all_or_none = (1..self.glm.n_routed_experts).all(|other| expert(other) == expert(0));
        let first_and_last = ["eh_proj.weight", "shared_head.norm.weight"];
        self.glm.num_nextn_predict_layers.is_some_and(|count| count > 0)
            && first_and_last.iter().all(|name| scope.has(name) != Some(false))
            && all_or_none
    }
}
