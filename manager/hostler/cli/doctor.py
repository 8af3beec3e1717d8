"""doctor: what this machine can run, and what would fix the rest."""

from typing import TYPE_CHECKING, Annotated

import typer

from hostler.cli import options
from hostler.cli.backends import describe_gpu, print_backends
from hostler.cli.display import print_json, printable
from hostler.common.units import free_of
from hostler_sdk import Backend, Hardware, HostlerError

if TYPE_CHECKING:
    from hostler.backends.registry import Plugins
    from hostler.cli.plans import ShownPlan


def doctor(
    model: Annotated[
        str | None,
        typer.Argument(help="A name or a path, to see its plan. It need not be pulled yet."),
    ] = None,
    load: Annotated[
        bool, typer.Option("--load", help="Also load the model, and report where it really is.")
    ] = False,
    gpus: Annotated[
        str | None,
        typer.Option(help="Plan for these cards instead: 24GiB,12GiB or 4x24GiB or 96GiB:shared."),
    ] = None,
    ram: Annotated[str | None, typer.Option(help="Plan for this much RAM instead.")] = None,
    as_json: options.Json = False,
    models: options.Models = None,
    cache: options.Cache = None,
    stall_timeout: options.StartTimeout = options.START_SECONDS,
) -> None:
    """Show the hardware, each backend's state with its remedy, and the plan for a model."""
    from hostler.backends.queries import EngineQueries
    from hostler.cli import checkup
    from hostler.cli.local import open_catalog, resolve
    from hostler.cli.plans import ShownPlan
    from hostler.common.settings import SupervisorSettings, default_cache

    is_described = gpus is not None or ram is not None
    _check_flags(has_model=bool(model), is_described=is_described, load=load, as_json=as_json)
    catalog, plugins = open_catalog(models)
    machine = _described(EngineQueries(plugins).hardware(), gpus, ram, plugins)
    found = resolve(catalog, model) if model else []
    if as_json and isinstance(found, list) and len(found) > 1:
        raise HostlerError("invalid_request", f"--json takes one model, of {', '.join(found)}.")
    if not as_json:
        _print_machine(machine)
        print(f"Models  {catalog.folder}", flush=True)
    if not as_json and not is_described:
        print()
        print_backends(checkup.check_backends(plugins, machine, stall_timeout))
    settings = SupervisorSettings(
        cache=(cache or default_cache()).absolute(), stall_timeout=stall_timeout
    )
    if not isinstance(found, list):
        _print_plan(ShownPlan.before_a_pull(found, catalog, machine), as_json=as_json)
        if load:
            message = f"--load needs the model. Run: hostler pull {found.name}"
            raise HostlerError("model_not_found", message)
        return
    for name in found:
        _print_plan(ShownPlan.of(catalog.get(name), plugins, machine), as_json=as_json)
        if load:
            print(printable("\n".join(checkup.load_lines(catalog, plugins, settings, name))))


def _check_flags(*, has_model: bool, is_described: bool, load: bool, as_json: bool) -> None:
    if (is_described or as_json) and not has_model:
        problem = "--gpus, --ram and --json are for a plan. Name a model: hostler doctor MODEL"
    elif (is_described or as_json) and load:
        problem = "--load loads on this machine, and reports in words. Give it without the others."
    else:
        return
    raise HostlerError("invalid_request", problem)


def _described(
    machine: Hardware, gpus: str | None, ram: str | None, plugins: "Plugins"
) -> Hardware:
    from hostler.hardware import described

    # Those that would list the cards if they were there.
    users = [each.name for each in plugins.backends if type(each).devices is not Backend.devices]
    flag = "--ram"
    try:
        if ram is not None:
            machine = described.with_ram(machine, ram)
        flag = "--gpus"
        if gpus is not None:
            machine = described.with_gpus(machine, gpus, users)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None
    return machine


def _print_machine(machine: Hardware) -> None:
    from hostler.hardware import cpu_description

    print(f"CPU     {cpu_description()}, {machine.threads} usable cores")
    print(f"Memory  {free_of(machine.free_ram_bytes, machine.total_ram_bytes)}")
    for gpu in machine.gpus:
        print(printable(f"GPU     {describe_gpu(gpu)}"))
    for maker in machine.unlisted_gpus:
        print(f"GPU     one from {maker}, which no engine lists")
    if not machine.gpus and not machine.unlisted_gpus:
        print("GPU     none found")


def _print_plan(shown: "ShownPlan", *, as_json: bool) -> None:
    if as_json:
        print_json(shown.as_json())
    else:
        print(printable("\n".join(["", *shown.lines()])), flush=True)
    if not shown.candidates:
        raise HostlerError("model_load_failed", f'No backend can run "{shown.name}" here.')
