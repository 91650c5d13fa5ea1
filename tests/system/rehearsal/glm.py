"""GLM-5.2's FP8 release, and colibri's int4 container with groups of 64, whose shards follow it."""

from collections.abc import Iterator
from pathlib import Path

from sparse import Folder, Tensor

HIDDEN, INNER, VOCAB, LAYERS, EXPERTS = 6144, 2048, 154_880, 78, 256
SHARD_BYTES = 5 << 30
INDEXED = [0, 1, *range(2, LAYERS + 1, 4)]

CONFIG = {
    "model_type": "glm_moe_dsa",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1 << 20,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_theta": 8_000_000, "rope_type": "default"},
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "indexer_types": ["full" if layer in INDEXED else "shared" for layer in range(LAYERS)],
    "first_k_dense_replace": 3,
    "intermediate_size": 12_288,
    "moe_intermediate_size": INNER,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def weights_of_layer(layer: int) -> Iterator[tuple[str, Tensor]]:
    """As the FP8 release has them, without their scales and the `.weight` of their names."""

    def mlp(name: str, inner: int) -> Iterator[tuple[str, Tensor]]:
        yield f"{name}.gate_proj", Tensor("F8_E4M3", (inner, HIDDEN))
        yield f"{name}.up_proj", Tensor("F8_E4M3", (inner, HIDDEN))
        yield f"{name}.down_proj", Tensor("F8_E4M3", (HIDDEN, inner))

    yield "input_layernorm", Tensor("BF16", (HIDDEN,))
    yield "post_attention_layernorm", Tensor("BF16", (HIDDEN,))
    yield "self_attn.q_a_layernorm", Tensor("BF16", (2048,))
    yield "self_attn.kv_a_layernorm", Tensor("BF16", (512,))
    yield "self_attn.q_a_proj", Tensor("F8_E4M3", (2048, HIDDEN))
    yield "self_attn.q_b_proj", Tensor("F8_E4M3", (16_384, 2048))
    yield "self_attn.kv_a_proj_with_mqa", Tensor("F8_E4M3", (576, HIDDEN))
    yield "self_attn.kv_b_proj", Tensor("F8_E4M3", (28_672, 512))
    yield "self_attn.o_proj", Tensor("F8_E4M3", (HIDDEN, 16_384))
    if layer in INDEXED:
        yield "self_attn.indexer.wq_b", Tensor("F8_E4M3", (4096, 2048))
        yield "self_attn.indexer.wk", Tensor("F8_E4M3", (128, HIDDEN))
        yield "self_attn.indexer.weights_proj", Tensor("BF16", (32, HIDDEN))
        yield "self_attn.indexer.k_norm", Tensor("BF16", (128,))
        yield "self_attn.indexer.k_norm.bias", Tensor("BF16", (128,))
    if layer < 3:
        yield from mlp("mlp", 12_288)
        return
    yield "mlp.gate", Tensor("BF16", (EXPERTS, HIDDEN))
    yield "mlp.gate.e_score_correction_bias", Tensor("F32", (EXPERTS,))
    yield from mlp("mlp.shared_experts", INNER)
    for expert in range(EXPERTS):
        yield from mlp(f"mlp.experts.{expert}", INNER)
    if layer == LAYERS:
        yield "eh_proj", Tensor("BF16", (HIDDEN, 2 * HIDDEN))
        for norm in ["enorm", "hnorm", "shared_head.norm"]:
            yield norm, Tensor("BF16", (HIDDEN,))


def fp8_shards() -> list[dict[str, Tensor]]:
    tensors = {
        "lm_head.weight": Tensor("BF16", (VOCAB, HIDDEN)),
        "model.embed_tokens.weight": Tensor("BF16", (VOCAB, HIDDEN)),
        "model.norm.weight": Tensor("BF16", (HIDDEN,)),
    }
    for layer in range(LAYERS + 1):
        for name, tensor in weights_of_layer(layer):
            name = f"model.layers.{layer}.{name}" + ("" if name.endswith("bias") else ".weight")
            tensors[name] = tensor
            if tensor.dtype == "F8_E4M3":
                blocks = tuple(-(-side // 128) for side in tensor.shape)
                tensors[f"{name}_scale_inv"] = Tensor("F32", blocks)
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in sorted(tensors.items()):
        if tensor.size() > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.size()
    return shards


def write_fp8(path: Path) -> None:
    folder = Folder(path)
    folder.write_json("config.json", CONFIG)
    for number, shard in enumerate(fp8_shards(), 1):
        folder.write_shard(f"model-{number:05}-of-00141.safetensors", shard)
    folder.write_index()


def converted(name: str, tensor: Tensor, draft: bool) -> dict[str, Tensor]:
    if ".indexer." in name or name.endswith("_scale_inv"):
        return {}
    if len(tensor.shape) == 1 or name.endswith("mlp.gate.weight"):
        return {name: Tensor("F32", tensor.shape)}
    rows, cols = tensor.shape
    int8 = draft or ".layers." not in name
    return {
        name: Tensor("U8", (rows * cols if int8 else rows * cols // 2,)),
        f"{name}.qs": Tensor("F32", (rows if int8 else rows * cols // 64,)),
    }


def write(path: Path) -> Folder:
    folder, main_bytes = Folder(path), 0
    folder.write_json("config.json", CONFIG)
    of_draft: dict[str, Tensor] = {}
    for number, shard in enumerate(fp8_shards()):
        main: dict[str, Tensor] = {}
        for name, tensor in shard.items():
            draft = name.startswith(f"model.layers.{LAYERS}.")
            (of_draft if draft else main).update(converted(name, tensor, draft))
        main_bytes += folder.write_shard(f"out-{number:05}.safetensors", main)
    draft_bytes = folder.write_shard("out-mtp-00000.safetensors", of_draft)
    # The sizes of the published files show that this layout is theirs.
    assert (main_bytes, draft_bytes) == (419_296_541_560, 9_959_321_520), (main_bytes, draft_bytes)
    return folder
