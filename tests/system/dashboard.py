"""A server and a page in a browser, for the dashboard's tests."""

import json
import math
import random
import shutil
import struct
import unittest
from pathlib import Path

import pytest
from playwright.sync_api import ConsoleMessage, Page, expect, sync_playwright
from processes import Process
from support import PATIENCE_SECONDS, ROOT

CLUSTER = ["--cluster-listen", "127.0.0.1:0", "--min-workers", "1", "--no-local-experts"]
# A few tokens a second, so that a reply can be watched and stopped.
SLOW = ["--cap", "0", "--disk-limit", "1"]


class PageTest(unittest.TestCase):
    """Also fails if the page throws, breaks its content policy or asks another site."""

    @pytest.fixture(autouse=True)
    def prepare(self, coli, tiny) -> None:
        self.coli, self.model = coli, tiny
        # The page sends no seed, and a sampled reply could end at any token.
        (tiny / "generation_config.json").write_text('{"do_sample": false}')
        expect.set_options(timeout=PATIENCE_SECONDS * 1000)
        chromium = shutil.which("chromium")
        assert chromium, "chromium is not installed"
        browser = coli.enter_context(sync_playwright()).chromium.launch(executable_path=chromium)
        context = coli.enter_context(browser).new_context(locale="en-GB")
        self.page: Page = context.new_page()
        self.page.set_default_timeout(PATIENCE_SECONDS * 1000)
        self.problems: list[str] = []
        self.requests: list[str] = []
        self.page.on("pageerror", lambda error: self.problems.append(error.message))
        self.page.on("console", self.note)
        self.page.on("request", lambda request: self.requests.append(request.url))

    def note(self, message: ConsoleMessage) -> None:
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.problems.append(message.text)

    def tearDown(self) -> None:
        self.assertEqual(self.problems, [])
        self.assertEqual([url for url in self.requests if not url.startswith(self.url)], [])

    def open(self, *flags: str) -> None:
        flags = ("--no-browser", "--model", self.model, "--threads", 1, *flags)
        self.server, _ = self.coli.serve(*flags, command="web")
        self.url = self.server.logged(r"the dashboard is at (\S+)\n")
        self.page.goto(self.url)

    def join(self, name: str, *flags: str) -> Process:
        return self.coli.join(self.server, "--name", name, "--threads", 1, *flags)

    def ask(self, text: str) -> None:
        expect(self.page.locator("#send")).to_be_enabled()
        self.page.get_by_label("Message").fill(text)
        self.page.keyboard.press("Enter")

    def screenshot(self, name: str) -> None:
        self.page.screenshot(path=ROOT / "target/dashboard" / f"{name}.png")


def widen(model: Path, layers: int, experts: int) -> None:
    """Makes the tiny Granite a model with this many tiny experts. They are a hole in the file."""
    config = json.loads((model / "config.json").read_text())
    width = 32
    config.update(hidden_size=width, intermediate_size=width, num_hidden_layers=layers)
    config.update(num_attention_heads=1, num_key_value_heads=1)
    config.update(num_local_experts=experts, num_experts_per_tok=16)
    (model / "config.json").write_text(json.dumps(config))

    dense = {"model.embed_tokens": [config["vocab_size"], width], "model.norm": [width]}
    holes = {}
    for layer in (f"model.layers.{number}" for number in range(layers)):
        dense |= {f"{layer}.{name}_layernorm": [width] for name in ["input", "post_attention"]}
        dense |= {f"{layer}.self_attn.{name}_proj": [width, width] for name in "qkvo"}
        dense[f"{layer}.block_sparse_moe.router.layer"] = [experts, width]
        holes[f"{layer}.block_sparse_moe.input_linear"] = [experts, 2 * width, width]
        holes[f"{layer}.block_sparse_moe.output_linear"] = [experts, width, width]
    header, end = {}, 0
    for name, shape in (dense | holes).items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    # With these high bytes, any low byte makes a BF16 of magnitude 1/32 to 1/8.
    values = bytearray(random.Random(0).randbytes(2 * sum(map(math.prod, dense.values()))))
    values[1::2] = values[1::2].translate(b"\x3d\xbd" * 128)
    # The six control tokens get a logit of zero, so a greedy reply is text without end.
    values[: 6 * 2 * width] = bytes(6 * 2 * width)
    with (model / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + values)
        file.truncate(8 + len(text) + end)
