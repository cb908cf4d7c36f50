"""`shop.py` on FastAPI and asyncpg."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

import asyncpg
import fastapi


async def _leave_as_it_is(connection: object) -> None:
    """By default the pool resets each connection, with a query that psycopg's does not make."""


@contextlib.asynccontextmanager
async def _lifespan(app: fastapi.FastAPI) -> AsyncIterator[None]:
    if url := os.environ.get("DATABASE_URL"):
        app.state.pool = await asyncpg.create_pool(
            url, min_size=20, max_size=20, reset=_leave_as_it_is
        )
    yield


app = fastapi.FastAPI(lifespan=_lifespan)


@app.get("/wait/{number}")
async def wait(number: int) -> dict[str, int | str]:
    await asyncio.sleep(0.01)
    return {"id": number, "name": "ok"}


@app.get("/query/{number}")
async def query(number: int) -> dict[str, int | str]:
    name = await app.state.pool.fetchval("select name from items where id = $1", number)
    return {"id": number, "name": name}
