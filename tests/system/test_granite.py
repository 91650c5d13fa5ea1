"""The real default model: its reference answers, and its memory when it is streamed."""

import json
import os
import re

from support import BINARY, ROOT, ignored_rust_test, run


def test_prompts_and_greedy_tokens_are_those_of_transformers():
    ignored_rust_test("text::granite")


def test_a_long_reply_stays_under_the_flag_and_under_a_containers_limit(coli, granite):
    prompt = " ".join((ROOT / "LICENSE").read_text().split())[:5000]
    job = ["run", "--json", "--temp", 0, "--ngen", 256, "--ignore-eos", prompt]
    flagged = json.loads(coli.run(*job, "--model", granite, "--ram", 0.4))

    # The image is the binary and its libraries, so nothing is pulled.
    image, archive = f"coli-memory-{os.getpid()}", coli.folder / "image.tar"
    run("tar", "-chPf", archive, BINARY, *re.findall(r"/\S+", run("ldd", BINARY)))
    run("docker", "import", archive, image)
    coli.callback(run, "docker", "rmi", "-f", image)
    docker = [
        "docker",
        "run",
        "--rm",
        "--network",
        "none",
        "--memory",
        "450000000",
        "--memory-swap",
        "450000000",
    ]
    inside = [BINARY, *job, "--model", "/model", "--state-dir", "/state"]
    contained = json.loads(run(*docker, "-v", f"{granite}:/model:ro", image, *inside))

    for result, ceiling in (flagged, 400e6), (contained, 450e6):
        assert result["stats"]["prefill_tokens"] >= 1000 and len(result["tokens"]) == 256
        assert result["stats"]["peak_rss_bytes"] < ceiling
    assert flagged["tokens"] == contained["tokens"]
