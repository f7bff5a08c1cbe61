"""The HTTP API that E2B's code interpreter SDKs call."""

import asyncio
import base64
import contextlib
import json
from typing import Any

from aiohttp import web
from contexts import Context

PORT = 49999
HOME = "/home/user"
# The daemon sends the sandbox's variables in this header, as JSON in base64.
VARIABLES_HEADER = "hotcell-variables"
MAX_HEADER_BYTES = 2 << 20
MAX_BODY_BYTES = 64 << 20

contexts: dict[str, Context] = {}
routes = web.RouteTableDef()


async def start_context(directory: str) -> Context:
    context = await Context.start(directory)
    contexts[context.id] = context
    return context


def find(context_id: str) -> Context:
    if context_id not in contexts:
        raise web.HTTPNotFound(text=f"Context {context_id} not found")
    return contexts[context_id]


async def read_order(request: web.Request) -> dict[str, Any]:
    try:
        order = dict(await request.json())
    except (TypeError, ValueError):
        raise web.HTTPBadRequest(text="the body must be a JSON object") from None
    if str(order.get("language") or "python").lower() != "python":
        advice = "this template runs only Python; start other languages with commands.run"
        raise web.HTTPBadRequest(text=advice)
    return order


@routes.post("/execute")
async def execute(request: web.Request) -> web.StreamResponse:
    order = await read_order(request)
    context = find(order.get("context_id") or next(iter(contexts)))
    of_sandbox = json.loads(base64.b64decode(request.headers.get(VARIABLES_HEADER, "e30=")))
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(request)
    outputs = context.execute(str(order.get("code", "")), of_sandbox, order.get("env_vars") or {})
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            await response.write(json.dumps(output).encode() + b"\n")
    return response


@routes.get("/contexts")
async def list_contexts(_: web.Request) -> web.Response:
    return web.json_response([context.describe() for context in contexts.values()])


@routes.post("/contexts")
async def create_context(request: web.Request) -> web.Response:
    directory = str((await read_order(request)).get("cwd") or HOME)
    try:
        return web.json_response((await start_context(directory)).describe())
    except OSError as error:
        raise web.HTTPBadRequest(text=f"cannot start a context in {directory}: {error}") from None


@routes.post("/contexts/{id}/restart")
async def restart_context(request: web.Request) -> web.Response:
    await find(request.match_info["id"]).restart()
    return web.json_response(None)


@routes.delete("/contexts/{id}")
async def remove_context(request: web.Request) -> web.Response:
    context = find(request.match_info["id"])
    if context.id == next(iter(contexts)):
        # Code that names no context needs this one, so it is only emptied.
        await context.restart()
    else:
        await contexts.pop(context.id).stop()
    return web.json_response(None)


async def main() -> None:
    await (await start_context(HOME)).preload()
    application = web.Application(client_max_size=MAX_BODY_BYTES)
    application.add_routes(routes)
    # A client that gives up cancels its handler, which interrupts its code.
    runner = web.AppRunner(application, handler_cancellation=True, max_field_size=MAX_HEADER_BYTES)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", PORT).start()
    await asyncio.Event().wait()


asyncio.run(main())
