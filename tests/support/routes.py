"""An agent behind its routes in this process, on the test's own loop."""

from contextlib import asynccontextmanager

import httpx2
from fastapi import Header

from enfold.serve import create_app


async def user(x_user: str = Header()) -> str:
    return x_user


@asynccontextmanager
async def served(agent):
    """Gives `post(caller, path, **body)`, for the routes under /threads."""
    app = create_app(agent, identity=user)

    async def post(caller, path, **body):
        response = await client.post(f"/threads/{path}", json=body, headers={"x-user": caller})
        assert response.status_code == 200, response.text
        return response.json()

    async with (
        app.router.lifespan_context(app),
        httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app), base_url="http://localhost"
        ) as client,
    ):
        yield post
