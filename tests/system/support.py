"""The harness that every system test shares. `conftest.py` offers it as fixtures."""

import json
import os
import shutil
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from processes import Process, background

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
BINARY = Path(os.environ.get("COLI", ROOT / "target/release/coli")).resolve()
PATIENCE_SECONDS = 120


def run(*words, **options):
    """Runs a program that must exist and succeed, and gives what it printed."""
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    done = subprocess.run(
        list(map(str, words)), check=False, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, f"{words} failed:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def eventually(condition):
    """Waits for a true result, and gives it. A refused request counts as a false one."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            if result := condition():
                return result
        except OSError as error:
            result = error
        assert time.monotonic() < deadline, f"waited in vain; the last result was {result!r}"
        time.sleep(0.1)


def request(url, body=None, key=None):
    """Opens a GET, or a POST of JSON, past any proxy."""
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    sent = urllib.request.Request(url, data, {"x-api-key": key} if key else {})
    return opener.open(sent, timeout=PATIENCE_SECONDS)


def fetch(url, body=None, key=None):
    with request(url, body, key) as response:
        return response.read().decode()


def tiny_model(folder):
    """Makes a folder that holds the tiny Granite with a tokenizer."""
    for fixture in ["granitemoe", "tiny-chat"]:
        shutil.copytree(FIXTURES / fixture, folder, dirs_exist_ok=True)
    return folder


def ignored_rust_test(name, **variables):
    """Runs an end-to-end test that needs more than the checkout."""
    words = ["cargo", "test", "--workspace", "--test", "e2e", "--", "--ignored", name]
    printed = run(*words, cwd=ROOT, env=os.environ | {"COLI": str(BINARY)} | variables)
    assert " 0 passed" not in printed


class Coli(ExitStack):
    """The binary with a state folder of its own. What it starts ends when this is closed."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.environment = os.environ | {"COLI_STATE_DIR": str(folder / "state")}

    def run(self, *words, prefix=()):
        return run(*prefix, BINARY, *words, env=self.environment)

    def json(self, *words, prefix=()):
        return json.loads(self.run(*words, "--json", prefix=prefix))

    def start(self, *words, prefix=(), **variables) -> Process:
        command = list(map(str, [*prefix, BINARY, *words]))
        return self.enter_context(background(command, self.environment | variables))

    def serve(self, *flags, command="serve"):
        """Starts a server, and gives it with its URL before the model has loaded."""
        server = self.start(command, "--port", 0, *flags)
        return server, server.logged(r"listening on (http://\S+)\s")

    def join(self, coordinator, *flags, **options):
        address = coordinator.logged(r"cluster listening on (\S+)\s")
        return self.start("worker", "--coordinator", address, *flags, **options)
