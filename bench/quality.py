"""What each lossy setting buys, and its KL divergence from Granite as published."""

import json
import math
from array import array
from collections.abc import Iterator
from functools import partial

from harness import GRANITE, Figure, Setup, benchmark

STREAMED = ("--cap", 8, "--disk-limit", 2000)
SHORTCUTS = [
    "--expert-top-k 6",
    "--expert-top-k 4",
    "--expert-top-p 0.85",
    "--expert-top-p 0.7",
    "--cache-route",
    "--cache-route --route-j 4",
    "--expert-budget 6",
]


def divergence(
    setup: Setup, what: str, *flags: object, count: int = 8, at_most: float | None = None
) -> Figure:
    """On the second halves of the first `count` windows."""
    tokens = setup.scratch / "tokens.json"
    tokens.write_text(json.dumps(json.loads(setup.file("tokens").read_text())[: count * 512]))
    windows = ("--tokens", tokens, "--window", 512, "--skip", 256)
    result = setup.result("score", *windows, "--against", GRANITE, *flags)
    detail = f"perplexity {result['perplexity']:.2f}, top token {result['top_agreement']:.1%}"
    if changed := result["stats"]["experts_changed"]:
        detail += f", experts changed {changed:.1%}"
    return Figure(f"{what}: KL", result["kl_divergence"], at_most=at_most, detail=detail)


@benchmark
def exact(setup: Setup) -> Iterator[Figure]:
    expected = json.loads(setup.file("logprobs").read_text())
    ids = json.loads(setup.file("tokens").read_text())[: len(expected) + 1]
    tokens, written = setup.scratch / "tokens.json", setup.scratch / "logits.f32"
    tokens.write_text(json.dumps(ids))
    setup.result("score", "--model", GRANITE, "--exact", "--tokens", tokens, "--logits", written)
    logits = array("f", written.read_bytes())
    width = len(logits) // len(ids)

    def error(position: int) -> float:
        row = logits[position * width : (position + 1) * width]
        ours = row[ids[position + 1]] - math.log(math.fsum(map(math.exp, row)))
        return float(abs(ours - expected[position]))

    worst = max(map(error, range(len(expected))))
    yield Figure("--exact: the largest error of a log-probability", worst, at_most=5e-3)


@benchmark
def quants(setup: Setup) -> Iterator[Figure]:
    int8 = ("--model", GRANITE, "--quant", "int8")
    yield divergence(setup, "int8", *int8)
    yield divergence(setup, "int4", at_most=0.09)
    rounds = setup.alternate(
        bf16=lambda: setup.decode("--model", GRANITE, tokens=64),
        int8=lambda: setup.decode(*int8, tokens=64),
        int4=lambda: setup.decode(tokens=64),
    )
    for name in ("int8", "int4"):
        detail = rounds.describe(name, "bf16")
        yield Figure(f"{name}: decode, × BF16", rounds.ratio(name, "bf16"), detail=detail)


@benchmark
def shortcut_prices(setup: Setup) -> Iterator[Figure]:
    yield divergence(setup, "none", count=2)
    for shortcut in SHORTCUTS:
        # The others do not depend on the cache, so a prefill gives their logits sooner.
        cache = () if "top" in shortcut else ("--chunk", 1, "--cap", 8, "--direct", "off")
        yield divergence(setup, shortcut, *shortcut.split(), *cache, count=2)


@benchmark
def shortcut_gains(setup: Setup) -> Iterator[Figure]:
    speed = partial(setup.reply, tokens=64)
    for place, cache in (("resident", ()), ("streamed", STREAMED)):
        chosen = [shortcut for shortcut in SHORTCUTS if cache or "top" in shortcut]
        runs = {shortcut: partial(speed, *shortcut.split(), *cache) for shortcut in chosen}
        rounds = setup.alternate(none=partial(speed, *cache), **runs)
        for shortcut in chosen:
            gain, detail = rounds.ratio(shortcut, "none"), rounds.describe(shortcut, "none")
            yield Figure(f"{shortcut}: decode, {place}", gain, detail=detail)
