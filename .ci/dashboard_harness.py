"""Servers, workers and a browser for the dashboard's tests."""

import functools
import json
import math
import os
import random
import re
import shutil
import struct
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from playwright.sync_api import Browser, ConsoleMessage, Page, expect, sync_playwright

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"
PATIENCE_SECONDS = 120
CLUSTER = ["--cluster-listen", "127.0.0.1:0", "--min-workers", "1", "--no-local-experts"]
# A few tokens a second, so that a reply can be watched and stopped.
SLOW = ["--cap", "0", "--disk-limit", "1"]


@functools.cache
def browser() -> Browser:
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    playwright = unittest.enterModuleContext(sync_playwright())
    return playwright.chromium.launch(executable_path=shutil.which("chromium"))


class Process:
    def __init__(self, folder: Path, *arguments: str) -> None:
        environment = {"COLI_STATE_DIR": str(folder), "COLI_CLUSTER_TOKEN": "t" * 32}
        command = [str(Path(os.environ["COLI"]).resolve()), *arguments, "--threads", "1"]
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as log:
            self.log = Path(log.name)
            self.child = subprocess.Popen(command, stderr=log, env=environment)

    def logged_after(self, phrase: str) -> str:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := re.search(rf"{phrase} (\S+)\n", self.log.read_text())):
            assert self.child.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)
        return found[1]

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()


class PageTest(unittest.TestCase):
    """Also fails if the page throws, breaks its content policy or asks another site."""

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = self.folder / "tiny"
        for fixture in ["granitemoe", "tiny-chat"]:
            shutil.copytree(FIXTURES / fixture, self.model, dirs_exist_ok=True)
        # The page sends no seed, and a sampled reply could end at any token.
        (self.model / "generation_config.json").write_text('{"do_sample": false}')
        context = self.enterContext(browser().new_context(locale="en-GB"))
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

    def start(self, *arguments: str) -> Process:
        process = Process(self.folder, *arguments)
        self.addCleanup(process.kill)
        return process

    def open(self, *flags: str) -> None:
        model = ["--model", str(self.model)]
        self.server = self.start("web", "--no-browser", "--port", "0", *model, *flags)
        self.url = self.server.logged_after("the dashboard is at")
        self.page.goto(self.url)

    def join(self, name: str, *flags: str) -> Process:
        address = self.server.logged_after("cluster listening on")
        return self.start("worker", "--coordinator", address, "--name", name, *flags)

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
