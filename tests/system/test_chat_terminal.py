"""`coli chat` in a real terminal: editing, history, pasting and Ctrl-C."""

import json
import re
import shlex

from support import BINARY, eventually, run


class Terminal:
    def __init__(self, coli, model, name, *flags):
        self.tmux = ["tmux", "-S", coli.folder / name, "-f", "/dev/null"]
        words = [BINARY, "chat", "--model", model, "--temp", 1, "--seed", 1, *flags]
        line = f"{shlex.join(map(str, words))}; echo exit $?; sleep 600"
        run(*self.tmux, "new-session", "-d", "-x", 160, "-y", 50, line, env=coli.environment)
        coli.callback(run, *self.tmux, "kill-server")
        coli.callback(lambda: print(self.screen()))
        self.wait_for_prompt()

    def screen(self):
        return run(*self.tmux, "capture-pane", "-p", errors="replace").rstrip()

    def press(self, *keys):
        run(*self.tmux, "send-keys", *keys)

    def paste(self, text):
        run(*self.tmux, "set-buffer", text)
        run(*self.tmux, "paste-buffer", "-p")

    def wait_for(self, pattern):
        eventually(lambda: re.search(pattern, self.screen()))

    def wait_for_prompt(self):
        self.wait_for(r"(^|\n)>\Z")


def test_editing_history_pasting_and_interrupts(coli, tiny):
    # Without a stop token, the random model talks until it is cut off.
    config = json.loads((tiny / "config.json").read_text())
    del config["eos_token_id"]
    (tiny / "config.json").write_text(json.dumps(config))
    (tiny / "tokenizer_config.json").unlink()
    template = tiny / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|end_of_text|>", "."))

    def wait_until_saved(text):
        chats = coli.folder / "state/chats"
        eventually(lambda: any(json.dumps(text) in one.read_text() for one in chats.glob("*.json")))
        terminal.wait_for_prompt()

    terminal = Terminal(coli, tiny, "first", "--ngen", 5)
    terminal.press("orld", "C-a", "w", "C-e", "!", "Enter")
    wait_until_saved("world!")
    terminal.paste("first\n:q\nthird")
    terminal.press("M-Enter", "fourth", "Enter")
    wait_until_saved("first\n:q\nthird\nfourth")
    terminal.press(":q", "Enter")
    terminal.wait_for("exit 0")

    terminal = Terminal(coli, tiny, "second")
    terminal.wait_for("reopened conversation .* after turn 2")
    terminal.press("C-r", "world", "C-e", " again")
    terminal.wait_for("> world! again")
    terminal.press("Enter")
    terminal.wait_for(r"\n[^>\n][^\n]*\Z")
    terminal.press("C-c")
    terminal.wait_for("cut short")
    wait_until_saved("world! again")
    terminal.press("C-c")
    terminal.wait_for("Ctrl-C again")
    terminal.wait_for_prompt()
    terminal.press("C-c")
    terminal.wait_for("exit 0")
