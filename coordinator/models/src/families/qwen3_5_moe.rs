//! Qwen3.5 and Qwen3.6: the shared Qwen layers on a plain residual stream.

use anyhow::Result;
use serde_json::Value;

use super::language_model;
use super::qwen::Qwen;
use crate::layers::attention::Attention;
use crate::layers::config::text_config;
use crate::layers::residual::{BLOCK_NORMS, PreNorm};
use crate::layers::scalar::Gate;
use crate::layers::transformer::{Block, Ends, Transformer};
use crate::model::Scope;

pub fn declare(json: &Value, root: &Scope) -> Result<Transformer> {
    let qwen = Qwen::parse(text_config(json), 0.25)?;
    let pre_norm =
        |scope: &Scope, name| PreNorm::from(qwen.norm(scope, name, qwen.frame.hidden_size));
    let model = language_model(root);
    root.skip("mtp.");
    let blocks = model.at("layers").layers(qwen.frame.num_hidden_layers, |layer, scope| {
        let mixer =
            qwen.mixer((layer, &scope), Gate::Silu, |own| Attention::new(own, qwen.attention))?;
        let connections = BLOCK_NORMS.map(|name| pre_norm(&scope, name));
        Ok(Block::new(connections, mixer, qwen.moe((layer, &scope), true)?))
    })?;
    let ends = Ends::new(
        &qwen.frame,
        (&model, "embed_tokens"),
        (root, "lm_head"),
        pre_norm(&model, "norm"),
    );
    Transformer::new(&qwen.frame, ends, blocks)
}
