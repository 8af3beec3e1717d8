"""/page/admin: finding a model, and getting it to run. Those routes are no public API."""

from dataclasses import asdict
from typing import Literal

import anyio
from aiohttp import web

from hostler.auth.access import Caller, allow
from hostler.planning import search
from hostler.rest.bodies import read_body
from hostler.rest.replies import reply
from hostler.rest.shapes import Body
from hostler.rest.state import SUPERVISOR

routes = web.RouteTableDef()


class _Job(Body):
    kind: Literal["pull", "install"]
    name: str


@routes.get("/page/admin/search")
@allow(Caller.ADMIN)
async def find(request: web.Request) -> web.Response:
    machine = await request.app[SUPERVISOR].listings.hardware()
    word, note = request.query.get("word", "")[:200], ""
    if word:
        on_the_hub = await anyio.to_thread.run_sync(search.on_the_hub, word, machine)
        found = search.known(machine, word) + (on_the_hub or [])
        found = search.as_typed(word, found, machine) + found
        note = search.HUB_FAILED if on_the_hub is None else ""
    elif "all" in request.query:
        found = sorted(search.known(machine), key=lambda row: not row["fits"])
    else:
        found = search.suggestions(machine)
    models = [row | {"why": search.why_it_fits(row, machine)} for row in found]
    return reply({"models": models, "note": f"{'Nothing was found. ' * (not found)}{note}"})


@routes.get("/page/admin/jobs")
@allow(Caller.ADMIN)
async def jobs(request: web.Request) -> web.Response:
    supervisor = request.app[SUPERVISOR]
    entries = await supervisor.listings.entries()
    asked = {request.query.get("model", ""), *supervisor.jobs.pulled}
    needs = [await supervisor.listings.need_of(each) for each in entries if each.name in asked]
    return reply(
        {
            "jobs": [asdict(job) for job in supervisor.jobs],
            "needs": [need._asdict() for need in needs if need],
            "removable": [each.name for each in entries if each.source in ("pulled", "imported")],
        }
    )


@routes.post("/page/admin/jobs/start")
@routes.post("/page/admin/jobs/cancel")
@routes.post("/page/admin/jobs/dismiss")
@allow(Caller.ADMIN)
async def change_a_job(request: web.Request) -> web.Response:
    kind, name = await read_body(request, _Job, lambda body: (body.kind, body.name[:200]))
    getattr(request.app[SUPERVISOR].jobs, request.url.name)(kind, name)
    return reply({})
