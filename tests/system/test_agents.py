"""Real agents, set up as docs/agents.md says, each with a model that is scripted for its tool."""

import re
from itertools import pairwise
from pathlib import Path

import claude_agent_sdk
import codex_cli_bin
import ollama
import pydantic_ai
import pytest
from scripted import ANSWER, SECRET, scripted_model
from support import ROOT, run

pytestmark = pytest.mark.usefixtures("loopback")

CLAUDE = Path(claude_agent_sdk.__file__).parent / "_bundled/claude"
# The namespace is the test's own, so the manual's port is free.
URL = "http://127.0.0.1:8000"
TASK = "What does note.txt say?"


def pasted(heading):
    """The first block of code under a heading of the manual."""
    manual = (ROOT / "docs/agents.md").read_text()
    return re.search(rf"(?ms)^## {heading}\n.*?^```\w+\n(.*?)^```", manual)[1]


@pytest.fixture
def serve(coli, granite):
    """Starts the server. Afterwards, each prompt must have been found cached by the next."""
    servers = []

    def start(tool, arguments):
        model = scripted_model(coli.folder / "model", granite, tool, arguments)
        servers.append(coli.start("serve", "--model", model, "--ctx", 65536))
        servers[0].logged("(ready to serve)")

    yield start
    log = servers[0].log.read_text()
    turns = [tuple(map(int, turn)) for turn in re.findall(r"prompt (\d+) tok \((\d+) cached", log)]
    print(turns)
    assert len(turns) == 4, log
    for (earlier, _), (_, cached) in pairwise(turns):
        assert cached >= 0.95 * earlier, turns


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home/work").mkdir(parents=True)
    (tmp_path / "home/work/note.txt").write_text(SECRET)
    return tmp_path / "home"


def run_at(home, *words):
    environment = {"HOME": str(home), "PATH": "/usr/bin:/bin", "DISABLE_TELEMETRY": "1"}
    return run(*words, cwd=home / "work", env=environment, timeout=300)


def read_note(name: str) -> str:
    """Gives a note's text."""
    return {"note.txt": SECRET}[name]


def test_codex(serve, home):
    serve("exec_command", {"cmd": "cat note.txt"})
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(pasted("Codex") + "[analytics]\nenabled = false\n")
    codex = [codex_cli_bin.bundled_codex_path(), "exec", "--skip-git-repo-check"]
    assert ANSWER in run_at(home, *codex, TASK)
    assert ANSWER in run_at(home, *codex, "resume", "--last", "And now?")


def test_claude_code(serve, home):
    serve("Bash", {"command": "cat note.txt"})
    script = pasted("Claude Code").removesuffix("claude\n") + 'exec "$@"'
    claude = ["sh", "-c", script, "sh", CLAUDE, "--print"]
    assert ANSWER in run_at(home, *claude, TASK)
    assert ANSWER in run_at(home, *claude, "--continue", "And now?")


def test_pydantic_ai(serve, monkeypatch):
    serve("read_note", {"name": "note.txt"})
    monkeypatch.setenv("OPENAI_BASE_URL", f"{URL}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    agent = pydantic_ai.Agent("openai:coli", instructions="Be brief.", tools=[read_note])
    first = agent.run_sync(TASK)
    assert first.output == ANSWER

    async def watch(_, events):
        """With a handler, the agent streams."""
        async for _ in events:
            pass

    history = first.all_messages()
    second = agent.run_sync("And now?", message_history=history, event_stream_handler=watch)
    assert second.output == ANSWER


def test_ollama_package(serve):
    serve("read_note", {"name": "note.txt"})
    client, messages = ollama.Client(URL), []
    for question in [TASK, "And now?"]:
        messages.append({"role": "user", "content": question})
        messages.append(client.chat("coli", messages, tools=[read_note]).message)
        (call,) = messages[-1].tool_calls
        result = read_note(**call.function.arguments)
        messages.append({"role": "tool", "tool_name": call.function.name, "content": result})
        lines = client.chat("coli", messages, tools=[read_note], stream=True)
        answer = "".join(line.message.content for line in lines)
        assert answer == ANSWER
        messages.append({"role": "assistant", "content": answer})
