//! The sizes and formats of well-known models, for planning and timing without their weights.

use std::str::FromStr;

use anyhow::{Result, ensure};
use coli_kernels::format::{BlockScale, Encoding};
use coli_models::{Blueprint, MatrixPlan, Role, TensorKind};
use serde::Deserialize;
use serde_json::{Map, Value};

/// This is enough for one period of every family's pattern of layers.
const SAMPLE_LAYERS: usize = 4;
/// This is more than any family routes a token to, and far more than a processor's caches hold.
const SAMPLE_EXPERTS: usize = 32;

/// Enough different tokens to vary the routes.
const HEADLESS_VOCAB: usize = 1024;

/// A well-known model, whole or cut down to a few layers.
#[derive(Clone, Copy)]
pub struct Shape {
    known: &'static Known,
    /// A shape without a size is the whole model.
    size: Option<Size>,
    vocab: Vocab,
    has_drafter: bool,
}

#[derive(Clone, Copy)]
enum Vocab {
    Whole,
    /// It is cut as far as the layers are.
    Cut,
    Headless,
}

#[derive(Clone, Copy, PartialEq)]
struct Size {
    layers: usize,
    experts: usize,
}

/// A JSON file beside this one.
#[derive(Deserialize)]
struct Description {
    /// Says which sizes no source gives.
    assumed: Option<String>,
    /// The language model's config, without the fields that keep their defaults.
    config: Map<String, Value>,
    /// Replacements for a shape of fewer layers. They take out what is too rare to matter in the
    /// whole, such as leading dense layers, and n-gram tables, of which a token reads a few kB.
    sample: Map<String, Value>,
}

impl Description {
    fn experts_key(&self) -> &'static str {
        let is_used = |key: &&str| self.config.contains_key(*key);
        ["num_experts", "num_local_experts"].into_iter().find(is_used).unwrap_or("n_routed_experts")
    }

    fn size(&self) -> Size {
        let count = |key| self.config[key].as_u64().unwrap_or_default() as usize;
        Size { layers: count("num_hidden_layers"), experts: count(self.experts_key()) }
    }
}

struct Known {
    name: &'static str,
    /// The download whose formats it has.
    download: &'static str,
    description: &'static str,
    expert_encoding: Encoding,
    dense_encoding: fn(&MatrixPlan) -> Encoding,
}

const COLIBRI_INT4: Encoding = Encoding::Colibri { bits: 4, group: 64 };

const KNOWN: &[Known] = &[
    Known {
        name: "glm-5.2",
        download: "colibri's int4 container with groups of 64",
        description: include_str!("glm-5.2.json"),
        expert_encoding: COLIBRI_INT4,
        dense_encoding: |plan| match plan.role {
            Role::Wide => Encoding::F32,
            _ if plan.draft || !plan.slice.tensor.contains("layers.") => {
                Encoding::Colibri { bits: 8, group: 0 }
            }
            _ => COLIBRI_INT4,
        },
    },
    Known {
        name: "kimi-k3",
        download: "moonshotai/Kimi-K3",
        description: include_str!("kimi-k3.json"),
        expert_encoding: Encoding::Mxfp4,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "olmoe",
        download: "allenai/OLMoE-1B-7B-0125-Instruct",
        description: include_str!("olmoe.json"),
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "qwen3.6",
        download: "Qwen/Qwen3.6-35B-A3B",
        description: include_str!("qwen3.6.json"),
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "qwen3.8-flash-next",
        download: "Qwen/Qwen3.8-Flash-Next-FP8",
        description: include_str!("qwen3.8-flash-next.json"),
        expert_encoding: Encoding::Fp8(BlockScale::Bf16),
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "deepseek-v4-flash",
        download: "deepseek-ai/DeepSeek-V4-Flash-0731",
        description: include_str!("deepseek-v4-flash.json"),
        expert_encoding: Encoding::Mxfp4,
        dense_encoding: |plan| {
            fp8_if(names(plan, &[".wq_", "attn.wkv", ".wo_", "shared_experts"]), BlockScale::E8m0)
        },
    },
    Known {
        name: "deepseek-v4.1-flash",
        download: "deepseek-ai/DeepSeek-V4.1-Flash",
        description: include_str!("deepseek-v4.1-flash.json"),
        expert_encoding: Encoding::Mxfp4,
        dense_encoding: |plan| {
            let is_fp8 = names(plan, &[".wq_", "attn.wkv", ".wo_", "shared_experts", "engram"]);
            if is_fp8 { Encoding::Mxfp8 } else { Encoding::Bf16 }
        },
    },
    Known {
        name: "granite-1b",
        download: "ibm-granite/granite-3.1-1b-a400m-instruct",
        description: include_str!("granite-1b.json"),
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "mixtral-8x7b",
        download: "mistralai/Mixtral-8x7B-Instruct-v0.1",
        description: include_str!("mixtral-8x7b.json"),
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "qwen3-30b",
        download: "Qwen/Qwen3-30B-A3B",
        description: include_str!("qwen3-30b.json"),
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "qwen4",
        download: "Qwen/Qwen4-35B-A3B",
        description: include_str!("qwen4.json"),
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "glm-5.3-flash",
        download: "zai-org/GLM-5.3-Flash",
        description: include_str!("glm-5.3-flash.json"),
        expert_encoding: Encoding::Fp8(BlockScale::F32),
        dense_encoding: |plan| {
            let mlp = names(plan, &["mlp."]) && names(plan, &["_proj"]);
            let latent = names(plan, &["q_a_proj", "q_b_proj", "kv_a_proj"]);
            // The output of MLA, which is twice as wide as that of KDA.
            let output = names(plan, &["o_proj"]) && plan.slice.cols() == 16384;
            fp8_if(mlp || latent || output, BlockScale::F32)
        },
    },
    Known {
        name: "inkling",
        download: "thinkingmachines/Inkling-NVFP4",
        description: include_str!("inkling.json"),
        expert_encoding: Encoding::Nvfp4,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "gpt-oss-20b",
        download: "openai/gpt-oss-20b",
        description: include_str!("gpt-oss-20b.json"),
        expert_encoding: Encoding::Mxfp4,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "gpt-oss-120b",
        download: "openai/gpt-oss-120b",
        description: include_str!("gpt-oss-120b.json"),
        expert_encoding: Encoding::Mxfp4,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "gemma-4",
        download: "google/gemma-4-26B-A4B-it",
        description: include_str!("gemma-4.json"),
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "qwen3-next",
        download: "Qwen/Qwen3-Next-80B-A3B-Instruct",
        description: include_str!("qwen3-next.json"),
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "glm-4.5-air",
        download: "zai-org/GLM-4.5-Air",
        description: include_str!("glm-4.5-air.json"),
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "glm-4.7",
        download: "zai-org/GLM-4.7",
        description: include_str!("glm-4.7.json"),
        expert_encoding: Encoding::Bf16,
        dense_encoding: |_| Encoding::Bf16,
    },
    Known {
        name: "deepseek-v3",
        download: "deepseek-ai/DeepSeek-V3",
        description: include_str!("deepseek-v3.json"),
        expert_encoding: Encoding::Fp8(BlockScale::F32),
        dense_encoding: fp8_projections,
    },
    Known {
        name: "kimi-k2",
        download: "moonshotai/Kimi-K2-Instruct",
        description: include_str!("kimi-k2.json"),
        expert_encoding: Encoding::Fp8(BlockScale::F32),
        dense_encoding: fp8_projections,
    },
    Known {
        name: "minimax-m2",
        download: "MiniMaxAI/MiniMax-M2.7",
        description: include_str!("minimax-m2.json"),
        expert_encoding: Encoding::Fp8(BlockScale::F32),
        dense_encoding: |plan| {
            if plan.role == Role::Wide { Encoding::F32 } else { fp8_projections(plan) }
        },
    },
    Known {
        name: "mimo-v2.6",
        download: "XiaomiMiMo/MiMo-V2.6-Flash-RL",
        description: include_str!("mimo-v2.6.json"),
        expert_encoding: Encoding::Mxfp4,
        dense_encoding: |plan| {
            if names(plan, &["o_proj"]) { Encoding::Bf16 } else { fp8_projections(plan) }
        },
    },
];

fn fp8_projections(plan: &MatrixPlan) -> Encoding {
    fp8_if(names(plan, &["_proj"]), BlockScale::F32)
}

fn names(plan: &MatrixPlan, parts: &[&str]) -> bool {
    parts.iter().any(|part| plan.slice.tensor.contains(part))
}

fn fp8_if(is_fp8: bool, scale: BlockScale) -> Encoding {
    if is_fp8 { Encoding::Fp8(scale) } else { Encoding::Bf16 }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::all().find(|shape| shape.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            format!(
                "use one of {}",
                Self::all().map(|shape| shape.name()).collect::<Vec<_>>().join(", ")
            )
        })
    }
}

impl Shape {
    /// Every known shape, at its full size.
    pub fn all() -> impl Iterator<Item = Self> {
        KNOWN.iter().map(|known| Self {
            known,
            size: None,
            vocab: Vocab::Whole,
            has_drafter: false,
        })
    }

    fn description(&self) -> Description {
        serde_json::from_str(self.known.description).expect("a test reads every description")
    }

    pub fn name(&self) -> &'static str {
        self.known.name
    }

    /// The download whose formats this shape has.
    pub fn download(&self) -> &'static str {
        self.known.download
    }

    /// Says which sizes are guessed, if any are.
    pub fn assumed(&self) -> Option<String> {
        self.description().assumed
    }

    /// A few layers at the true widths, with few experts unless told otherwise.
    pub fn sample(self, layers: Option<usize>, experts: Option<usize>) -> Result<Self> {
        let (name, Size { layers: most_layers, experts: most_experts }) =
            (self.name(), self.description().size());
        let (layers, experts) =
            (layers.unwrap_or(SAMPLE_LAYERS), experts.unwrap_or(SAMPLE_EXPERTS.min(most_experts)));
        let least = self.blueprint()?.dimensions.experts_per_token;
        ensure!(
            (1..=most_layers).contains(&layers),
            "--shape-layers of {name} must be 1 to {most_layers}"
        );
        ensure!(
            (least..=most_experts).contains(&experts),
            "--shape-experts of {name} must be {least} to {most_experts}"
        );
        Ok(Self { size: Some(Size { layers, experts }), ..self })
    }

    /// The same with a small vocabulary, for a benchmark that runs no head. That spares gigabytes.
    pub fn headless(self) -> Self {
        Self { vocab: Vocab::Headless, ..self }
    }

    /// The same with a head that takes as much of a token's time as in the whole model.
    pub fn with_cut_vocab(self) -> Self {
        Self { vocab: Vocab::Cut, ..self }
    }

    /// The same with its family's draft layer. The gain from drafts depends on the head's share of
    /// a token's time, so the vocabulary is cut too.
    pub fn with_drafter(self) -> Self {
        Self { has_drafter: true, ..self.with_cut_vocab() }
    }

    /// The name, with the size if it is not the model's own.
    pub fn label(&self) -> String {
        let label = match self.size.filter(|&size| size != self.description().size()) {
            None => self.name().to_owned(),
            Some(Size { layers, experts }) => format!("{}-{layers}x{experts}", self.name()),
        };
        label
            + match self.vocab {
                Vocab::Whole => "",
                Vocab::Cut => "-cut",
                Vocab::Headless => "-headless",
            }
            + if self.has_drafter { "-drafter" } else { "" }
    }

    pub fn config(&self) -> Value {
        let description = self.description();
        let (whole, experts_key) = (description.size(), description.experts_key());
        let (Description { mut config, sample, .. }, size) =
            (description, self.size.unwrap_or(whole));
        if size.layers < whole.layers {
            config.extend(sample);
        }
        config["num_hidden_layers"] = size.layers.into();
        config[experts_key] = size.experts.into();
        let vocab = config["vocab_size"].as_u64().unwrap_or_default() as usize;
        config["vocab_size"] = match self.vocab {
            Vocab::Whole => vocab,
            Vocab::Cut => vocab * size.layers / whole.layers,
            Vocab::Headless => HEADLESS_VOCAB,
        }
        .into();
        if self.has_drafter {
            config.insert("num_nextn_predict_layers".into(), 1.into());
        }
        config.into()
    }

    pub fn blueprint(&self) -> Result<Blueprint> {
        let mut blueprint = Blueprint::from_config(&self.config())?;
        blueprint.set_drafting(self.has_drafter);
        Ok(self.with_formats(blueprint))
    }

    /// Gives a blueprint that was made from a config alone the formats of this shape's download.
    pub(super) fn with_formats(&self, mut blueprint: Blueprint) -> Blueprint {
        for plan in &mut blueprint.matrices {
            plan.encoding = (self.known.dense_encoding)(plan);
        }
        for layer in &mut blueprint.catalog.layers {
            layer.encodings = [self.known.expert_encoding; 3];
        }
        // A table on disk counts as FP8, but a release with BF16 experts has it in BF16 too.
        if self.known.expert_encoding == Encoding::Bf16 {
            let tables = blueprint.tensors.iter_mut().filter(|it| it.kind == TensorKind::OnDisk);
            tables.for_each(|table| table.stored_bytes *= 2);
        }
        blueprint
    }
}
