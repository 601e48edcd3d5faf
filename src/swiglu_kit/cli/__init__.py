"""The `swiglu` command. Exit status 1 is a failed check, and 2 a usage error."""

import typer

from swiglu_kit.cli import cards, design, measure, new, tune

app = typer.Typer(
    help="SwiGLU operators for Ascend NPUs and NVIDIA GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(measure.check)
app.command()(measure.bench)
app.command()(tune.tune)
app.command()(cards.cards)
app.command()(new.new)
app.command()(design.design)
