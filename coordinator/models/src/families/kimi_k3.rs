//! Kimi K3: KDA and gated MLA without positions, attention over the residual stream's
//! own history, and experts that work in a latent space.

use anyhow::{Result, bail, ensure};
use coli_kernels::Activation;
use serde::Deserialize;
use serde_json::Value;

use super::Model;
use crate::config::{BaseConfig, only, parse, positive, text_config};
use crate::layers::kda::{Kda, KdaConfig};
use crate::layers::mixer::Mixer;
use crate::layers::mla::{Mla, MlaConfig, MlaVariant, Sparsity};
use crate::layers::mlp::{Mlp, MlpNames};
use crate::layers::moe::{Latent, Moe};
use crate::layers::norm::rms_norm;
use crate::layers::residual::{AttentionResidual, INPUT_NORM, POST_ATTENTION_NORM};
use crate::layers::router::{Choice, Router, Routing, Scoring};
use crate::quant::Role;
use crate::scope::{ExpertShape, Scope};
use crate::transformer::{Block, EmbeddingAndHead, FeedForward, Transformer};

/// The publisher's code fixes this for the norms inside MLA.
const LATENT_EPSILON: f32 = 1e-6;

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    rms_norm_eps: f32,
    attn_res_block_size: usize,
    linear_attn_config: LayerLists,
    #[serde(default)]
    mla_use_output_gate: bool,
    activation_situ_beta: f32,
    activation_situ_linear_beta: f32,
    first_k_dense_replace: usize,
    intermediate_size: usize,
    moe_intermediate_size: usize,
    routed_expert_hidden_size: Option<usize>,
    #[serde(default)]
    latent_moe_use_norm: bool,
    num_experts: usize,
    num_experts_per_token: usize,
    num_shared_experts: Option<usize>,
    num_expert_group: Option<usize>,
    topk_group: Option<usize>,
    moe_renormalize: bool,
    routed_scaling_factor: f32,
}

/// These count layers from 1.
#[derive(Deserialize)]
struct LayerLists {
    kda_layers: Vec<usize>,
    full_attn_layers: Vec<usize>,
}

/// K3.1 has the same tensors and more, so it would load and then answer wrongly.
pub fn refuse_successor(json: &Value) -> Result<()> {
    let is_k3 = matches!(json["model_type"].as_str(), Some("kimi_k3" | "kimi_linear"));
    let sparse = |config: &Value| is_k3 && !config["dsa_config"].is_null();
    ensure!(
        json["model_type"] != "kimi_k31" && !sparse(json) && !sparse(text_config(json)),
        "this is Kimi K3.1, whose sparse attention is not supported; use Kimi K3 (moonshotai/Kimi-K3)"
    );
    Ok(())
}

pub fn declare(json: &Value, root: &Scope) -> Result<Model> {
    let json = text_config(json);
    only(json, "hidden_act", "situ")?;
    only(json, "mla_use_nope", true)?;
    only(json, "moe_layer_freq", 1)?;
    only(json, "moe_router_activation_func", "sigmoid")?;
    let (config, base): (Config, BaseConfig) = (parse(json)?, parse(json)?);
    let (mla, kda): (MlaConfig, KdaConfig) = (parse(json)?, parse(&json["linear_attn_config"])?);
    let (hidden, epsilon, period) =
        (config.hidden_size, config.rms_norm_eps, config.attn_res_block_size);
    positive(&[("attn_res_block_size", period)])?;
    let activation = config.activation()?;

    root.skip("vision_tower.");
    root.skip("mm_projector.");
    let is_text_only = root.has("model.embed_tokens.weight") == Some(true);
    let text = if is_text_only { root.clone() } else { root.at("language_model") };
    let model = text.at("model");
    let blocks = model.at("layers").layers(base.num_hidden_layers, |layer, scope| {
        let own = scope.at("self_attn");
        let mixer: Box<dyn Mixer> = if config.linear_attn_config.is_kda(layer)? {
            Box::new(Kda::new(&own, &kda, hidden, epsilon)?)
        } else {
            let gated = config.mla_use_output_gate;
            let variant = MlaVariant {
                epsilon: LATENT_EPSILON,
                rope: None,
                gated,
                sparsity: Sparsity::Dense,
            };
            Box::new(Mla::new(&own, &mla, variant)?)
        };
        let feed_forward: FeedForward = if layer < config.first_k_dense_replace {
            let inner = config.intermediate_size;
            Mlp::new(&scope.at("mlp"), MlpNames::PROJECTIONS, hidden, inner, activation).into()
        } else {
            config.moe(&scope.at("block_sparse_moe"), layer, activation)?.into()
        };
        let finished = layer / period + 1;
        let residual =
            |name, norm| AttentionResidual::new(&scope, name, norm, hidden, epsilon, finished);
        let mut first = residual("self_attention_res", INPUT_NORM);
        first.restarts = layer.is_multiple_of(period);
        Ok(Block::new(first, mixer, residual("mlp_res", POST_ATTENTION_NORM), feed_forward))
    })?;
    let finished = blocks.len().div_ceil(period);
    let exit = AttentionResidual::new(&model, "output_attn_res", "norm", hidden, epsilon, finished);
    let ends = EmbeddingAndHead::new(&base, &model.at("embed_tokens"), &text.at("lm_head"), exit);
    Ok(Transformer::new(&base, ends, blocks)?.into())
}

impl LayerLists {
    fn is_kda(&self, layer: usize) -> Result<bool> {
        match [&self.kda_layers, &self.full_attn_layers].map(|list| list.contains(&(layer + 1))) {
            [kda, full] if kda != full => Ok(kda),
            _ => bail!(
                "config.json must list layer {} in one of kda_layers and full_attn_layers",
                layer + 1
            ),
        }
    }
}

impl Config {
    fn activation(&self) -> Result<Activation> {
        let (gate_cap, up_cap) = (self.activation_situ_beta, self.activation_situ_linear_beta);
        ensure!(
            [gate_cap, up_cap].iter().all(|cap| *cap > 0.0 && cap.is_finite()),
            "config.json's activation_situ_beta and activation_situ_linear_beta must be positive"
        );
        Ok(Activation::Situ { gate_cap, up_cap })
    }

    fn moe(&self, scope: &Scope, layer: usize, activation: Activation) -> Result<Moe> {
        let (count, hidden, inner) =
            (self.num_experts, self.hidden_size, self.moe_intermediate_size);
        let width = self.routed_expert_hidden_size.unwrap_or(hidden);
        scope.experts(
            layer,
            ExpertShape { count, width, inner, activation },
            MlpNames::NUMBERED.experts(scope),
        );
        let latent = self.routed_expert_hidden_size.map(|width| Latent {
            down: scope.linear("routed_expert_down_proj", width, hidden, Role::Bulk),
            norm: self
                .latent_moe_use_norm
                .then(|| rms_norm(scope, "routed_expert_norm", width, self.rms_norm_eps)),
            up: scope.linear("routed_expert_up_proj", hidden, width, Role::Bulk),
        });
        let routing = Routing {
            scale: self.routed_scaling_factor,
            groups: self.num_expert_group.unwrap_or(1),
            top_groups: self.topk_group.unwrap_or(1),
            ..Routing::new(
                count,
                self.num_experts_per_token,
                Scoring::Sigmoid,
                self.moe_renormalize,
            )
        };
        let bias = Choice::Biased(scope.vector("gate.e_score_correction_bias", &[count]));
        let router = Router::new(&scope.at("gate"), hidden, routing, bias)?;
        let shared = self.num_shared_experts.filter(|&shared| shared > 0).map(|shared| {
            Mlp::new(
                &scope.at("shared_experts"),
                MlpNames::PROJECTIONS,
                hidden,
                shared * inner,
                activation,
            )
        });
        Ok(Moe { latent, ..Moe::new(router, shared) })
    }
}
