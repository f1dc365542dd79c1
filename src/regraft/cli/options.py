"""Flags that `retrofit` and `search` share."""

from typing import Annotated

from typer import Option

Layers = Annotated[int | None, Option(min=1, metavar="N", help="How many layers leave full attention.")]
Speedup = Annotated[
    float | None,
    Option(metavar="X", help="Decode this many times as fast as the teacher.  [default: a little over 2]"),
]
Context = Annotated[
    int | None, Option(min=128, metavar="T", help="The context that speed is judged at.  [default: 8000]")
]
Batch = Annotated[int | None, Option(min=1, metavar="B", help="The batch that speed is judged at.  [default: 8]")]
Target = Annotated[
    str | None,
    Option(metavar="RUNTIME", help="Build only what transformers, vllm or gguf can serve without regraft's model."),
]
Data = Annotated[
    list[str] | None,
    Option(
        metavar="PATH",
        help="Text or chats: a file, a folder or a Hub data set. Repeatable.  [default: the teacher's own]",
    ),
]
Seed = Annotated[int | None, Option(min=0, metavar="N", help="Seeds the data's order and all sampling.  [default: 0]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")]
AsJson = Annotated[bool, Option("--json", help="Print the figures as JSON.")]
