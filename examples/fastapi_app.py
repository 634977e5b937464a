# fastapi_app.py
"""Delegates in one request, and collects the result in another, whichever worker gets it."""

from contextlib import asynccontextmanager
from typing import Annotated
from uuid import UUID

from fastapi import Body, FastAPI, Header, Query, Request
from fastapi.responses import JSONResponse

from bus import BusError, Conflict, InvalidMessage, UnknownTask, connect

HTTP_STATUS = {InvalidMessage: 422, UnknownTask: 404, Conflict: 409}


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with connect(name="api") as bus:  # One name, so each worker finds the others' tasks.
        yield {"bus": bus}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(BusError)
async def explain(request: Request, error: BusError):
    return JSONResponse({"error": error.code}, HTTP_STATUS.get(type(error), 503))


@app.post("/reports", status_code=202)
async def start(
    request: Request,
    topic: Annotated[str, Body(embed=True)],
    idempotency_key: Annotated[str | None, Header()] = None,
):
    handle = await request.state.bus.delegate("lead", topic, key=idempotency_key, deadline=3600)
    return {"id": handle.id}


@app.get("/reports/{task_id}")
async def collect(request: Request, task_id: UUID, wait: Annotated[float, Query(ge=0, le=30)] = 0):
    handle = await request.state.bus.handle(task_id, scope="roots")
    status = await handle.wait(wait)
    error = status.error.code if status.error else None
    return {"state": status.state, "result": status.value, "error": error}
