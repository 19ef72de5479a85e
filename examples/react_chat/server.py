"""A React page on `useChat`, and the agent behind it, which refunds once its user has approved.

    cd examples/react_chat
    npm install && npm run build
    python server.py --model openai:gpt-5.5

Open http://127.0.0.1:8000/ and try "Refund order 1042." Reload the page at any moment.
"""

import argparse
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.responses import FileResponse

from enfold import Agent, Model, tool
from enfold.serve import add_routes
from enfold.stores import SQLiteStore
from enfold_middleware import HumanInTheLoop

HERE = Path(__file__).parent


@tool
async def refund(order: int) -> str:
    """Refund an order, by its number."""
    return f"Order {order} is refunded."


def build_app(model: Model | str, database: str) -> FastAPI:
    agent = Agent(
        model,
        name="refunds",
        tools=[refund],
        middleware=[HumanInTheLoop([refund])],
        store=SQLiteStore(database),
    )
    app = FastAPI()
    add_routes(app, agent)

    @app.get("/")
    async def page() -> FileResponse:
        return FileResponse(HERE / "index.html")

    @app.get("/chat.js")
    async def script() -> FileResponse:
        return FileResponse(HERE / "dist" / "chat.js")

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve the chat page and its agent.")
    parser.add_argument("--model", default="local", help='"local", or such as openai:gpt-5.5')
    parser.add_argument("--database", default="chat.db", help="the SQLite file")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    app = build_app(options.model, options.database)
    uvicorn.run(app, host="127.0.0.1", port=options.port, timeout_graceful_shutdown=10)
