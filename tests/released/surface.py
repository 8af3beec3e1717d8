"""Prints the commands, flags, variables and SDK names of the installed hostler, one to a line."""

import dataclasses
import inspect

import typer.main

import hostler_sdk
from hostler.cli.main import app


def command_lines(name, command):
    yield name
    for parameter in command.params:
        for spelling in (*parameter.opts, *parameter.secondary_opts):
            yield f"{name} {spelling}"
        if parameter.envvar:
            yield f"{name} ${parameter.envvar}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_lines(f"{name} {word}", subcommand)


def parameter_lines(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_position = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        yield f"{name}({parameter.name})" + (f" at {position}" if by_position else "")


def sdk_lines(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameter_lines(name, value)
    if not inspect.isclass(value):
        return
    ours = [each for each in value.__mro__ if each.__module__.startswith("hostler_sdk")]
    members = {member for each in ours for member in (*vars(each), *inspect.get_annotations(each))}
    for member in sorted(members):
        if member == "__init__" or not member.startswith("_"):
            yield from sdk_lines(f"{name}.{member}", getattr(value, member, None))
    # What a program must provide. More of it would break that program, so the line is a whole.
    required = sorted(getattr(value, "__abstractmethods__", ()))
    if dataclasses.is_dataclass(value):
        parameters = inspect.signature(value).parameters.values()
        required += [each.name for each in parameters if each.default is each.empty]
    yield f"{name} requires {required}"


def surface():
    lines = [*command_lines("hostler", typer.main.get_command(app))]
    for name in hostler_sdk.__all__:
        lines += sdk_lines(f"hostler_sdk.{name}", getattr(hostler_sdk, name))
    return lines


if __name__ == "__main__":
    print("\n".join(surface()))
