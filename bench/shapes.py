"""Kernels and synthetic layers at frontier models' widths, against what the machine can do."""

import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness import Figure, Setup, benchmark, output_of

# The layers and experts to build of a shape, which make one to three gigabytes.
USUAL_SIZE = (4, 16)
SIZES: dict[str, tuple[int, int]] = {
    "deepseek-v3": (2, 16),
    "gemma-4": (6, 16),
    "glm-4.7": (2, 8),
    "granite-1b": (24, 16),
    "inkling": (2, 8),
    "kimi-k2": (2, 16),
    "kimi-k3": (2, 16),
    "mixtral-8x7b": (2, 2),
    "qwen3-30b": (8, 16),
    "qwen3-next": (8, 16),
    "qwen3.6": (8, 16),
    "qwen4": (8, 16),
}
DEPTH = 4096


def machine(setup: Setup, *flags: str) -> Any:
    words = ["bench", "machine", "--json", "--threads", str(setup.threads), *flags]
    return output_of([str(setup.coli), *words])


def bandwidth_share(setup: Setup, what: str, target: float, tokens: int, *flags: object) -> Figure:
    def weights() -> float:
        result = setup.result("bench", "speed", "--prompt-tokens", 0, "--ngen", tokens, *flags)
        return float(result["stats"]["decode_tok_s"] * result["bytes_per_token"] / 1e9)

    rounds = setup.alternate(
        weights=weights, memory=lambda: machine(setup, "--peaks")["memory_bytes_s"] / 1e9
    )
    share, detail = rounds.ratio("weights", "memory"), f"GB/s: {rounds.describe()}"
    return Figure(f"{what}: share of memory bandwidth", share, target, detail=detail)


@benchmark
def granite(setup: Setup) -> Iterator[Figure]:
    yield bandwidth_share(setup, "int4 Granite", 0.9, 128)


@benchmark
def families(setup: Setup) -> Iterator[Figure]:
    """Every shape that the binary knows, with a head that has its true share of a token."""
    survey = setup.result("plan", "--all")
    for name in sorted(entry["model"] for entry in survey["runs"] + survey["too_large"]):
        layers, experts = SIZES.get(name, USUAL_SIZE)
        size = ("--shape-layers", layers, "--shape-experts", experts, "--shape-cut-vocab")
        yield bandwidth_share(setup, f"{name}, {layers} layers", 0.85, 12, "--shape", name, *size)
        shutil.rmtree(setup.scratch / "state")


@benchmark
def kernels(setup: Setup) -> Iterator[Figure]:
    for kernel in machine(setup)["experts"]:
        name = kernel["format"]
        is_int4 = name.startswith("int4")
        target = 0.8 if is_int4 or name == "mxfp4" else 0.6 if name.startswith("fp8") else None
        detail = f"{kernel['bytes_s'] / 1e9:.1f} GB/s"
        yield Figure(f"{name}: share of bandwidth", kernel["bandwidth_share"], target, None, detail)
        detail = f"96 rows: {kernel['multiply_adds_s'] / 1e9:.0f} G multiply-adds/s"
        most = 1.9 if is_int4 else None
        yield Figure(f"{name}: four rows / one", kernel["four_rows_cost"], None, most, detail)


@benchmark
def glm_attention(setup: Setup) -> Iterator[Figure]:
    """What the context adds to one layer's time, against the multiply-adds that it adds."""
    tokens, heads, key, value, attended = 64, 64, 576, 512, 2048
    indexer = 32 * 128 * DEPTH
    multiply_adds = indexer + heads * (key + value) * (attended - tokens / 2)

    def seconds(depth: int) -> float:
        shape = ("--shape", "glm-5.2", "--shape-layers", 1, "--shape-experts", 8)
        job = ("--prompt-tokens", 0, "--ngen", tokens, "--depth", depth)
        stats = setup.result("bench", "speed", *shape, *job)["stats"]
        return float(stats["seconds"]["attention"] / tokens)

    deep, shallow = partial(seconds, DEPTH), partial(seconds, 0)
    rounds = setup.alternate(
        attention=lambda: multiply_adds / (deep() - shallow()) / 1e9,
        peak=lambda: machine(setup, "--peaks")["f32_multiply_adds_s"] / 1e9,
    )
    detail = f"G multiply-adds/s: {rounds.describe()}"
    yield Figure("share of the f32 peak", rounds.ratio("attention", "peak"), 0.5, detail=detail)


@benchmark
def scaling(setup: Setup) -> Iterator[Figure]:
    """A simulation of one period of each shape's layers at depth 4,096."""
    for name, experts in ("glm-5.2", 16), ("kimi-k3", 16), ("qwen3.6", 32):
        shape = ("--shape", name, "--shape-experts", experts)
        for result in setup.result("bench", "scaling", *shape)["results"]:
            what = f"{name}: simulated efficiency of {result['phase']} on {result['cores']} cores"
            target = 0.85 if result["cores"] == 32 else 0.6
            yield Figure(what, result["efficiency"], target, detail=f"work {result['work']:.2f}×")
        shutil.rmtree(setup.scratch / "state")
