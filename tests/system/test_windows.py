"""The whole binary, built for Windows with MinGW and run under Wine."""

import json
import os
import pty
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from cluster import Scoring
from cross import built, cargo, toolchain
from processes import background
from support import ROOT, eventually, fetch, run, tiny_model

pytestmark = pytest.mark.platforms

TARGET = "x86_64-pc-windows-gnu"
WINE, WINESERVER = "/usr/lib/wine/wine64", "/usr/lib/wine/wineserver"
EVENTS = {"ctrl-c": 0, "ctrl-break": 1, "close": 2}
SAMPLING = ["--temp", 0, "--ngen", 8, "--ignore-eos"]


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def rust_tests(variables, *words):
    # Every package is given the whole workspace's features, so that its dependencies are built once.
    unstable = {
        "RUSTC_BOOTSTRAP": "1",
        "CARGO_UNSTABLE_FEATURE_UNIFICATION": "true",
        "CARGO_RESOLVER_FEATURE_UNIFICATION": "workspace",
        "CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER": WINE,
    }
    return cargo("test", TARGET, "-Zbuild-std", *words, **variables, **unstable)


@pytest.fixture(scope="module")
def wine():
    """Builds the binary and a Windows to run it in, and gives the variables that select that."""
    # -Zbuild-std leaves out the two objects that start and end a program.
    library = toolchain() / "lib/rustlib"
    (library / TARGET / "lib").mkdir(parents=True, exist_ok=True)
    for name in ["rsbegin", "rsend"]:
        source = library / f"src/rust/library/rtstartup/{name}.rs"
        output = ["--emit", "obj", "-o", library / TARGET / f"lib/{name}.o"]
        rustc = [toolchain() / "bin/rustc", "--target", TARGET]
        run(*rustc, *output, source, env=os.environ | {"RUSTC_BOOTSTRAP": "1"})
    rust_tests({}, "--test", "e2e", "--no-run")

    with tempfile.TemporaryDirectory() as prefix:
        variables = {
            "WINEPREFIX": prefix,
            "WINEDEBUG": "-all",
            # Wine would else offer to download .NET and a browser, and add to the desktop's menus.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
            "RUST_BACKTRACE": "0",
            "LC_ALL": "C.UTF-8",
        }

        def unheard(*words):
            """Wine's services outlive the command, and would keep a pipe from it open."""
            nowhere = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            subprocess.check_call(words, env=os.environ | variables, **nowhere)

        unheard(WINESERVER, "--persistent")
        try:
            unheard(WINE, "winecfg", "-v", "win10")
            sources, system = ROOT / "tests/system/wine", Path(prefix, "drive_c/windows/system32")
            gcc = "x86_64-w64-mingw32-gcc"
            run(
                gcc,
                "-shared",
                sources / "bcryptprimitives.c",
                "-o",
                system / "bcryptprimitives.dll",
            )
            run(gcc, sources / "console_event.c", "-o", system / "console_event.exe")
            yield variables
        finally:
            unheard(WINESERVER, "--kill")


class Windows:
    """`coli.exe`, with a state folder whose name troubles programs on Windows."""

    def __init__(self, coli, variables):
        self.coli, self.program = coli, windows_path(built(TARGET, "coli.exe"))
        self.folder = coli.folder / "Zoë's 模型" / ("long name " * 13 + "x") / ("y" * 140)
        self.folder.mkdir(parents=True)
        self.model = windows_path(tiny_model(self.folder / "tiny"))
        own = {"COLI_STATE_DIR": windows_path(self.folder / "state"), "COLI_GPU": "off"}
        self.environment = coli.environment | variables | own

    def command(self, *words, event=None):
        sender = ["console_event", EVENTS[event]] if event else []
        return list(map(str, [WINE, *sender, self.program, *words]))

    def run(self, *words, piped=b""):
        done = subprocess.run(
            self.command(*words),
            input=piped,
            env=self.environment,
            capture_output=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def start(self, *words, event=None):
        command = ["env", "-C", str(self.coli.folder), *self.command(*words, event=event)]
        return self.coli.enter_context(background(command, self.environment))

    def send_event(self):
        (self.coli.folder / "send-event").touch()

    def prefixes(self):
        return list(self.folder.glob("state/prefixes/*/*.prefix"))


@pytest.fixture
def windows(coli, wine):
    return Windows(coli, wine)


def test_the_os_calls_and_downloads_pass_their_own_tests(wine):
    # Wine 8 cannot rename over an open file, nor make the links by which commits share files.
    skipped = ["--skip", "a_reader_keeps_the_file", "--skip", "a_new_commit_reuses_unchanged"]
    crates = ["-p", "coli-host", "-p", "coli-hub"]
    assert " 0 passed" not in rust_tests(wine, *crates, "--lib", "--", *skipped)


@pytest.mark.parametrize("name", ["logits_keep_their_bits", "streaming::"])
def test_end_to_end(wine, name):
    assert " 0 passed" not in rust_tests(wine, "--test", "e2e", name)


def test_a_model_is_converted_and_streamed_under_a_long_path(windows, coli, tiny):
    scoring = Scoring(coli, tiny, 4, first_id=3)
    coli.run(*scoring.words, "--quant", "int4")
    container, logits = windows_path(windows.folder / "int4"), windows.folder / "logits.f32"
    windows.run("convert", "--repo", windows.model, "--model", container)
    tokens = windows_path(coli.folder / "tokens.json")
    words = ["--model", container, "--tokens", tokens, "--logits", windows_path(logits)]
    windows.run("score", *words, "--cap", 0)
    assert logits.read_bytes() == scoring.logits.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_from_powershell_gets_the_same_answer(windows, coli, tiny, encoding):
    prompt = "Größe?\n模型 🐦"
    expected = coli.run("run", "--model", tiny, "--json", *SAMPLING, prompt)
    piped = (prompt + "\n").replace("\n", "\r\n").encode(encoding)
    found = windows.run("run", "--model", windows.model, "--json", *SAMPLING, piped=piped)
    assert json.loads(found)["tokens"] == json.loads(expected)["tokens"]


def test_the_console_shows_any_letter(windows):
    screen, terminal = pty.openpty()
    ends = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    subprocess.run(
        windows.command("info", "Zoë's-Ωж"), env=windows.environment, check=False, **ends
    )
    os.close(terminal)
    shown = b""
    # Reading fails once Wine's console has closed its end too.
    with suppress(OSError), open(screen, "rb", buffering=0) as output:
        while piece := output.read(4096):
            shown += piece
    assert "Zoë's-Ωж" in shown.decode()


@pytest.mark.parametrize("event", EVENTS)
def test_a_server_answers_as_on_linux_and_saves_its_prefixes(windows, coli, tiny, event):
    expected = coli.json("run", "--model", tiny, "--raw", *SAMPLING, "Once upon")["text"]
    server = windows.start("serve", "--model", windows.model, "--port", 0, event=event)
    url = server.logged(r"listening on (http://\S+)\s")
    eventually(lambda: fetch(f"{url}/ready"))
    job = {"prompt": "Once upon", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    assert json.loads(fetch(f"{url}/v1/completions", job))["choices"][0]["text"] == expected
    # A prefix this short is written only when coli stops.
    assert not windows.prefixes()
    windows.send_event()
    server.output()
    assert windows.prefixes()


def test_closing_a_chat_saves_its_prefixes(windows, coli, tiny):
    # A chat records its model's canonical path, which Wine 8 cannot give past 260 characters.
    model = windows_path(tiny)
    command = windows.command("chat", model, "--temp", 0, "--ngen", 2, event="close")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=coli.folder, env=windows.environment, **pipes) as chat:
        chat.stdin.write(b"Hi\r\n")
        chat.stdin.flush()
        said = b""
        while b"cut short" not in said:
            line = chat.stderr.readline()
            assert line, said.decode()
            said += line
        assert not windows.prefixes()
        windows.send_event()
        chat.wait()
    assert windows.prefixes()


def test_a_windows_worker_in_a_linux_cluster(windows, coli, tiny):
    scoring = Scoring(coli, tiny, 4, first_id=3)
    scoring.start(1)
    # Wine 8 refuses to set up a socket for QUIC, so this is gRPC alone.
    worker = windows.start("worker", "--coordinator", scoring.address, event="ctrl-c")
    assert scoring.finish() == 1
    windows.send_event()
    worker.output()
