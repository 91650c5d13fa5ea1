//! Each family's GGUF against the logits of its publisher's checkpoint.

use coli_checkpoint::Checkpoint;
use coli_testkit::gguf::{Gguf, Tensor};
use serde_json::json;

use super::{experts_of, load, stacked_experts};
use crate::families::drafter::{draft_logits, drafting};
use crate::families::sequences::open;
use crate::families::{encodings, errors, largest_difference, median_error};
use crate::support::{Outcome, Sandbox, bits, fixture};

/// A file that was committed without its experts, with those of the fixture `name`.
fn completed(file: &str, name: &str, joins_gate_and_up: bool) -> Gguf {
    let mut file = load(&format!("gguf/{file}.dense.gguf"));
    file.tensors.extend(experts_of(name, joins_gate_and_up));
    file
}

#[track_caller]
fn assert_matches(file: &Gguf, name: &str) {
    let sandbox = Sandbox::new();
    let logits = sandbox.logits_on(sandbox.save("model.gguf", &file.bytes()), name, &["--exact"]);
    let worst = errors(name, &logits, largest_difference).pop().unwrap();
    assert!(worst <= 2e-3, "off by {worst}");
}

/// Once `file` has the draft layer that the converter wrote for `converted`, it drafts as `name` does.
#[track_caller]
fn assert_drafts(mut file: Gguf, converted: &str, name: &str) {
    file.tensors.extend(load(&format!("gguf/drafts/{converted}.draft.gguf")).tensors);
    file.tensors.extend(stacked_experts(name, false, true));
    let sandbox = Sandbox::new();
    let [ours, expected] = [sandbox.save("model.gguf", &file.bytes()), fixture(name)]
        .map(|model| draft_logits(&open(&model, drafting()), name));
    let worst = largest_difference(&ours, &expected);
    assert!(worst <= 2e-3, "the drafter is off by {worst}");
}

#[test]
fn drafters() {
    for (converted, name) in [
        ("qwen3.6-fused", "qwen3.6"),
        ("qwen3.8-flash-next-merged", "qwen3.8-flash-next"),
        ("glm-5.3-flash", "glm-5.3-flash"),
    ] {
        assert_drafts(completed(converted, name, false), converted, name);
    }
    assert_drafts(refilled("glm-4.5", 3, ""), "glm-4.5", "glm-4.5");
}

#[test]
fn granitemoe() {
    assert_matches(&load("gguf/granitemoe.gguf"), "granitemoe");
}

#[test]
fn glm_5_2() {
    assert_matches(&load("gguf/glm-5.2.gguf"), "glm-5.2");
}

#[test]
fn glm_5_3() {
    assert_matches(&completed("glm-5.3-flash", "glm-5.3-flash", false), "glm-5.3-flash");
}

#[test]
fn kimi_k3() {
    assert_matches(&completed("kimi-k3", "kimi-k3", false), "kimi-k3");
}

#[test]
fn olmoe() {
    assert_matches(&completed("olmoe", "olmoe", false), "olmoe");
}

#[test]
fn qwen3_6_with_joined_tensors() {
    assert_matches(&completed("qwen3.6-fused", "qwen3.6", true), "qwen3.6");
}

fn qwen3_8() -> Gguf {
    completed("qwen3.8-flash-next-merged", "qwen3.8-flash-next", false)
}

#[test]
fn qwen3_8_with_joined_tensors() {
    assert_matches(&qwen3_8(), "qwen3.8-flash-next");
}

/// The converter drops the fixture's window, which no published Mixtral has.
#[test]
fn mixtral() {
    let mut file = completed("mixtral", "mixtral", false);
    file.keys.insert("llama.attention.sliding_window".into(), 20.into());
    assert_matches(&file, "mixtral");
}

/// The converter rounded its FP8 matrices to Q8_0, so it is held to the bound for rounding.
#[test]
fn deepseek_v4() {
    let (sandbox, name) = (Sandbox::new(), "deepseek-v4-flash");
    let logits = |flags| sandbox.logits_on(fixture("gguf/deepseek-v4-flash.gguf"), name, flags);
    let median = median_error(name, &logits(&["--exact"]));
    assert!(median <= 0.04, "a median error of {median}");
    assert!(bits(&logits(&[])) == bits(&logits(&["--chunk", "50", "--cap", "0"])));
}

/// The dense tensors of a fixture that `names` lists, in f32. `names` has words `THEIRS=OURS`, in
/// which `*` is a layer's number. `OURS` as `GATE|UP` takes alternate rows.
fn renamed(name: &str, names: &str) -> Vec<Tensor> {
    let (checkpoint, mut tensors) = (Checkpoint::open(&fixture(name)).unwrap(), Vec::new());
    for pair in names.split_whitespace() {
        for layer in 0..if pair.contains('*') { 4 } else { 1 } {
            let pair = pair.replace('*', &layer.to_string());
            let (theirs, ours) = pair.split_once('=').unwrap();
            let found = checkpoint
                .tensors()
                .find(|(name, _)| name.ends_with(theirs) && !name.contains("mtp."));
            let Some((theirs_in_full, tensor)) = found else { continue };
            let values = encodings::values(&checkpoint, theirs_in_full);
            let (parts, cols) = (ours.split('|').count(), *tensor.shape.last().unwrap());
            let mut shape: Vec<_> = tensor.shape.iter().map(|&size| size as u64).collect();
            shape.iter_mut().rev().skip(1).take(1).for_each(|rows| *rows /= parts as u64);
            for (part, ours) in ours.split('|').enumerate() {
                let rows: Vec<_> = values.chunks(cols).skip(part).step_by(parts).collect();
                let block =
                    if theirs.starts_with('.') { format!("blk.{layer}.") } else { "".into() };
                tensors.push(Tensor::floats(block + ours, &shape, &rows.concat()));
            }
        }
    }
    tensors.extend(experts_of(name, false));
    tensors
}

fn with_keys(architecture: &str, keys: serde_json::Value, tensors: Vec<Tensor>) -> Gguf {
    let mut file = Gguf::new(json!({ "general.architecture": architecture }), tensors);
    let keys = Gguf::new(keys, Vec::new()).keys.into_iter();
    file.keys.extend(keys.map(|(key, value)| (format!("{architecture}.{key}"), value)));
    file
}

/// A file that was committed without its large matrices, with those of the fixture `name`.
/// `own` adds to the names that most families have.
fn refilled(name: &str, layers: usize, own: &str) -> Gguf {
    let common = "lm_head.weight=output.weight
        .*.self_attn.q_proj.weight=attn_q.weight .*.self_attn.k_proj.weight=attn_k.weight
        .*.self_attn.v_proj.weight=attn_v.weight .*.self_attn.o_proj.weight=attn_output.weight
        .*.mlp.gate_proj.weight=ffn_gate.weight .*.mlp.up_proj.weight=ffn_up.weight
        .*.mlp.down_proj.weight=ffn_down.weight
        .*.mlp.shared_experts.gate_proj.weight=ffn_gate_shexp.weight
        .*.mlp.shared_experts.up_proj.weight=ffn_up_shexp.weight
        .*.mlp.shared_experts.down_proj.weight=ffn_down_shexp.weight";
    let (mut file, draft) = (load(&format!("gguf/{name}.small.gguf")), format!("blk.{layers}."));
    let tensors = renamed(name, &format!("{common} {own}"));
    file.tensors.extend(tensors.into_iter().filter(|tensor| !tensor.name.starts_with(&draft)));
    file
}

#[test]
fn glm_4_5() {
    assert_matches(&refilled("glm-4.5", 3, ""), "glm-4.5");
}

#[test]
fn minimax_m2() {
    assert_matches(&refilled("minimax-m2", 3, ""), "minimax-m2");
}

#[test]
fn deepseek_v3() {
    let names = ".*.self_attn.q_a_proj.weight=attn_q_a.weight
        .*.self_attn.q_b_proj.weight=attn_q_b.weight .*.self_attn.kv_b_proj.weight=attn_kv_b.weight
        .*.self_attn.kv_a_proj_with_mqa.weight=attn_kv_a_mqa.weight";
    assert_matches(&refilled("deepseek-v3", 3, names), "deepseek-v3");
}

#[test]
fn qwen3_next_in_the_newer_layout_and_the_older() {
    let names = ".*.linear_attn.out_proj.weight=ssm_out.weight
        .*.mlp.shared_expert.gate_proj.weight=ffn_gate_shexp.weight
        .*.mlp.shared_expert.up_proj.weight=ffn_up_shexp.weight
        .*.mlp.shared_expert.down_proj.weight=ffn_down_shexp.weight";
    assert_matches(&refilled("qwen3-next", 4, names), "qwen3-next");
    assert_drafts(refilled("qwen3-next", 4, names), "qwen3-next", "qwen3-next");
    let names = format!("{names} .*.linear_attn.in_proj_qkvz.weight=ssm_in.weight");
    let mut older = refilled("qwen3-next", 4, &names);
    older.tensors.retain(|it| !it.name.contains("attn_qkv") && !it.name.contains("attn_gate"));
    assert_matches(&older, "qwen3-next");
}

#[test]
fn qwen3_moe() {
    let names = "lm_head.weight=output.weight embed_tokens.weight=token_embd.weight
        model.norm.weight=output_norm.weight .*.input_layernorm.weight=attn_norm.weight
        .*.post_attention_layernorm.weight=ffn_norm.weight .*.mlp.gate.weight=ffn_gate_inp.weight
        .*.self_attn.q_proj.weight=attn_q.weight .*.self_attn.k_proj.weight=attn_k.weight
        .*.self_attn.v_proj.weight=attn_v.weight .*.self_attn.o_proj.weight=attn_output.weight
        .*.self_attn.q_norm.weight=attn_q_norm.weight .*.self_attn.k_norm.weight=attn_k_norm.weight
        .*.mlp.gate_proj.weight=ffn_gate.weight .*.mlp.up_proj.weight=ffn_up.weight
        .*.mlp.down_proj.weight=ffn_down.weight";
    let keys = json!({
        "block_count": 3, "context_length": 4096, "embedding_length": 96,
        "feed_forward_length": 160, "expert_feed_forward_length": 32, "expert_count": 7,
        "expert_used_count": 2, "attention.head_count": 6, "attention.head_count_kv": 2,
        "attention.key_length": 24, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6,
    });
    assert_matches(&with_keys("qwen3moe", keys, renamed("qwen3-moe", names)), "qwen3-moe");
}

/// The converter drops the fixture's limit, which in the published models is the 7 that is implied.
fn gpt_oss_with_its_limit() -> Gguf {
    let mut file = load("gguf/gpt-oss.gguf");
    file.keys.insert("gpt-oss.swiglu_clamp_exp".into(), 1.5.into());
    file
}

#[test]
fn gpt_oss() {
    assert_matches(&gpt_oss_with_its_limit(), "gpt-oss");
}

#[test]
fn gpt_oss_under_ollamas_names() {
    let Gguf { keys, mut tensors } = gpt_oss_with_its_limit();
    let lacked = ["scaling.type", "yarn_", "expert_feed_forward_length"];
    let keys = keys.into_iter().filter(|(key, _)| !lacked.iter().any(|part| key.contains(part)));
    let keys = keys.filter_map(|(key, value)| Some((key.strip_prefix("gpt-oss.")?.into(), value)));
    for Tensor { name, .. } in &mut tensors {
        *name = name.replace("attn_output", "attn_out").replace("sinks.weight", "sinks");
        *name = name.replace("post_attention_norm", "ffn_norm");
    }
    let keys = serde_json::Value::Object(keys.collect());
    assert_matches(&with_keys("gptoss", keys, tensors), "gpt-oss");
}

#[test]
fn gemma_4() {
    let of_layers = "input_layernorm.weight=attn_norm.weight layer_scalar=layer_output_scale.weight
        post_attention_layernorm.weight=post_attention_norm.weight
        pre_feedforward_layernorm.weight=ffn_norm.weight
        pre_feedforward_layernorm_2.weight=pre_ffw_norm_2.weight
        post_feedforward_layernorm.weight=post_ffw_norm.weight
        post_feedforward_layernorm_1.weight=post_ffw_norm_1.weight
        post_feedforward_layernorm_2.weight=post_ffw_norm_2.weight
        self_attn.q_proj.weight=attn_q.weight self_attn.k_proj.weight=attn_k.weight
        self_attn.v_proj.weight=attn_v.weight self_attn.o_proj.weight=attn_output.weight
        self_attn.q_norm.weight=attn_q_norm.weight self_attn.k_norm.weight=attn_k_norm.weight
        mlp.gate_proj.weight=ffn_gate.weight mlp.up_proj.weight=ffn_up.weight
        mlp.down_proj.weight=ffn_down.weight router.proj.weight=ffn_gate_inp.weight
        router.scale=ffn_gate_inp.scale router.per_expert_scale=ffn_down_exps.scale";
    let mut names =
        "embed_tokens.weight=token_embd.weight model.norm.weight=output_norm.weight".to_owned();
    names
        .extend(of_layers.split_whitespace().flat_map(|pair| [" .language_model.layers.*.", pair]));
    let mut tensors = renamed("gemma-4", &names);
    tensors.retain(|tensor| !tensor.name.ends_with("_exps.weight"));
    tensors.extend(experts_of("gemma-4", true));
    let divisors = [&[1.0; 8][..], &[1e30; 24]].concat();
    tensors.push(Tensor::floats("rope_freqs.weight", &[32], &divisors));
    let keys = json!({
        "block_count": 3, "context_length": 262_144, "embedding_length": 96,
        "feed_forward_length": 128, "expert_feed_forward_length": 32, "expert_count": 8,
        "expert_used_count": 2, "attention.head_count": 4, "attention.head_count_kv": [2, 2, 1],
        "attention.key_length": 64, "attention.key_length_swa": 32,
        "attention.layer_norm_rms_epsilon": 1e-6, "attention.shared_kv_layers": 0,
        "attention.sliding_window": 12, "attention.sliding_window_pattern": [true, true, false],
        "rope.freq_base": 1e4, "rope.freq_base_swa": 1e3, "rope.dimension_count": 64,
        "embedding_length_per_layer_input": 0, "final_logit_softcapping": 3.0,
    });
    assert_matches(&with_keys("gemma4", keys, tensors), "gemma-4");
}

#[test]
fn inkling() {
    let names = "llm.embed.weight=token_embd.weight llm.embed_norm.weight=token_embd_norm.weight
        llm.norm.weight=output_norm.weight llm.unembed.weight=output.weight
        .*.attn_norm.weight=attn_norm.weight .*.mlp_norm.weight=ffn_norm.weight
        .*.attn_sconv.weight=shortconv_attn.weight .*.mlp_sconv.weight=shortconv_mlp.weight
        .*.attn.wq_du.weight=attn_q.weight .*.attn.wk_dv.weight=attn_k.weight
        .*.attn.wv_dv.weight=attn_v.weight .*.attn.wr_du.weight=attn_r.weight
        .*.attn.wo_ud.weight=attn_output.weight .*.attn.rel_logits_proj.proj=attn_rel_proj.weight
        .*.attn.q_norm.weight=attn_q_norm.weight .*.attn.k_norm.weight=attn_k_norm.weight
        .*.attn.k_sconv.weight=shortconv_k.weight .*.attn.v_sconv.weight=shortconv_v.weight
        .*.mlp.w13_dn.weight=ffn_gate.weight|ffn_up.weight .*.mlp.w2_md.weight=ffn_down.weight
        .*.mlp.global_scale=ffn_gscale.weight .*.mlp.gate.global_scale=ffn_gscale.weight
        .*.mlp.gate.weight=ffn_gate_inp.weight .*.mlp.gate.bias=exp_probs_b.bias
        .*.mlp.shared_experts.shared_w13_weight=ffn_gate_shexp.weight|ffn_up_shexp.weight
        .*.mlp.shared_experts.shared_w2_weight=ffn_down_shexp.weight";
    let keys = json!({
        "block_count": 4, "context_length": 1 << 20, "embedding_length": 96,
        "feed_forward_length": 160, "expert_feed_forward_length": 64, "expert_count": 8,
        "expert_used_count": 2, "expert_shared_count": 2, "expert_weights_scale": 8.0,
        "attention.head_count": 4, "attention.head_count_kv": [2, 2, 2, 1],
        "attention.key_length": 32, "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 12, "attention.sliding_window_pattern": [true, true, true, false],
        "d_rel": 16, "rel_extent": 24, "shortconv_kernel": 4, "dense_block_count": 1,
        "logit_scale_denom": 24.0, "log_scaling_n_floor": 10, "log_scaling_alpha": 0.3,
        "unpadded_vocab_size": 118,
    });
    let tensors = renamed("inkling", names);
    assert_matches(&with_keys("inkling", keys, tensors), "inkling");
}

/// Q8_0 with a scale of 1/64 gives values that f32 holds too, so the two files are one model.
#[test]
fn a_table_on_disk_and_a_small_tensor_may_be_quantised() {
    let (sandbox, name) = (Sandbox::new(), "qwen3.8-flash-next");
    let (mut plain, mut quantised) = (qwen3_8(), qwen3_8());
    for own in ["per_layer_token_embd.weight", "blk.1.ple_norm_key.weight"] {
        let index = plain.tensors.iter().position(|tensor| tensor.name == own).unwrap();
        let shape = plain.tensors[index].shape.clone();
        let codes: Vec<_> =
            (0..shape.iter().product()).map(|at: u64| (at * 37 % 251) as u8).collect();
        let values: Vec<_> = codes.iter().map(|&code| f32::from(code as i8) / 64.0).collect();
        plain.tensors[index] = Tensor::floats(own, &shape, &values);
        let bytes = codes.chunks(32).flat_map(|block| [&[0x00, 0x24], block].concat()).collect();
        quantised.tensors[index] = Tensor { name: own.into(), shape, type_id: 8, bytes };
    }
    let [plain, quantised] = [("plain", plain), ("q8", quantised)].map(|(stem, file)| {
        let path = sandbox.save(&format!("{stem}.gguf"), &file.bytes());
        sandbox
            .coli(["convert", "--quant", "int8", "--model", stem, "--repo"])
            .arg(&path)
            .succeeds();
        [path, sandbox.path(stem)].map(|model| bits(&sandbox.logits_on(model, name, &[])))
    });
    assert!(plain == quantised);
}

/// Older files have `kv_b_proj` as the publisher does.
#[test]
fn mla_may_have_its_up_projections_in_one_tensor() {
    let (mut file, whole) =
        (load("gguf/glm-5.2.gguf"), Checkpoint::open(&fixture("glm-5.2")).unwrap());
    file.tensors.retain(|tensor| !tensor.name.contains("_k_b.") && !tensor.name.contains("_v_b."));
    for layer in 0..6 {
        let name = format!("model.layers.{layer}.self_attn.kv_b_proj.weight");
        let bytes = whole.read(whole.require(&name).unwrap().extent).unwrap();
        let name = format!("blk.{layer}.attn_kv_b.weight");
        file.tensors.push(Tensor { name, shape: vec![4 * (32 + 64), 32], type_id: 30, bytes });
    }
    assert_matches(&file, "glm-5.2");
}

#[test]
fn each_nvfp4_expert_has_a_scale_of_its_own() {
    const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let (name, shape) = ("blk.0.ffn_down_exps.weight", [8, 96, 64]);
    let scales: Vec<_> = (1..=8).map(|expert| expert as f32 / 64.0).collect();
    let codes: Vec<_> = (0..8 * 96 * 64_usize).map(|at| (at * at % 251 % 16) as u8).collect();
    let value = |(at, &code): (usize, &u8)| {
        let sign = if code < 8 { 1.0 } else { -1.0 };
        sign * E2M1[usize::from(code % 8)] * scales[at / (96 * 64)]
    };
    let values: Vec<_> = codes.iter().enumerate().map(value).collect();
    // A block has four scales, each of which is 1 here, and a byte has columns j and j + 8.
    let block = |codes: &[u8]| {
        let pairs = codes.chunks(16).flat_map(|run| (0..8).map(|j| run[j] | run[j + 8] << 4));
        [0x38; 4].into_iter().chain(pairs).collect::<Vec<_>>()
    };
    let bytes = codes.chunks(64).flat_map(block).collect();
    let quantised = vec![
        Tensor { name: name.into(), shape: shape.into(), type_id: 40, bytes },
        Tensor::floats("blk.0.ffn_down_exps.scale", &[8], &scales),
        Tensor::floats("blk.0.ffn_down_exps.input_scale", &[8], &[9.0; 8]),
    ];
    let sandbox = Sandbox::new();
    let [plain, quantised] = [vec![Tensor::floats(name, &shape, &values)], quantised].map(|own| {
        let mut file = load("gguf/granitemoe.gguf");
        file.tensors.retain(|tensor| tensor.name != name);
        file.tensors.extend(own);
        sandbox.logits_on(sandbox.save("model.gguf", &file.bytes()), "granitemoe", &["--exact"])
    });
    assert!(largest_difference(&plain, &quantised) <= 2e-3);
}
