"""The Kubernetes manifests, the systemd units and the shell completions."""

import shutil
import subprocess

from support import BINARY, ROOT, run


def test_the_kubernetes_manifests_fit_the_apis_schemas(coli):
    folder = shutil.copytree(ROOT / "deploy/kubernetes", coli.folder / "kubernetes")
    token = coli.run("cluster", "token").strip()
    (folder / ".env").write_text(f"COLI_API_KEY=key\nCOLI_CLUSTER_TOKEN={token}\n")
    (folder / "all.yaml").write_text(run("kustomize", "build", folder))
    run("kubernetes-validate", "--strict", folder / "all.yaml")


def test_systemd_has_no_complaint(tmp_path):
    # systemd wants the program to exist, and reports an unknown setting without failing.
    units = list((ROOT / "deploy/systemd").glob("*.service"))
    for unit in units:
        (tmp_path / unit.name).write_text(
            unit.read_text().replace("/usr/local/bin/coli", str(BINARY))
        )
    words = ["systemd-analyze", "verify", *(tmp_path / unit.name for unit in units)]
    done = subprocess.run(words, check=False, capture_output=True, text=True)
    assert units and (done.returncode, done.stdout + done.stderr) == (0, "")


def test_bash_completes_a_flag(coli):
    typing = "COMP_WORDS=(coli serve --cluster-l) COMP_CWORD=2; _coli coli --cluster-l serve"
    script = f'{coli.run("completions", "bash")}\n{typing}; echo "${{COMPREPLY[*]}}"'
    assert run("bash", input=script) == "--cluster-listen\n"
