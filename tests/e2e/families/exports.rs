//! Re-uploads whose tensors are renamed, regrouped or pruned.

use std::collections::BTreeMap;
use std::fs;

use coli_checkpoint::Checkpoint;
use coli_testkit::checkpoints::{Tensor, safetensors};
use serde_json::Value;

use super::configs::resaved;
use super::pinned::is_pinned;
use crate::support::{Outcome, Sandbox, bits, fixture, read_json};

/// A fixture's tensors, with their layers and experts in order.
fn tensors(name: &str) -> Vec<Tensor> {
    let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
    let tensors = checkpoint.tensors().map(|(name, tensor)| {
        let (dtype, bytes) =
            (tensor.dtype.to_string().leak(), checkpoint.read(tensor.extent).unwrap());
        Tensor::new(name, dtype, &tensor.shape, bytes)
    });
    let mut tensors: Vec<_> = tensors.collect();
    tensors.sort_by_key(|tensor| (expert_of(&tensor.name), tensor.name.clone()));
    tensors
}

fn expert_of(name: &str) -> Option<usize> {
    name.split_once(".experts.")?.1.split('.').next()?.parse().ok()
}

fn config(name: &str) -> Value {
    read_json(&fixture(name).join("config.json"))
}

/// The logits of a model of these parts, for the tokens of the fixture `name`.
fn logits(name: &str, config: &Value, tensors: &[Tensor]) -> Vec<f32> {
    let sandbox = Sandbox::new();
    let model = sandbox.path("export");
    fs::create_dir(&model).unwrap();
    fs::write(model.join("model.safetensors"), safetensors(tensors)).unwrap();
    fs::write(model.join("config.json"), config.to_string()).unwrap();
    sandbox.score(&model, &fixture(name).join("tokens.json")).args(["--threads", "1"]).succeeds();
    sandbox.written_logits()
}

/// Each pair replaces a part of the names, which start with `^`. An empty part drops the tensor.
fn renamed(name: &str, changes: &[(&str, &str)]) -> Vec<Tensor> {
    let rename = |tensor: Tensor| {
        let name = changes.iter().try_fold(format!("^{}", tensor.name), |name, (from, to)| {
            (!to.is_empty() || !name.contains(from)).then(|| name.replace(from, to))
        })?;
        Some(Tensor { name: name[1..].into(), ..tensor })
    };
    tensors(name).into_iter().filter_map(rename).collect()
}

#[test]
fn text_only_exports_give_the_same_logits() {
    let in_model: &[_] = &[("visual.", ""), ("model.language_model.", "model.")];
    let cases = [
        ("glm-5.3-flash", in_model),
        ("qwen3.6", in_model),
        ("qwen3.8-flash-next", in_model),
        ("inkling", &[("visual.", ""), ("audio.", "")]),
        ("kimi-k3", &[("vision_tower.", ""), ("mm_projector.", ""), ("^language_model.", "^")]),
    ];
    for (name, changes) in cases {
        let whole = resaved().get(name).cloned().unwrap_or_else(|| config(name));
        assert!(
            is_pinned(name, &logits(name, &whole["text_config"], &renamed(name, changes))),
            "{name}"
        );
    }
}

#[test]
fn the_names_that_transformers_saves_give_the_same_logits() {
    let v4: &[_] = &[
        ("^mtp.", ""),
        ("^layers.", "^model.layers."),
        ("^embed.", "^model.embed_tokens."),
        ("^norm.", "^model.norm."),
        ("^hc_head_", "^model.hc_head.hc_"),
        ("attn.kv_norm.", "attn.norm."),
    ];
    let granite: &[_] = &[
        ("input_linear.weight", "experts.gate_up_proj"),
        ("output_linear.weight", "experts.down_proj"),
        ("router.layer.", "router."),
    ];
    for (name, changes) in [("deepseek-v4-flash", v4), ("granitemoe", granite)] {
        assert!(
            is_pinned(name, &logits(name, &resaved()[name], &renamed(name, changes))),
            "{name}"
        );
    }
}

#[test]
fn stacked_experts_give_the_same_logits() {
    for (name, [gate, up]) in [("glm-4.5", ["gate_proj", "up_proj"]), ("mixtral", ["w1", "w3"])] {
        let (parts, mut others): (Vec<_>, Vec<_>) = renamed(name, &[("block_sparse_moe", "mlp")])
            .into_iter()
            .partition(|tensor| expert_of(&tensor.name).is_some());
        let mut stacks = BTreeMap::<String, Tensor>::new();
        // The names put each gate before its up.
        for part in parts {
            let (layer, own) = part.name.split_once(".experts.").unwrap();
            let is_input = own.contains(gate) || own.contains(up);
            let stack =
                format!("{layer}.experts.{}_proj", if is_input { "gate_up" } else { "down" });
            let rows = part.shape[0] * (1 + usize::from(is_input));
            let empty = Tensor::new(&stack, part.dtype, &[0, rows, part.shape[1]], Vec::new());
            let stack = stacks.entry(stack).or_insert(empty);
            stack.shape[0] = expert_of(&part.name).unwrap() + 1;
            stack.bytes.extend(part.bytes);
        }
        others.extend(stacks.into_values());
        assert!(is_pinned(name, &logits(name, &config(name), &others)), "{name}");
    }
}

/// A bias that bars some experts leaves the weights of the others as they are.
#[test]
fn a_pruned_model_answers_as_the_whole_one_that_never_chooses_the_rest() {
    let (name, kept, mut config) = ("glm-4.5", 5, config("glm-4.5"));
    let (mut barred, mut pruned) = (tensors(name), tensors(name));
    let is_bias = |tensor: &Tensor| tensor.name.ends_with("e_score_correction_bias");
    for bias in barred.iter_mut().filter(|tensor| is_bias(tensor)) {
        assert!(bias.dtype == "F32" && bias.shape[0] > kept);
        bias.bytes[4 * kept..].as_chunks_mut().0.fill((-100_f32).to_le_bytes());
    }
    let expected = logits(name, &config, &barred);
    pruned.retain(|tensor| expert_of(&tensor.name).is_none_or(|expert| expert < kept));
    for router in pruned.iter_mut().filter(|tensor| tensor.name.contains(".mlp.gate.")) {
        router.bytes.truncate(router.bytes.len() / router.shape[0] * kept);
        router.shape[0] = kept;
    }
    config["n_routed_experts"] = kept.into();
    assert!(
        bits(&logits(name, &config, &pruned)) == bits(&expected) && !is_pinned(name, &expected)
    );
}
