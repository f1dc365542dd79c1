"""The list of commands, and how their failures reach the user."""

import sys

import typer

from regraft.errors import UserError

app = typer.Typer(
    help="Turn a trained attention model into a faster hybrid that still answers like the original.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _commands() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="regraft")
    except (UserError, OSError) as error:
        from regraft.terminal import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
