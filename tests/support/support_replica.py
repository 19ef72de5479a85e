"""One replica of examples/support_agent.py, with a scripted clerk and short waits."""

import re
import runpy
import socket
import sys
from datetime import timedelta
from pathlib import Path

import uvicorn

from enfold import ToolCall
from enfold.testing import FunctionModel

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "support_agent.py"


def clerk(request):
    assert not re.search(r"\w@example\.com|4111 1111", repr(request.messages))
    first, last = request.messages[0].text, request.messages[-1]
    address = re.search(r"I am (\S+),", first)[1]
    if last.text == first:
        return ToolCall("1", "find_orders", {"email": address})
    if last.role == "tool" and last.name == "find_orders":
        return ToolCall("2", "refund", {"order_id": re.search(r"A-\d+", last.text)[0]})
    if last.role == "tool" and last.name == "send_email":
        return "Done."
    return ToolCall("3", "send_email", {"to": address, "text": last.text})


if __name__ == "__main__":
    store, shop, *seconds = sys.argv[1:]
    names, waits = runpy.run_path(str(EXAMPLE)), [timedelta(seconds=float(n)) for n in seconds]
    app = names["build_app"](FunctionModel(clerk), store, names["Shop"](shop), *waits)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
