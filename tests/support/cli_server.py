"""An `enfold serve` process, and a client for it."""

import subprocess
from contextlib import contextmanager

import httpx


@contextmanager
def serving(command, **options):
    command = [*command, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            url = process.stdout.readline().removeprefix("Serving at ").strip()
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            process.kill()
