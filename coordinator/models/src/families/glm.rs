//! What the GLM families have in common: the MLPs, the routing and the draft layer, which are
//! DeepSeek V3's too, and the rule by which layers share indexers.

use anyhow::{Result, bail, ensure};
use coli_kernels::Activation;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{BaseConfig, of_layer, only, parse, with_defaults};
use crate::layers::draft_input::{DraftInput, Projection};
use crate::layers::mlp::{Mlp, MlpNames};
use crate::layers::moe::Moe;
use crate::layers::norm::rms_norm;
use crate::layers::residual::PreNorm;
use crate::layers::router::{Choice, Router, Routing, Scoring};
use crate::scope::{ExpertShape, Scope};
use crate::transformer::{Block, EmbeddingAndHead, FeedForward, Transformer};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum MlpType {
    Dense,
    Sparse,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum IndexerType {
    Full,
    Shared,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum IndexerPattern {
    Letters(String),
    List(Vec<IndexerType>),
}

#[derive(Deserialize)]
pub struct GlmConfig {
    hidden_size: usize,
    num_hidden_layers: usize,
    rms_norm_eps: Option<f32>,
    intermediate_size: usize,
    moe_intermediate_size: usize,
    n_routed_experts: usize,
    n_shared_experts: Option<usize>,
    num_experts_per_tok: usize,
    n_group: Option<usize>,
    topk_group: Option<usize>,
    norm_topk_prob: Option<bool>,
    routed_scaling_factor: Option<f32>,
    first_k_dense_replace: Option<usize>,
    mlp_layer_types: Option<Vec<MlpType>>,
    indexer_types: Option<Vec<IndexerType>>,
    index_topk_pattern: Option<IndexerPattern>,
    index_topk_freq: Option<usize>,
    index_skip_topk_offset: Option<usize>,
    num_nextn_predict_layers: Option<usize>,
}

impl GlmConfig {
    pub fn parse(json: &Value) -> Result<Self> {
        only(json, "hidden_act", "silu")?;
        only(json, "scoring_func", "sigmoid")?;
        // Newer versions of `transformers` save this count under another name.
        parse(&with_defaults(json, json!({ "num_nextn_predict_layers": json["num_mtp_layers"] })))
    }

    pub fn epsilon(&self) -> f32 {
        self.rms_norm_eps.unwrap_or(1e-5)
    }

    /// The multi-token prediction (MTP) layer, which is numbered on from the model's `layers`.
    /// `block` declares it around its experts. Its own embedding and head, if any, are copies.
    pub fn drafter(
        &self,
        base: &BaseConfig,
        layers: &Scope,
        ends: &EmbeddingAndHead,
        activation: Activation,
        block: impl FnOnce(&Scope, FeedForward) -> Result<Block>,
    ) -> Option<Transformer> {
        let (layer, hidden) = (self.num_hidden_layers, self.hidden_size);
        (1..self.num_nextn_predict_layers.unwrap_or(0))
            .for_each(|later| layers.at(layer + later).skip(""));
        layers.at(layer).drafter(self.num_nextn_predict_layers, |scope| {
            let norm = |name| rms_norm(scope, name, hidden, self.epsilon());
            let projection = Projection::joined(scope, "eh_proj", hidden);
            let input =
                DraftInput { embedding_norm: norm("enorm"), state_norm: norm("hnorm"), projection };
            let block = block(scope, self.moe(scope, layer, activation)?.into())?;
            ends.drafter(base, input, block, PreNorm::from(norm("shared_head.norm")))
        })
    }

    /// Whether the layer has an indexer of its own. If not, some layer below must have had one.
    pub fn indexes(&self, layer: usize, any_below: bool) -> Result<bool> {
        let kind = match (&self.indexer_types, &self.index_topk_pattern) {
            (Some(list), _) | (_, Some(IndexerPattern::List(list))) => {
                of_layer("indexer_types", list, layer)?
            }
            (_, Some(IndexerPattern::Letters(letters))) => {
                match of_layer("index_topk_pattern", letters.as_bytes(), layer)? {
                    b'F' => IndexerType::Full,
                    b'S' => IndexerType::Shared,
                    _ => bail!("config.json's index_topk_pattern may hold only F and S"),
                }
            }
            (None, None) => {
                let since = (layer + 1).saturating_sub(self.index_skip_topk_offset.unwrap_or(2));
                let full = since.is_multiple_of(self.index_topk_freq.unwrap_or(1).max(1));
                if full { IndexerType::Full } else { IndexerType::Shared }
            }
        };
        ensure!(
            kind == IndexerType::Full || any_below,
            "config.json has layer {layer} share an indexer, but no layer below has one"
        );
        Ok(kind == IndexerType::Full)
    }

    /// Declares the layer's MLP or its experts, given the layer's own scope.
    pub fn feed_forward(
        &self,
        scope: &Scope,
        layer: usize,
        activation: Activation,
    ) -> Result<FeedForward> {
        let dense = match &self.mlp_layer_types {
            Some(list) => of_layer("mlp_layer_types", list, layer)? == MlpType::Dense,
            None => layer < self.first_k_dense_replace.unwrap_or(3),
        };
        if !dense {
            return Ok(self.moe(scope, layer, activation)?.into());
        }
        let (hidden, inner) = (self.hidden_size, self.intermediate_size);
        Ok(Mlp::new(&scope.at("mlp"), MlpNames::PROJECTIONS, hidden, inner, activation).into())
    }

    pub fn moe(&self, scope: &Scope, layer: usize, activation: Activation) -> Result<Moe> {
        let (scope, names) = (scope.at("mlp"), MlpNames::PROJECTIONS);
        let (count, hidden, inner) =
            (self.n_routed_experts, self.hidden_size, self.moe_intermediate_size);
        scope.experts(
            layer,
            ExpertShape { count, width: hidden, inner, activation },
            names.experts(&scope),
        );
        let renormalise = self.norm_topk_prob.unwrap_or(true);
        let routing = Routing {
            scale: self.routed_scaling_factor.unwrap_or(2.5),
            groups: self.n_group.unwrap_or(1),
            top_groups: self.topk_group.unwrap_or(1),
            ..Routing::new(count, self.num_experts_per_tok, Scoring::Sigmoid, renormalise)
        };
        let gate = scope.at("gate");
        let bias = Choice::Biased(gate.vector("e_score_correction_bias", &[count]));
        let shared = self.n_shared_experts.unwrap_or(1) * inner;
        let shared = (shared > 0)
            .then(|| Mlp::new(&scope.at("shared_experts"), names, hidden, shared, activation));
        Ok(Moe::new(Router::new(&gate, hidden, routing, bias)?, shared))
    }
}
