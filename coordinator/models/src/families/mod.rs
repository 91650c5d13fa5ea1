//! Model architectures. Each is one module: its config, its tensor names and its layer order.

mod borrowed;
mod decoder;
mod deepseek_v3;
mod deepseek_v4;
mod deepseek_v41;
mod gemma4;
pub mod gguf;
mod glm;
mod glm4_moe;
mod glm5_next;
mod glm_moe_dsa;
mod gpt_oss;
mod granitemoe;
mod inkling;
mod kimi_k3;
mod mimo_v2;
mod minimax_m2;
mod mixtral;
mod olmoe;
mod qwen;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen4_exp;
mod qwen4_moe;
mod resaved;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::config::REMEDY;
use crate::scope::Scope;
use crate::transformer::Transformer;

/// What a family declares.
pub struct Model {
    pub transformer: Transformer,
    /// A small model that guesses the token after next from the model's final state. Its layers
    /// count from 0, and its experts' layers go on from the model's.
    pub drafter: Option<Transformer>,
    /// Past this many tokens these weights depart from the model, for want of its indexer.
    pub lossy_past: Option<usize>,
}

impl Model {
    fn new(transformer: Transformer, drafter: Option<Transformer>) -> Self {
        Self { transformer, drafter, lossy_past: None }
    }
}

impl From<Transformer> for Model {
    fn from(transformer: Transformer) -> Self {
        Self::new(transformer, None)
    }
}

type Declare = fn(&Value, &Scope) -> Result<Model>;

/// How many supported types an unknown one's error lists.
const NEAREST: usize = 3;

/// Each family under the `model_type` of its config.
const FAMILIES: &[(&str, Declare)] = &[
    ("deepseek_v3", deepseek_v3::declare),
    ("deepseek_v4", deepseek_v4::declare),
    ("deepseek_v41", deepseek_v41::declare),
    ("gemma4", gemma4::declare),
    ("glm4_moe", glm4_moe::declare),
    ("glm5_next", glm5_next::declare),
    ("glm_moe_dsa", glm_moe_dsa::declare),
    ("gpt_oss", gpt_oss::declare),
    ("granitemoe", granitemoe::declare),
    ("inkling_mm_model", inkling::declare),
    ("kimi_k2", deepseek_v3::declare),
    ("kimi_k3", kimi_k3::declare),
    ("mimo_v2", mimo_v2::declare),
    ("minimax_m2", minimax_m2::declare),
    ("mixtral", mixtral::declare),
    ("olmoe", olmoe::declare),
    ("qwen3_5_moe", qwen3_5_moe::declare),
    ("qwen3_moe", qwen3_moe::declare),
    ("qwen3_next", qwen3_next::declare),
    ("qwen4_exp", qwen4_exp::declare),
    ("qwen4_moe", qwen4_moe::declare),
];

pub fn declare(model_type: &str, config: &Value, root: &Scope) -> Result<Model> {
    kimi_k3::refuse_successor(config)?;
    ensure!(!model_type.is_empty(), "config.json has no model_type; {REMEDY}");
    // An export without the vision tower has the type of the text part.
    let family = match model_type {
        "inkling_text" => "inkling_mm_model",
        "kimi_linear" if !config["attn_res_block_size"].is_null() => "kimi_k3",
        _ => model_type.strip_suffix("_text").unwrap_or(model_type),
    };
    let Some((_, declare)) = FAMILIES.iter().find(|(name, _)| *name == family) else {
        bail!(
            "config.json has the model_type {model_type:?}, an architecture that is not supported; {}",
            nearest(family, FAMILIES)
        );
    };
    let config = resaved::as_published(family, config)?;
    borrowed::refuse(family, &config)?;
    declare(&config, root)
}

/// Advice that lists the names of a table that are most like an unknown one.
fn nearest<T>(unknown: &str, table: &[(&str, T)]) -> String {
    let mut names: Vec<_> = table.iter().map(|(name, _)| *name).collect();
    let likeness = |name| strsim::jaro_winkler(unknown, name);
    names.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
    format!("the nearest supported ones are {}", names[..NEAREST].join(", "))
}

/// Where a model that may have a vision tower keeps its text part. The tower is skipped.
fn language_model<'a>(root: &Scope<'a>) -> Scope<'a> {
    let model = root.at("model");
    model.skip("visual.");
    if model.has("embed_tokens.weight") == Some(true) { model } else { model.at("language_model") }
}
