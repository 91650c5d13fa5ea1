//! Each family's adapter for GGUF: the publisher's config from the keys, and a table of names.

mod decoder;
mod deepseek_v3;
mod deepseek_v4;
mod gemma4;
mod glm;
mod gpt_oss;
mod inkling;
mod kimi_k3;
mod mla_and_kda;
mod qwen;

use anyhow::{Context, Result, bail, ensure};
use coli_checkpoint::gguf::Description;
use serde_json::{Map, Value, json};

use super::nearest;
use crate::gguf::{Constant, Keys, NameTable, Names};

type Adapt = fn(&Keys) -> Result<Adapter>;

/// Each adapter under llama.cpp's name for the architecture.
const ADAPTERS: &[(&str, Adapt)] = &[
    ("deepseek2", deepseek_v3::adapt),
    ("deepseek4", deepseek_v4::adapt),
    ("gemma4", gemma4::adapt),
    ("glm-dsa", glm::glm_moe_dsa),
    ("glm4moe", decoder::glm4_moe),
    ("glm5-next", glm::glm5_next),
    ("glm5next", glm::glm5_next),
    ("gpt-oss", gpt_oss::adapt),
    ("gptoss", gpt_oss::adapt),
    ("granitemoe", decoder::granitemoe),
    ("inkling", inkling::adapt),
    ("kimi-k3", kimi_k3::adapt),
    ("llama", decoder::mixtral),
    ("minimax-m2", decoder::minimax_m2),
    ("olmoe", decoder::olmoe),
    ("qwen35moe", qwen::qwen3_5_moe),
    ("qwen3moe", decoder::qwen3_moe),
    ("qwen3next", qwen::qwen3_next),
    ("qwen4exp", qwen::qwen4_exp),
];

/// Ollama's files hold the towers for images and audio, and a drafter of their own.
const UNUSED: [&str; 4] = ["v.", "a.", "mm.", "mtp."];

const COMMON_NAMES: NameTable = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// What an adapter makes of a file's keys.
struct Adapter {
    config: Map<String, Value>,
    tables: Vec<NameTable>,
    constants: Vec<Constant>,
    /// Tensors whose names in the file start so are known and unused.
    skipped: Vec<String>,
}

impl Adapter {
    /// Starts with what every family has.
    fn new(model_type: &str, keys: &Keys, tables: &[NameTable]) -> Result<Self> {
        let embedding = keys.shape("token_embd.weight").and_then(<[usize]>::first);
        let drafts = (keys.layers..keys.layers + keys.draft_layers).map(|n| format!("blk.{n}."));
        let adapter = Self {
            config: Map::new(),
            tables: [tables, &[COMMON_NAMES]].concat(),
            constants: Vec::new(),
            skipped: UNUSED.map(String::from).into_iter().chain(drafts).collect(),
        };
        Ok(adapter.with(json!({
            "model_type": model_type,
            "vocab_size": embedding.context("it lacks token_embd.weight; download it again")?,
            "tie_word_embeddings": keys.shape("output.weight").is_none(),
            "num_hidden_layers": keys.layers,
            "hidden_size": keys.size("embedding_length")?,
            "max_position_embeddings": keys.required("context_length")?,
            "num_attention_heads": keys.size("attention.head_count")?,
            "num_experts_per_tok": keys.size("expert_used_count")?,
            "rms_norm_eps": keys.required("attention.layer_norm_rms_epsilon")?,
            "rope_theta": keys.get_or("rope.freq_base", 10_000)?,
            "rope_scaling": rope_scaling(keys)?,
        })))
    }

    /// Adds fields to the config. One that is null keeps the family's default.
    fn with(mut self, fields: Value) -> Self {
        let fields = fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        self.config.extend(fields.map(|(key, value)| (key.clone(), value.clone())));
        self
    }
}

fn rope_scaling(keys: &Keys) -> Result<Value> {
    for key in ["rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"] {
        let factor = keys.get_or(key, 1)?;
        ensure!(factor.as_f64() == Some(1.0), "it sets {key} to {factor}, which is not supported");
    }
    // A factor without a type is linear scaling.
    let factor = keys.get_or("rope.scaling.factor", 1)?;
    let kind = keys.get_or("rope.scaling.type", "linear")?;
    if kind == "none" || factor.as_f64().is_some_and(|factor| factor == 0.0 || factor == 1.0) {
        return Ok(Value::Null);
    }
    Ok(json!({
        "type": kind,
        "factor": factor,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length")?,
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast")?,
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow")?,
        "truncate": keys.get("rope.scaling.yarn_truncate")?,
    }))
}

/// The `scoring_func` of a config, or null.
fn scoring(keys: &Keys) -> Result<Value> {
    Ok(match keys.size_or("expert_gating_func", 0)? {
        0 => Value::Null,
        1 => "softmax".into(),
        2 => "sigmoid".into(),
        4 => "sqrtsoftplus".into(),
        other => bail!("its routers have the gating function {other}, which is not supported"),
    })
}

/// The fields of the families with manifold-constrained hyper-connections and a clamped SwiGLU.
fn streams_and_clamp(keys: &Keys) -> Result<Value> {
    let limit = keys.get("swiglu_clamp_exp")?;
    ensure!(
        keys.get_or("swiglu_clamp_shexp", limit.clone())? == limit,
        "it clamps shared and routed experts differently, which is not supported"
    );
    Ok(json!({
        "hc_mult": keys.size("hyper_connection.count")?,
        "hc_sinkhorn_iters": keys.get("hyper_connection.sinkhorn_iterations")?,
        "hc_eps": keys.get("hyper_connection.epsilon")?,
        "swiglu_limit": limit,
    }))
}

/// A GGUF as its family sees it.
pub struct Adapted {
    pub config: Value,
    pub names: Names,
    /// Tensors whose names in the file start so are known and unused.
    pub skipped: Vec<String>,
}

pub fn adapt(file: Description) -> Result<Adapted> {
    let architecture = file.architecture.as_str();
    ensure!(architecture != "clip", "it is a vision or audio tower; name the model's own file");
    let Some((_, adapt)) = ADAPTERS.iter().find(|(name, _)| *name == architecture) else {
        bail!(
            "the architecture {architecture:?} is not supported; {}",
            nearest(architecture, ADAPTERS)
        );
    };
    let keys = Keys::new(&file)?;
    ensure!(
        keys.size_or("expert_count", 0)? > 0,
        "it is a {architecture:?} without experts, which is not supported; use a Mixture-of-Experts model"
    );
    ensure!(
        !keys.has("ffn_gate.0."),
        "it has a tensor for each expert, as only the earliest files do; use a newer upload"
    );
    let Adapter { config, tables, constants, skipped } = adapt(&keys)?;
    let layers = keys.layers;
    Ok(Adapted {
        config: config.into(),
        names: Names::new(file, tables, constants).with_draft_layer(layers),
        skipped,
    })
}
