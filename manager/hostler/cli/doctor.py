"""backends and doctor: what this machine can run, and what would fix the rest."""

from typing import Annotated, Any

import typer

from hostler.cli import options
from hostler.cli.client import Client
from hostler.cli.display import print_json, print_table, printable
from hostler.units import format_bytes

_Seconds = Annotated[
    float, options.duration_option("--stall-timeout", "Give up on a backend that is silent for this long.")
]
_START_SECONDS = 60.0


def backends(
    server: Annotated[str | None, typer.Option(help="Ask this server instead of starting each backend here.")] = None,
    api_key: options.Key = None,
    stall_timeout: _Seconds = _START_SECONDS,
    as_json: options.Json = False,
) -> None:
    """List the installed backends, and whether each one starts."""
    if server:
        statuses = Client(server, api_key).call("/admin/backends")["backends"]
    else:
        from hostler import hardware
        from hostler.cli.checkup import check_backends
        from hostler.plugins import discover

        statuses = check_backends(discover(), hardware.probe(), stall_timeout)
    if as_json:
        print_json(statuses)
    else:
        _print_backends(statuses)


def _print_backends(statuses: list[dict[str, Any]]) -> None:
    rows = []
    for status in statuses:
        rows.append((status["name"], status["state"], status["reason"] or status["description"]))
        rows += [("", "", status["remedy"])] if status["remedy"] else []
    print_table(("BACKEND", "STATE", "DETAIL"), rows)


def doctor(
    model: Annotated[str | None, typer.Argument(help="A name or a path, to see its plan.")] = None,
    load: Annotated[bool, typer.Option("--load", help="Also load the model, and report where it really is.")] = False,
    models: options.Models = None,
    cache: options.Cache = None,
    stall_timeout: _Seconds = _START_SECONDS,
) -> None:
    """Show the hardware, each backend's state with its remedy, and the plan for a model."""
    from hostler import hardware
    from hostler.cli import checkup
    from hostler.cli.local import open_catalog, resolve
    from hostler.settings import SupervisorSettings, default_cache

    catalog, plugins = open_catalog(models)
    names = resolve(catalog, model, may_pull=False) if model else []
    machine = hardware.probe()
    print(f"CPU     {hardware.cpu_description()}, {machine.threads} usable cores")
    print(f"Memory  {format_bytes(machine.free_ram_bytes)} free of {format_bytes(machine.total_ram_bytes)}")
    for gpu in machine.gpus:
        print(f"GPU     {gpu.name}, {format_bytes(gpu.free_bytes)} free of {format_bytes(gpu.total_bytes)}")
    if not machine.gpus:
        print("GPU     none found")
    print(f"Models  {catalog.folder}\n", flush=True)
    _print_backends(checkup.check_backends(plugins, machine, stall_timeout))
    settings = SupervisorSettings(cache=(cache or default_cache()).absolute(), stall_timeout=stall_timeout)
    for name in names:
        print(flush=True)
        for line in checkup.plan_lines(catalog.get(name), plugins, machine):
            print(printable(line), flush=True)
        if load:
            print(printable("\n".join(checkup.load_lines(catalog, plugins, settings, name))))
