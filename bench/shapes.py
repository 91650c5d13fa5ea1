"""Kernels and synthetic layers at frontier models' widths, against what the machine can do."""

import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness import Figure, Setup, benchmark, output_of

# The share of memory bandwidth to reach, and the layers and experts to build.
SHAPES: dict[str, tuple[float, int, int]] = {
    "glm-5.2": (0.8, 4, 16),
    "kimi-k3": (0.8, 2, 16),
    "qwen3.6": (0.7, 8, 32),
    "deepseek-v4-flash": (0.7, 4, 16),
    "glm-5.3-flash": (0.7, 4, 16),
    "inkling": (0.7, 2, 8),
    "qwen3.8-flash-next": (0.7, 4, 32),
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
    yield bandwidth_share(setup, "int4 Granite", 0.75, 128)


@benchmark
def families(setup: Setup) -> Iterator[Figure]:
    for name, (target, layers, experts) in SHAPES.items():
        flags = ("--shape", name, "--shape-layers", layers, "--shape-experts", experts)
        yield bandwidth_share(setup, f"{name}, {layers} layers", target, 12, *flags)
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
