"""The commands. Each exits with 0 for an answer, 1 for a no, and 2 for bad input."""

import io
import sys
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import roofcast

from ..models.base.errors import DoesNotFitError, InputError
from .catalogues import examples, gpus, models
from .graph import graph
from .measure.bound import bound
from .measure.calibrate import calibrate
from .measure.compare import compare
from .measure.inspect import inspect
from .measure.predict import predict
from .measure.profile import profile
from .measure.refit import refit
from .memory import memory
from .serving.estimate import estimate
from .serving.fleet import fleet
from .serving.plan import plan
from .serving.simulate import simulate
from .serving.sweep import sweep
from .study import study
from .train import train


class _Command(TyperCommand):
    """Refuses a repeat of an option that takes one value here, but several in another command.

    Who repeats `--gpu` expects a comparison, as in `plan`. Of any other option the last value
    counts, so that a suggested change can be added to the end of a command.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        commands = ctx.find_root().command.commands.values()
        repeatable = {each.name for other in commands for each in other.params if each.multiple}
        for option, times in Counter[Any](given).items():
            if times > 1 and option.name in repeatable and not option.multiple:
                raise InputError(
                    f"{option.opts[0]} is given {times} times, but `roofcast {self.name}` takes "
                    "one value for it. Keep one, or run the command once for each."
                )
        return super().parse_args(ctx, args)


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    plan,
    simulate,
    estimate,
    memory,
    train,
    graph,
    fleet,
    sweep,
    profile,
    inspect,
    bound,
    compare,
    study,
    predict,
    calibrate,
    refit,
    gpus,
    models,
    examples,
):
    app.command(cls=_Command)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"roofcast {roofcast.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """What a GPU workload will need and do, before you rent the GPUs."""


def run(arguments: list[str] | None) -> None:
    """Run the command that `arguments` name, and turn a fault in its input into a message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="roofcast")
    except InputError as error:
        from ..reports.formatting import printable

        print(printable(f"roofcast: {error}"), file=sys.stderr)
        sys.exit(1 if isinstance(error, DoesNotFitError) else 2)
    except MemoryError:
        print(
            "roofcast: this machine's memory ran out. Give fewer requests, a shorter duration or "
            "a part of the file.",
            file=sys.stderr,
        )
        sys.exit(2)
