"""Scoring the same tokens alone and through workers."""

import json

from support import eventually


class Scoring:
    """Some token ids, and their logits from a single process."""

    def __init__(self, coli, model, tokens, listen="127.0.0.1:0", prefix=(), first_id=1000):
        self.coli, self.listen, self.prefix = coli, listen, prefix
        ids, self.logits = coli.folder / "tokens.json", coli.folder / "logits.f32"
        ids.write_text(json.dumps([first_id + 37 * index for index in range(tokens)]))
        self.words = ["score", "--json", "--model", model, "--tokens", ids, "--logits", self.logits]
        coli.run(*self.words)
        self.expected = self.logits.read_bytes()

    def start(self, workers, *flags):
        """Starts a coordinator that leaves the experts to so many workers."""
        self.logits.unlink()
        cluster = ["--cluster-listen", self.listen, "--min-workers", workers, "--no-local-experts"]
        self.coordinator = self.coli.start(*self.words, *cluster, *flags, prefix=self.prefix)
        self.address = self.coordinator.logged(r"cluster listening on (\S+)\s")

    def join(self, name, *flags, **options):
        own = ["--name", name, "--store", self.coli.folder / name]
        return self.coli.join(self.coordinator, *own, *flags, **options)

    def wait_until_under_way(self):
        def calls():
            words = ["cluster", "status", "--coordinator", self.address]
            workers = self.coli.json(*words, prefix=self.prefix)["workers"]
            return sum(worker["expert_calls"] for worker in workers)

        eventually(calls)

    def finish(self):
        """Checks the logits' bits, and gives the share of the experts that workers computed."""
        result = json.loads(self.coordinator.output())
        same = self.logits.read_bytes() == self.expected
        assert same, "the logits differ from those of one process"
        return result["stats"]["remote_share"]
