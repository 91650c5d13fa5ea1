"""Safetensors files that are nearly all holes."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# In the order in which safetensors lays the types out.
WIDTHS = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    def size(self) -> int:
        return WIDTHS[self.dtype] * math.prod(self.shape)


class Place(NamedTuple):
    file: str
    offset: int
    size: int


@dataclass
class Folder:
    path: Path
    places: dict[str, Place] = field(default_factory=dict)

    def write_json(self, name: str, value: object) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(json.dumps(value, indent=2))

    def write_shard(self, file: str, tensors: Mapping[str, Tensor]) -> int:
        """Writes the header as the safetensors library does, and returns the file's length."""
        ranks = {dtype: rank for rank, dtype in enumerate(WIDTHS)}
        starts, entries, end = {}, {}, 0
        for name in sorted(tensors, key=lambda name: (ranks[tensors[name].dtype], name)):
            dtype, shape = tensors[name]
            starts[name], end = end, end + tensors[name].size()
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[name], end]}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        with open(self.path / file, "wb") as out:
            out.write(len(header).to_bytes(8, "little") + header)
            out.truncate(8 + len(header) + end)
        for name, start in starts.items():
            self.places[name] = Place(file, 8 + len(header) + start, tensors[name].size())
        return 8 + len(header) + end

    def write_index(self) -> None:
        files = {name: place.file for name, place in self.places.items()}
        self.write_json("model.safetensors.index.json", {"weight_map": files})

    def link_to_blobs(self) -> None:
        """Lays the finished shards out as a download, whose hashes are its blobs' names.

        coli would read every byte of any other folder at its first start. The names are made up.
        """
        blobs = self.path.parent / "blobs"
        blobs.mkdir(exist_ok=True)
        for shard in sorted(self.path.glob("*.safetensors")):
            shard.symlink_to(shard.rename(blobs / hashlib.sha256(bytes(shard)).hexdigest()))

    def plant(self, name: str, data: bytes, at: int = 0) -> None:
        file, offset, size = self.places[name]
        assert at + len(data) <= size, name
        with open(self.path / file, "r+b") as out:
            out.seek(offset + at)
            out.write(data)
