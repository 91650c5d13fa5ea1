"""Qwen's vision tower at its true size, with random weights."""

import json
import os
import subprocess
from collections.abc import Iterator
from typing import Any

from harness import Figure, Setup, benchmark


def encode(setup: Setup, side: int) -> tuple[Any, int]:
    """The result of encoding a square image, and the peak resident bytes beside the weights."""
    flags = ["--side", str(side), "--threads", str(setup.threads), "--json"]
    command = [str(setup.coli), "bench", "vision", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        result = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    return result, 1024 * usage.ru_maxrss - result["weight_bytes"]


@benchmark
def vision_tower(setup: Setup) -> Iterator[Figure]:
    (_, little), (large, much) = encode(setup, 512), encode(setup, 1024)
    yield Figure(
        "1,024 x 1,024 pixels, share of a BF16 matmul's speed",
        large["share_of_matmul"],
        at_least=0.7,
        detail=f"{large['seconds']:.1f} s at {large['multiply_adds_s'] / 1e9:.0f} G multiply-adds/s",
    )
    yield Figure("longest wait of another stream, s", large["longest_band_s"])
    yield Figure(
        "peak RSS beside the weights, 4,096 / 1,024 patches",
        much / little,
        at_most=4,
        detail=f"{much / 1e6:.0f} MB and {little / 1e6:.0f} MB",
    )
