"""Prometheus's own checker reads /metrics, and the manual's example of its config."""

import re

from support import ROOT, eventually, fetch, run

MANUAL = (ROOT / "docs/observability.md").read_text()


def test_metrics_are_valid_and_documented(coli, tiny):
    cluster = ["--cluster-listen", "127.0.0.1:0", "--min-workers", 2, "--no-local-experts"]
    server, url = coli.serve("--model", tiny, "--threads", 1, *cluster)
    server.logged("(cluster listening on)")
    run("promtool", "check", "metrics", input=fetch(f"{url}/metrics"))

    # The two workers have one name, which needs escaping.
    for _ in range(2):
        coli.join(server, "--name", 'a "b" \\ é', "--threads", 1)
    eventually(lambda: fetch(f"{url}/ready"))
    fetch(f"{url}/v1/completions", {"prompt": "Once upon a time", "ignore_eos": True})
    metrics = fetch(f"{url}/metrics")
    run("promtool", "check", "metrics", input=metrics)
    assert metrics.count("\ncoli_worker_ready{") == 2
    names = re.findall(r"^# TYPE coli_(\S+)", metrics, re.MULTILINE)
    assert names and [name for name in names if f"`{name}`" not in MANUAL] == []


def test_the_manuals_prometheus_config_is_valid(tmp_path):
    (config,) = re.findall(r"^```yaml\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
    (tmp_path / "prometheus.yml").write_text(config)
    (tmp_path / "coli-api-key").touch()
    run("promtool", "check", "config", tmp_path / "prometheus.yml")
