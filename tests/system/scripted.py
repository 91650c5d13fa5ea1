"""A checkpoint that plays an agent's turn, since no model that CI can run is able to.

It has Granite's tokenizer and chat template, and the tiny Granite's layers with their output
multiplied by zero. Each token therefore decides the next one. The template ends a prompt with a cue,
from which the head leads through one of three replies.
"""

import json
import shutil
import struct
from itertools import pairwise
from pathlib import Path

from support import FIXTURES

SECRET = "heliotrope"
ANSWER = "The note has been read."
END, CALL = "<|end_of_text|>", "<|tool_call|>"
ASK, READ, MISSED = "<fim_prefix>", "<fim_middle>", "<fim_suffix>"
CUE = f"""
{{%- set turn = namespace(cue='{ASK}') %}}
{{%- for message in messages %}}
    {{%- if message.role == 'assistant' %}}{{%- set turn.cue = '{ASK}' %}}
    {{%- elif message.role == 'tool' %}}
        {{%- set turn.cue = '{READ}' if '{SECRET}' in message.content else '{MISSED}' %}}
    {{%- endif %}}
{{%- endfor %}}
{{%- if add_generation_prompt %}}{{{{- turn.cue }}}}{{%- endif %}}"""
BF16_ONE = struct.pack("<H", 0x3F80)


def scripted_model(folder: Path, granite: Path, tool: str, arguments: object) -> Path:
    """It calls the tool, and gives ANSWER once the tool's result holds SECRET."""
    call = json.dumps([{"name": tool, "arguments": arguments}])
    thirds = [call[len(call) * at // 3 : len(call) * (at + 1) // 3] for at in range(3)]
    replies = [[ASK, CALL, *thirds], [READ, ANSWER], [MISSED, "The result was something else."]]
    steps = [step for reply in replies for step in pairwise([*reply, END])]
    shutil.copytree(FIXTURES / "granitemoe", folder)

    tokenizer = json.loads((granite / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    steps = [
        [ids.setdefault(piece.replace(" ", "Ġ"), len(ids)) for piece in step] for step in steps
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.loads((granite / "tokenizer_config.json").read_text())
    settings["chat_template"] += CUE
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    config = json.loads((folder / "config.json").read_text())
    config |= {"vocab_size": len(ids), "tie_word_embeddings": False}
    config |= {"residual_multiplier": 0.0, "logits_scaling": 0.1}
    (folder / "config.json").write_text(json.dumps(config))
    write_steps(folder / "model.safetensors", steps, len(ids), config["hidden_size"])
    return folder


def write_steps(path: Path, steps: list[list[int]], vocabulary: int, width: int) -> None:
    """Each step has a dimension, which is set in one token's embedding and the next one's head."""
    file = path.read_bytes()
    start = 8 + int.from_bytes(file[:8], "little")
    tensors = {
        name: (entry["shape"], file[start:][slice(*entry["data_offsets"])])
        for name, entry in json.loads(file[8:start]).items()
        if name != "__metadata__"
    }
    tensors["model.norm.weight"] = ([width], BF16_ONE * width)
    for side, name in enumerate(["model.embed_tokens.weight", "lm_head.weight"]):
        matrix = bytearray(2 * vocabulary * width)
        for dimension, step in enumerate(steps):
            at = 2 * (step[side] * width + dimension)
            matrix[at : at + 2] = BF16_ONE
        tensors[name] = ([vocabulary, width], bytes(matrix))
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
