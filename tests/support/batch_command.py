"""Running `enfold batch`, in this process or in a child."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from enfold_cli import main

AGENT, PLAIN = "support.batch_agents:agent", "support.batch_agents:plain"


class Command:
    """The files of one job. `calls()` are the inputs that its model was paid for."""

    def __init__(self, folder, capsys, monkeypatch):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self._calls, self._capsys = folder / "calls", capsys
        self._calls.touch()
        monkeypatch.setenv("BATCH_CALLS", str(self._calls))
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)

    def rows(self, *rows):
        rows = [{"input": row} if isinstance(row, str) else row for row in rows]
        self.input.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def _words(self, options, agent):
        words = ["batch", agent, self.input, "-o", self.output, *options]
        return [str(word) for word in words if word is not None]

    def __call__(self, *options, agent=PLAIN, code=0):
        """Run it, and return what it said."""
        found = main(self._words(options, agent))
        said = self._capsys.readouterr().err
        assert found == code, said
        return said

    @contextmanager
    def child(self, *options, agent=PLAIN, **popen):
        command = [sys.executable, "-m", "enfold_cli", *self._words(options, agent)]
        popen = {"stderr": subprocess.PIPE, "text": True, **popen}
        with subprocess.Popen(command, **popen) as process:
            try:
                yield process
            finally:
                process.kill()

    def written(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def wait_for(self, lines, process):
        deadline = time.monotonic() + 90
        while self.written() < lines:
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def results(self):
        """The lines by id, once it is sure that no id has two."""
        lines = [json.loads(line) for line in self.output.read_bytes().splitlines()]
        by_id = {line["id"]: line for line in lines}
        assert len(by_id) == len(lines)
        return by_id

    def outputs(self):
        return {id: line["output"] for id, line in self.results().items()}

    def calls(self):
        return self._calls.read_text().splitlines()
