"""The dashboard in headless Chromium, against real servers. Screenshots go to target/dashboard."""

import base64
import json
import re
import shutil
import signal
import time
from typing import Any

from dashboard import CLUSTER, SLOW, PageTest, widen
from playwright.sync_api import Route, expect
from support import FIXTURES, PATIENCE_SECONDS

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
MARKDOWN = """# Title

Some **strong *nested* text**, `a < b`, snake_case_name and a [link](https://example.com/a).

1. first
   - inner
2. second

```python
if a < b:

    print("**not bold**")
```

| x | y |
|---|---|
| 1 | 2 |

> quoted"""
HTML = (
    "<h3>Title</h3><p>Some <strong>strong <em>nested</em> text</strong>, <code>a &lt; b</code>, "
    'snake_case_name and a <a href="https://example.com/a" title="https://example.com/a" '
    'target="_blank" rel="noreferrer">link</a>.</p>'
    "<ol>\n<li>first\n<ul>\n<li>inner</li>\n</ul>\n</li>\n<li>second</li>\n</ol>"
    '<pre data-language="python"><code class="language-python">'
    'if a &lt; b:\n\n    print("**not bold**")\n</code></pre>'
    "<table><thead><tr><th>x</th><th>y</th></tr></thead><tbody>\n"
    "<tr><td>1</td><td>2</td></tr>\n</tbody></table><blockquote>\n<p>quoted</p>\n</blockquote>"
)
COUNT_LIT = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
    .data.filter((value, at) => at % 4 == 3 && value > 0).length"""
HAND_OVER = """(node, [how, name, type, data]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), c => c.charCodeAt())], name, {type}));
    const options = {bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files};
    node.dispatchEvent(new (how == "paste" ? ClipboardEvent : DragEvent)(how, options));
}"""


class Chat(PageTest):
    def hand_over(self, how: str, name: str, kind: str = "image/png") -> str:
        """Pastes or drops one of the fixtures' images. Returns its data URL."""
        data = base64.b64encode((FIXTURES / "qwen3.6-vision" / name).read_bytes()).decode()
        self.page.get_by_label("Message").evaluate(HAND_OVER, [how, name, kind, data])
        return f"data:{kind};base64,{data}"

    def wait_for_answers(self, count: int) -> None:
        expect(self.page.locator(".answer")).to_have_count(count)
        expect(self.page.locator("#send")).to_be_visible()

    def script(self, **deltas: str) -> list[Any]:
        """Stands in for the model, which cannot be told what to say. Returns what it is sent."""
        chunks = [{"choices": [{"delta": {key: c}}]} for key, text in deltas.items() for c in text]
        body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        sent: list[Any] = []

        def answer(route: Route) -> None:
            sent.append(route.request.post_data_json)
            route.fulfill(body=body, content_type="text/event-stream")

        self.page.route("**/v1/chat/completions", answer)
        return sent

    def test_a_reply_streams_until_it_is_stopped_and_is_then_profiled(self) -> None:
        self.open(*SLOW)
        self.ask("hello")
        figures = self.page.locator(".answer > .note")
        expect(figures).to_contain_text(re.compile(r"^\d+ tok · [\d.]+ tok/s"))
        expect(figures).not_to_have_text(figures.inner_text())
        expect(self.page.get_by_role("status")).to_have_text("1 running")
        self.page.keyboard.press("Escape")
        expect(figures).to_contain_text("stopped")
        expect(self.page.locator("#turns")).to_contain_text("cancelled")
        expect(self.page.locator("#turns")).to_contain_text("Waiting for the disk took")

        self.page.get_by_role("button", name="Retry").click()
        expect(figures).to_contain_text(
            re.compile(r"^\d\d+ tok · [\d.]+ tok/s · first token [^·]+$")
        )
        self.page.wait_for_timeout(1500)
        self.page.reload()
        expect(figures).to_have_text("stopped when the page was left")
        expect(self.page.locator(".answer > .markdown > *")).not_to_have_count(0)

    def test_settings_and_turns_survive_a_reload_until_a_new_chat(self) -> None:
        self.open()
        sent = self.script(content="**so**")
        self.page.get_by_role("button", name="Settings").click()
        expect(self.page.get_by_label("Temperature")).to_have_attribute("placeholder", "0")
        self.page.get_by_label("System prompt").fill("Be brief")
        self.page.get_by_label("Top-p").fill("7")
        self.ask("one")
        expect(self.page.get_by_label("Top-p")).to_be_focused()
        self.page.get_by_label("Top-p").fill("0.5")
        self.ask("one")
        self.wait_for_answers(1)

        self.page.reload()
        expect(self.page.locator(".answer strong")).to_have_text("so")
        other = self.page.context.new_page()
        other.goto(self.url)
        self.page.bring_to_front()
        self.ask("two")
        self.wait_for_answers(2)
        said = [turn["content"] for turn in sent[1]["messages"]]
        self.assertEqual(said, ["Be brief", "one", "**so**", "two"])
        self.assertEqual((sent[1]["top_p"], "temperature" in sent[1]), (0.5, False))
        expect(other.locator(".question")).to_have_text(["one", "two"])

        self.page.get_by_role("button", name="New chat").click()
        expect(other.locator(".question")).to_have_count(0)
        self.page.reload()
        self.ask("three")
        self.wait_for_answers(1)
        self.assertEqual([turn["content"] for turn in sent[2]["messages"]], ["Be brief", "three"])

    def test_a_reply_is_copied_as_written_and_a_retry_replaces_it(self) -> None:
        self.open()
        self.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        first = self.script(content="*first*")
        self.ask("one")
        self.page.get_by_role("button", name="Copy").click()
        expect(self.page.get_by_role("button", name="Copied", exact=True)).to_be_visible()
        self.assertEqual(self.page.evaluate("navigator.clipboard.readText()"), "*first*")

        second = self.script(content="second")
        self.page.get_by_role("button", name="Retry").click()
        expect(self.page.locator(".answer > .markdown")).to_have_text(["second"])
        self.assertEqual(second, first)
        self.page.route("**/v1/chat/completions", lambda route: route.fulfill(status=503))
        self.page.get_by_role("button", name="Retry").click()
        expect(self.page.locator(".answer .error")).to_contain_text("503")
        self.wait_for_answers(1)
        self.page.reload()
        expect(self.page.locator(".answer > .markdown")).to_have_text(["second"])

    def test_pasted_and_dropped_images_reach_the_model_and_survive_a_reload(self) -> None:
        (self.model / "model.safetensors").unlink()
        for fixture in ["qwen3.6-vision", "tiny-chat-images"]:
            shutil.copytree(FIXTURES / fixture, self.model, dirs_exist_ok=True)
        self.open("--ngen", "12")
        expect(self.page.get_by_role("button", name="Image")).to_be_visible()
        self.hand_over("drop", "a.png", "image/heic")
        expect(self.page.locator("#chat-error")).to_contain_text("it is image/heic")
        urls = [self.hand_over("paste", "a.png"), self.hand_over("drop", "b.png")]
        self.ask("Hi")
        # The images take 18 and 12 tokens and two markers each, and the text takes 20.
        expect(self.page.locator("#turns")).to_contain_text("54 tok in")
        self.wait_for_answers(1)

        self.page.reload()
        shown = self.page.locator(".question img")
        expect(shown).to_have_count(2)
        self.assertEqual(shown.evaluate_all("all => all.map(image => image.src)"), urls)
        self.page.locator("#picker").set_input_files(FIXTURES / "qwen3.6-vision/b.png")
        self.page.get_by_role("button", name="Settings").click()
        expect(self.page.locator("#attachments img")).to_be_visible()
        self.screenshot("images")
        self.page.get_by_label("Remove b.png").click()
        sent = self.script(content="so")
        self.ask("And?")
        self.wait_for_answers(2)
        first, *_, last = sent[0]["messages"]
        self.assertEqual([part["image_url"]["url"] for part in first["content"][:2]], urls)
        self.assertEqual(last["content"], "And?")

    def test_markdown_reasoning_and_history(self) -> None:
        self.open()
        sent = self.script(reasoning_content="let me see", content=MARKDOWN)
        self.page.get_by_label("Think first").check()
        self.ask("one")
        expect(self.page.locator(".answer blockquote")).to_have_text("quoted")
        self.assertEqual(self.page.locator(".answer > .markdown").inner_html(), HTML)
        expect(self.page.get_by_text("let me see")).to_be_hidden()
        self.page.get_by_text("Reasoning").click()
        expect(self.page.get_by_text("let me see")).to_be_visible()
        self.screenshot("markdown")

        self.ask("two")
        expect(self.page.locator(".answer blockquote")).to_have_count(2)
        self.assertEqual(
            [turn["content"] for turn in sent[1]["messages"]], ["one", MARKDOWN, "two"]
        )
        self.assertTrue(sent[1]["enable_thinking"])

    def test_html_in_a_question_or_a_reply_stays_text(self) -> None:
        self.open()
        said = f"{MARKUP} <script>alert(1)</script> [a](javascript:alert(1))"
        self.script(reasoning_content=said, content=said)
        self.ask(MARKUP)
        expect(self.page.locator(".answer .markdown")).to_have_text([said, said])
        expect(self.page.locator(".question")).to_have_text(MARKUP)
        expect(self.page.locator("#messages :is(img, b, script, a)")).to_have_count(0)

    def test_a_refusal_is_shown_and_the_question_is_given_back(self) -> None:
        self.open()
        self.ask("REFUSE")
        expect(self.page.locator(".answer .error")).to_contain_text("refuses that message")
        expect(self.page.get_by_label("Message")).to_have_value("REFUSE")
        self.hand_over("paste", "a.png")
        expect(self.page.locator("#chat-error")).to_contain_text("cannot see")


class Frame(PageTest):
    def test_the_key_is_asked_for_until_it_is_right_and_then_kept(self) -> None:
        self.open("--api-key", "sésame")
        for key, then in [("wrong", "#key-refused"), ("sésame", "#status.good")]:
            expect(self.page.locator("#key")).to_be_focused()
            self.page.keyboard.type(key)
            self.page.keyboard.press("Enter")
            expect(self.page.locator(then)).to_be_visible()
        self.page.reload()
        expect(self.page.get_by_role("status")).to_have_text("ready")

    def test_loading_shows_how_far_it_has_come(self) -> None:
        def half_way(route: Route) -> None:
            progress = {"label": "downloading", "done": 3, "total": 6}
            route.fulfill(json=route.fetch().json() | {"progress": progress})

        # The server is held in its loading phase by the worker that never comes.
        self.page.route("**/dashboard/state", half_way)
        self.open(*CLUSTER)
        expect(self.page.get_by_role("progressbar", name="downloading: 50%")).to_be_visible()
        self.page.unroute_all(behavior="ignoreErrors")

    def test_the_keyboard_reaches_everything(self) -> None:
        self.open("--ngen", "4")
        expect(self.page.locator("#brain-legend")).not_to_be_empty()
        self.page.keyboard.type("one")
        self.page.keyboard.press("Shift+Enter")
        self.page.keyboard.type("two\n")
        expect(self.page.locator("#turns li")).to_have_count(1)
        self.assertEqual(self.page.locator(".question").text_content(), "one\ntwo")
        expect(self.page.locator("#send")).to_be_visible()
        # This reply has only control tokens, and so nothing to copy.
        between = ["#settings-toggle", "#clear", "#messages", ".retry"]
        for key, stops in [
            ("Shift+Tab", [*reversed(between), "#think"]),
            ("Tab", [*between, "#prompt", "#send", "#colour", "#zoom", "#grid"]),
        ]:
            for stop in stops:
                self.page.keyboard.press(key)
                expect(self.page.locator(stop)).to_be_focused()
        for key in ["Right", "Right", "Down", "Down"]:
            self.page.keyboard.press(f"Arrow{key}")
        expect(self.page.locator("#reading")).to_contain_text("layer 1, expert 1:")

    def test_text_has_contrast_in_light_and_dark(self) -> None:
        def luminance(selector: str, style: str) -> float:
            css = self.page.locator(selector).evaluate(f"node => getComputedStyle(node).{style}")
            linear = [
                ((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in re.findall(r"\d+", css)
            ]
            return float(0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2])

        self.open()
        expect(self.page.get_by_role("status")).to_have_text("ready")
        for is_dark in [False, True]:
            self.page.emulate_media(color_scheme="dark" if is_dark else "light")
            paper = luminance("body", "backgroundColor")
            self.assertEqual(paper < 0.5, is_dark)
            for selector in ["h1", "#model", "#status"]:
                low, high = sorted([paper, luminance(selector, "color")])
                self.assertGreater((high + 0.05) / (low + 0.05), 4.5, "WCAG's level AA")
            self.screenshot("dark" if is_dark else "light")

    def test_a_phone_shows_one_panel_at_a_time_and_never_scrolls_sideways(self) -> None:
        self.page.set_viewport_size({"width": 360, "height": 720})
        self.open(*CLUSTER, "--ngen", "8", "--model-id", "long" * 30)
        # The slow worker is the bottleneck, so every panel shows its name.
        self.join("w" * 64, *SLOW)
        self.ask("x" * 200)
        expect(self.page.locator("#turns li")).to_contain_text("w" * 64)
        for name in ["chat", "brain", "cluster", "profile"]:
            self.page.locator("nav").get_by_role("button", name=name).click()
            expect(self.page.locator("section:visible")).to_have_id(name)
            overflowing = """nodes => nodes.filter(node => node.scrollWidth > node.clientWidth)
                .map(node => node.id || node.tagName)"""
            boxes = self.page.locator("html, #instruments, #messages, section")
            self.assertEqual(boxes.evaluate_all(overflowing), [])
            self.screenshot(f"phone-{name}")


class Instruments(PageTest):
    def test_the_cluster_and_the_profile_name_one_bottleneck(self) -> None:
        self.open(*CLUSTER, "--ngen", "8")
        self.join("attic", *SLOW)
        self.ask("hello")
        named = self.page.locator("#turns li > p:last-child")
        expect(named).to_contain_text(re.compile(r"^Waiting for workers' disks .* for attic;"))
        expect(self.page.locator("#cluster-note")).to_have_text(f"Bottleneck: {named.inner_text()}")

    def test_joins_and_failures_appear_live_and_names_stay_text(self) -> None:
        self.open(*CLUSTER)
        expect(self.page.locator("#notice")).to_contain_text("Waiting for workers")
        expect(self.page.locator("#send")).to_be_disabled()
        self.screenshot("waiting")
        attic = self.join("attic")
        expect(self.page.get_by_role("status")).to_have_text("ready")
        other = self.join(MARKUP)
        events = self.page.locator("#events")
        expect(events).to_contain_text(f"{MARKUP} joined")
        expect(self.page.locator(".machine h3").last).to_have_text(MARKUP)
        self.page.get_by_label("Colour").select_option("owner")
        expect(self.page.locator("#brain-legend")).to_contain_text(MARKUP)
        expect(self.page.locator("main :is(img, b)")).to_have_count(0)

        attic.child.send_signal(signal.SIGSTOP)
        expect(events).to_contain_text("attic stopped answering")
        other.child.kill()
        expect(events).to_contain_text(f"{MARKUP} is gone")
        self.screenshot("failures")
        self.server.child.kill()
        expect(self.page.get_by_role("status")).to_have_text("offline")

    def test_the_brain_draws_and_flashes_kimi_k3s_82432_cells(self) -> None:
        widen(self.model, layers=92, experts=896)
        self.open("--cap", "200", "--draft", "0")
        expect(self.page.locator("#reading")).to_contain_text("92 layers × 896 experts")
        self.assertEqual(self.page.locator("#cells").evaluate(COUNT_LIT), 82_432)
        self.assertLess(self.page.locator("*").count(), 300, "cells are not elements")

        self.ask("hello")
        expect(self.page.locator(".answer > .note")).to_contain_text("tok/s")
        # A decoded token lights 16 cells of each layer; the prompt's flashes may still show.
        deadline, flashes = time.monotonic() + PATIENCE_SECONDS, self.page.locator("#flashes")
        while (lit := flashes.evaluate(COUNT_LIT)) not in range(16, 92 * 16 + 1, 16):
            self.assertLess(time.monotonic(), deadline, f"{lit} cells flash")
            self.page.wait_for_timeout(100)
        expect(self.page.locator("#brain-legend")).to_contain_text("in RAM")
        self.screenshot("k3")
        self.page.locator("#grid").hover()
        expect(self.page.locator("#reading")).to_contain_text(re.compile(r"layer 4\d, expert 44\d"))
