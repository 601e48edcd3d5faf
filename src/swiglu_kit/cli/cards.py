"""`swiglu cards`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.markdown import Markdown
from rich.table import Table

from swiglu_kit.cli import options
from swiglu_kit.tools.cards import KINDS, find, library


def cards(
    name: Annotated[str | None, typer.Argument(metavar="[ID]", help="Such as AT-07, in any letter case.")] = None,
) -> None:
    """List the pattern cards, or print one."""
    console = Console(highlight=False, markup=False)
    if name is None:
        table = Table(box=None, show_header=False, pad_edge=False)
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True)
        for prefix, kind in KINDS.items():
            table.add_row(kind.capitalize(), style="bold")
            for card in library().values():
                if card.id.startswith(prefix):
                    table.add_row(f"  {card.id}", card.name, card.summary)
        console.print(table)
        return
    try:
        card = find(name)
    except ValueError as error:
        options.refuse(str(error))
    if console.is_terminal:
        console.print(Markdown(card.body))
    else:
        typer.echo(card.path.read_bytes(), nl=False)
