from typing import Annotated

from typer import Argument, Option

from regraft.cli import options


def generate(
    model: options.Model,
    prompt: Annotated[str, Argument(help="What the user says.")],
    max_new_tokens: Annotated[int, Option(help="The longest reply.")] = 256,
    temperature: Annotated[float, Option(help="0 takes the likeliest token each time.")] = 0.0,
    seed: options.Seed = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it stands, with no chat template.")] = False,
    placement: options.Placement = None,
) -> None:
    """Stream a reply."""
    from regraft.model import replies
    from regraft.terminal import printable

    pieces = replies.generate(
        model,
        prompt,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed or 0,
        raw=raw,
        placement=placement,
    )
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()
