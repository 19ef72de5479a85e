"""schemathesis, on the routes' own OpenAPI document: no 500, and answers as it says."""

import subprocess
import sys

import pytest

from enfold.serve import ClientTools, create_app

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"
EVERYTHING = [
    "system_messages",
    "tool_calls",
    "image_urls",
    "state",
    "context",
    "edits",
    "list_threads",
]


async def repeat(words: list[str], times: int = 1) -> dict[str, int]:
    return dict.fromkeys(words, times)


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("served", ["agent", "lenient agent", "function"])
def test_generated_requests(serve, agent, served, tmp_path, caplog):
    allow = EVERYTHING if served == "lenient agent" else []
    options = {"allow": allow}
    if served == "lenient agent":
        agent = agent.with_middleware(ClientTools())
        options |= {"approver": lambda: "boss", "context_factory": lambda mail: None}
    client = serve(create_app(repeat if served == "function" else agent, **options), "")
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.base_url}/openapi.json"]
    command += ["--checks", f"{CHECKS},response_schema_conformance", "--seed", "1"]
    command += ["--max-examples", "25", "--phases", "examples,coverage,fuzzing", "--no-color"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=380)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    # A failure inside a stream comes after its status of 200, so only the log shows it.
    assert not [one for one in caplog.records if one.levelname == "ERROR"]
