"""The `quack-aot` command. Each subcommand imports what it needs, so `--help` is quick."""

import sys

import typer

from ..core.errors import QuackError
from . import bench, look, soak, stages, tune

app = typer.Typer(
    help="GPU kernels for PyTorch, tuned and compiled ahead of time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
CHECKS = stages.verify, soak.soak
for command in (look.demo, look.info, look.explain, *CHECKS, bench.bench, tune.tune):
    app.command()(command)
for name, stage in stages.STAGES.items():
    app.command(name, rich_help_panel="Stages of the generator, in order")(stage)


def main() -> None:
    try:
        app()
    except (QuackError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
