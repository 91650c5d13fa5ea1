"""Random experts among the holes, with the answers that their formats imply."""

import math
import random
import struct
from collections.abc import Callable
from typing import TypedDict

import glm
import kimi
from sparse import Folder

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]

Matrix = Callable[[int, int], float]
Pairs = list[tuple[int, float]]


class Planted(TypedDict):
    layer: int
    expert: int
    input: Pairs
    """All its values that are not zero."""
    output: Pairs
    """Some of its values."""


def floats(*values: float) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)


def nibble(codes: bytes, index: int) -> int:
    return codes[index // 2] >> 4 * (index % 2) & 15


def plant_codes(folder: Folder, name: str) -> bytes:
    codes = random.Random(name).randbytes(folder.places[name].size)
    folder.plant(name, codes)
    return codes


def colibri_matrix(folder: Folder, name: str, cols: int, int8: bool) -> Matrix:
    codes, count = plant_codes(folder, name), folder.places[f"{name}.qs"].size // 4
    unit = 2.0 ** (-9 if int8 else -5)
    scales = random.Random(name).choices([unit, 2 * unit, 3 * unit], k=count)
    folder.plant(f"{name}.qs", floats(*scales))

    def weight(row: int, col: int) -> float:
        index = row * cols + col
        if int8:
            return ((codes[index] ^ 128) - 128) * scales[row]
        return (nibble(codes, index) - 8) * scales[index // 64]

    return weight


def mxfp4_matrix(folder: Folder, name: str, cols: int) -> Matrix:
    codes, count = plant_codes(folder, f"{name}_packed"), folder.places[f"{name}_scale"].size
    powers = bytes(random.Random(name).choices([123, 124, 125], k=count))
    folder.plant(f"{name}_scale", powers)

    def weight(row: int, col: int) -> float:
        code, power = nibble(codes, row * cols + col), powers[(row * cols + col) // 32]
        return math.ldexp(-E2M1[code - 8] if code >= 8 else E2M1[code], power - 127)

    return weight


def sigmoid(value: float) -> float:
    return 1 / (1 + math.exp(-value))


def answer(
    matrices: list[Matrix], width: int, inner: int, activation: Callable[[float, float], float]
) -> tuple[Pairs, Pairs]:
    gate, up, down = matrices
    given = [(0, 1.0), (width // 2 + 1, -2.0), (width - 1, 3.0)]
    between = [
        activation(*(sum(matrix(row, col) * x for col, x in given) for matrix in (gate, up)))
        for row in range(inner)
    ]
    rows = [0, 1, width // 3, width - 1]
    return given, [(row, sum(down(row, col) * x for col, x in enumerate(between))) for row in rows]


def glm_expert(folder: Folder, layer: int, expert: int) -> Planted:
    prefix = f"model.layers.{layer}.mlp.experts.{expert}"
    matrices = [
        colibri_matrix(folder, f"{prefix}.{part}_proj.weight", cols, int8=layer == glm.LAYERS)
        for part, cols in [("gate", glm.HIDDEN), ("up", glm.HIDDEN), ("down", glm.INNER)]
    ]
    given, output = answer(matrices, glm.HIDDEN, glm.INNER, lambda g, u: g * sigmoid(g) * u)
    return {"layer": layer, "expert": expert, "input": given, "output": output}


def kimi_expert(folder: Folder, layer: int, expert: int) -> Planted:
    prefix = f"language_model.model.layers.{layer}.block_sparse_moe.experts.{expert}"
    matrices = [
        mxfp4_matrix(folder, f"{prefix}.{part}.weight", cols)
        for part, cols in [("w1", kimi.LATENT), ("w3", kimi.LATENT), ("w2", kimi.INNER)]
    ]

    def situ(gate: float, up: float) -> float:
        return 4 * math.tanh(gate / 4) * sigmoid(gate) * 25 * math.tanh(up / 25)

    given, output = answer(matrices, kimi.LATENT, kimi.INNER, situ)
    return {"layer": layer, "expert": expert, "input": given, "output": output}


def route_through(folder: Folder, planted: Planted) -> list[float]:
    """Sends GLM's token 0 through one expert. Its first logits are a multiple of the result."""
    layer, given = f"model.layers.{planted['layer']}", dict(planted["input"])
    for col, value in given.items():
        folder.plant("model.embed_tokens.weight", struct.pack("b", int(value)), col)
    folder.plant("model.embed_tokens.weight.qs", floats(1.0))
    root = math.sqrt(sum(value**2 for value in given.values()) / glm.HIDDEN + 1e-5)
    folder.plant(f"{layer}.post_attention_layernorm.weight", floats(root) * glm.HIDDEN)
    folder.plant(f"{layer}.mlp.gate.e_score_correction_bias", floats(1.0), 4 * planted["expert"])
    folder.plant("model.norm.weight", floats(1.0) * glm.HIDDEN)
    for token, (col, _) in enumerate(planted["output"]):
        folder.plant("lm_head.weight", b"\x01", token * glm.HIDDEN + col)
        folder.plant("lm_head.weight.qs", floats(1.0), 4 * token)
    # A router of zeros weighs its eight experts alike.
    return [given.get(col, 0.0) + 2.5 / 8 * value for col, value in planted["output"]]
