//! Qwen3.5 and Qwen3.6: the shared Qwen layers on a plain residual stream.

use anyhow::Result;
use coli_device::Gate;
use coli_kernels::format::Element;
use serde_json::Value;

use super::qwen::Qwen;
use super::{Model, language_model};
use crate::config::text_config;
use crate::layers::attention::dense_attention;
use crate::layers::draft_input::Projection;
use crate::layers::residual::{INPUT_NORM, POST_ATTENTION_NORM, PreNorm};
use crate::scope::Scope;
use crate::transformer::{Block, EmbeddingAndHead, Transformer};

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    stack(&Qwen::parse(text_config(json), 0.25)?, root, &language_model(root), true)
}

/// Declares the layers under `model`. `renormalise` makes the chosen experts' weights sum to 1.
pub fn stack(qwen: &Qwen, root: &Scope, model: &Scope, renormalise: bool) -> Result<Model> {
    let pre_norm =
        |scope: &Scope, name| PreNorm::from(qwen.norm(scope, name, qwen.base.hidden_size));
    let block = |layer, scope: Scope| -> Result<Block> {
        let attention = |own: &Scope| dense_attention(own, qwen.shape, Element::F16);
        let mixer = qwen.mixer(&scope, layer, Gate::Silu, attention)?;
        let (first, second) = (pre_norm(&scope, INPUT_NORM), pre_norm(&scope, POST_ATTENTION_NORM));
        Ok(Block::new(first, mixer, second, qwen.moe(&scope, layer, renormalise)?))
    };
    let blocks = model.at("layers").layers(qwen.base.num_hidden_layers, block)?;
    let (embedding, exit) = (model.at("embed_tokens"), pre_norm(model, "norm"));
    let ends = EmbeddingAndHead::new(&qwen.base, &embedding, &root.at("lm_head"), exit);
    let drafter = root.at("mtp").drafter(qwen.draft_layers, |mtp| {
        let input = qwen.draft_input(mtp, 1, Projection::joined(mtp, "fc", qwen.base.hidden_size));
        let block = block(blocks.len(), mtp.at("layers.0"))?;
        ends.drafter(&qwen.base, input, block, pre_norm(mtp, "norm"))
    });
    Ok(Model::new(Transformer::new(&qwen.base, ends, blocks)?, drafter))
}
