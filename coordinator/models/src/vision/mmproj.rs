//! A tower in llama.cpp's `mmproj` file: the publisher's config from its keys, and its tensors' names.

use anyhow::{Result, ensure};
use coli_checkpoint::gguf::Description;
use serde_json::{Value, json};

use crate::gguf::{NameTable, Names};

/// The starts of the names of a tower's tensors. The file may hold an audio tower too.
pub const PREFIXES: [&str; 2] = ["v.", "mm."];

const NAMES: NameTable = &[
    ("patch_embed.proj", "v.patch_embd"),
    ("patch_embed.proj.weight.1", "v.patch_embd.weight.1"),
    ("pos_embed", "v.position_embd"),
    ("norm1", "ln1"),
    ("norm2", "ln2"),
    ("attn.qkv", "attn_qkv"),
    ("attn.q_norm", "attn_q_norm"),
    ("attn.k_norm", "attn_k_norm"),
    ("attn.proj", "attn_out"),
    ("mlp.linear_fc1", "ffn_up"),
    ("mlp.linear_fc2", "ffn_down"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("merger.norm", "v.post_ln"),
    ("merger.linear_fc1", "mm.0"),
    ("merger.linear_fc2", "mm.2"),
    ("post_layernorm", "v.post_ln"),
    ("downsample", "mm.patch_merger"),
    ("merger.proj", "mm.model.fc"),
    ("merger.post_projection_norm", "mm.post_norm"),
    ("merger.gate_proj", "mm.gate"),
    ("merger.up_proj", "mm.up"),
    ("merger.down_proj", "mm.down"),
];

/// The `vision_config` and the names of a file whose projector must be one of `projectors`.
pub fn adapt(file: Description, projectors: &[&str]) -> Result<(Value, Names)> {
    let key = |name: &str| file.keys.get(&format!("vision.{name}"));
    let projector = key("projector_type").or(file.keys.get("projector_type"));
    let projector = projector.and_then(Value::as_str).unwrap_or_default();
    ensure!(
        projectors.contains(&projector),
        "its projector is {projector:?}, and not {:?}; get the mmproj file that was published with this model",
        projectors[0]
    );
    let rows = |tensor: &str| file.tensors.get(tensor).and_then(|tensor| tensor.shape.first());
    let config = json!({
        "depth": key("block_count"),
        "hidden_size": key("embedding_length"),
        "num_heads": key("attention.head_count"),
        "patch_size": key("patch_size"),
        "spatial_merge_size": key("spatial_merge_size"),
        "out_hidden_size": key("projection_dim"),
        "rms_norm_eps": key("attention.layer_norm_epsilon"),
        "swiglu_limit": key("swiglu_clamp").or(key("swiglu_limit")),
        "intermediate_size": rows("v.blk.0.ffn_up.weight"),
        "projection_intermediate_size": rows("mm.up.weight"),
        "num_position_embeddings": rows("v.position_embd.weight"),
    });
    Ok((config, Names::new(file, vec![NAMES], Vec::new())))
}
