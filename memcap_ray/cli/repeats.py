"""Refusing an option that is given twice. The parser alone would keep the last value and silently drop the others."""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperGroup

from memcap_ray.core.errors import InputError


class NoRepeats(TyperGroup):
    """The top command. An option that is declared as a list may be repeated, and any other may be given only once."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        _refuse_repeats(self, ctx, args)
        return super().resolve_command(ctx, args)


def _refuse_repeats(command: Any, context: typer.Context, arguments: list[str]) -> None:
    if isinstance(command, TyperGroup):
        if arguments and (inner := command.get_command(context, arguments[0])):
            _refuse_repeats(inner, context, arguments[1:])
        return
    # Any other fault is left for the real parsing to report.
    parser = command.make_parser(typer.Context(command, context, resilient_parsing=True))
    _, _, in_order = parser.parse_args(list(arguments))
    for option, count in Counter(in_order).items():
        if count == 1 or option.multiple:
            continue
        if not option.is_flag:
            raise InputError(f"{option.opts[0]} is given {count} times, and takes one value: give it once")
        if option.opts[0] in arguments and set(option.secondary_opts) & set(arguments):
            raise InputError(f"{option.opts[0]} and {option.secondary_opts[0]} contradict each other: give one")
