"""Kimi K3 as its publisher lays it out. Only the vision tower is made up."""

from pathlib import Path

from sparse import Folder, Tensor

HIDDEN, LATENT, INNER, HEADS_WIDTH = 7168, 3584, 3072, 12_288
VOCAB, LAYERS, EXPERTS, TENSORS = 163_840, 93, 896, 497_220
ATTENDING = [*range(3, LAYERS, 4), 92]

TEXT_CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 1 << 20,
    "rms_norm_eps": 1e-5,
    "attn_res_block_size": 12,
    "linear_attn_config": {
        "full_attn_layers": [layer + 1 for layer in ATTENDING],
        "kda_layers": [layer + 1 for layer in range(LAYERS) if layer not in ATTENDING],
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "num_attention_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_output_gate": True,
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "first_k_dense_replace": 1,
    "intermediate_size": 33_792,
    "routed_expert_hidden_size": LATENT,
    "moe_intermediate_size": INNER,
    "latent_moe_use_norm": True,
    "num_experts": EXPERTS,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "moe_renormalize": True,
    "routed_scaling_factor": 1.0,
}

Shapes = dict[str, tuple[int, ...]]


def weights(prefix: str, shapes: Shapes, dtype: str = "BF16") -> dict[str, Tensor]:
    return {f"{prefix}{name}.weight": Tensor(dtype, shape) for name, shape in shapes.items()}


def mlp(prefix: str, inner: int) -> dict[str, Tensor]:
    wide = (inner, HIDDEN)
    return weights(prefix, {"gate_proj": wide, "up_proj": wide, "down_proj": (HIDDEN, inner)})


def attention(layer: int) -> dict[str, Tensor]:
    shapes: Shapes = {"g_proj": (HEADS_WIDTH, HIDDEN), "o_proj": (HIDDEN, HEADS_WIDTH)}
    if layer in ATTENDING:
        shapes |= {"q_a_proj": (1536, HIDDEN), "q_a_layernorm": (1536,)}
        shapes |= {"kv_a_proj_with_mqa": (576, HIDDEN), "kv_a_layernorm": (512,)}
        shapes |= {"q_b_proj": (18_432, 1536), "kv_b_proj": (24_576, 512)}
        return weights("self_attn.", shapes)
    shapes |= {f"{part}_proj": (HEADS_WIDTH, HIDDEN) for part in "qkv"}
    shapes |= {"f_a_proj": (128, HIDDEN), "f_b_proj": (HEADS_WIDTH, 128), "b_proj": (96, HIDDEN)}
    small: Shapes = {f"{part}_conv1d": (HEADS_WIDTH, 1, 4) for part in "qkv"}
    return {
        **weights("self_attn.", shapes),
        **weights("self_attn.", small | {"o_norm": (128,)}, "F32"),
        "self_attn.A_log": Tensor("F32", (128,)),
        "self_attn.dt_bias": Tensor("F32", (HEADS_WIDTH,)),
    }


def mixture() -> dict[str, Tensor]:
    shapes: Shapes = {
        "gate": (EXPERTS, HIDDEN),
        "routed_expert_down_proj": (LATENT, HIDDEN),
        "routed_expert_norm": (LATENT,),
        "routed_expert_up_proj": (HIDDEN, LATENT),
    }
    tensors = weights("", shapes) | mlp("shared_experts.", 2 * INNER)
    tensors["gate.e_score_correction_bias"] = Tensor("F32", (EXPERTS,))
    for expert in range(EXPERTS):
        for name, rows, cols in ("w1", INNER, LATENT), ("w2", LATENT, INNER), ("w3", INNER, LATENT):
            tensors[f"experts.{expert}.{name}.weight_packed"] = Tensor("U8", (rows, cols // 2))
            tensors[f"experts.{expert}.{name}.weight_scale"] = Tensor("U8", (rows, cols // 32))
    return {f"block_sparse_moe.{name}": tensor for name, tensor in tensors.items()}


def residual(name: str) -> Shapes:
    return {f"{name}_res_norm": (HIDDEN,), f"{name}_res_proj": (1, HIDDEN)}


def write(path: Path) -> Folder:
    folder = Folder(path)
    folder.write_json("config.json", {"model_type": "kimi_k3", "text_config": TEXT_CONFIG})

    def shard(number: int, prefix: str, tensors: dict[str, Tensor]) -> None:
        named = {prefix + name: tensor for name, tensor in tensors.items()}
        folder.write_shard(f"model-{number:05}-of-000096.safetensors", named)

    norms: Shapes = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    common, sparse = weights("", norms | residual("self_attention") | residual("mlp")), mixture()
    for layer in range(LAYERS):
        tensors = common | attention(layer) | (sparse if layer else mlp("mlp.", 33_792))
        shard(layer + 1, f"language_model.model.layers.{layer}.", tensors)
    ends: Shapes = {"embed_tokens": (VOCAB, HIDDEN), "norm": (HIDDEN,), **residual("output_attn")}
    head = weights("", {"lm_head": (VOCAB, HIDDEN)})
    shard(94, "language_model.", weights("model.", ends) | head)
    shard(95, "mm_projector.", weights("", {"proj": (HIDDEN, 1024)}))
    rest = range(TENSORS - len(folder.places))
    shard(96, "vision_tower.", weights("", {str(number): (1024, 1024) for number in rest}))
    folder.write_index()

    # The published files' experts start at these offsets within a page.
    firsts = (name for name in folder.places if name.endswith(".experts.0.w1.weight_packed"))
    offsets = {folder.places[name].offset % 4096 for name in firsts}
    assert offsets == {3088, 304, 976, 2280}, offsets
    return folder
