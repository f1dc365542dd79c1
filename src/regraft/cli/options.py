"""Arguments and flags that several commands share."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A folder, or a Hub id as NAME or NAME@REVISION.")]
Layers = Annotated[int | None, Option(min=1, metavar="N", help="How many layers leave full attention.")]
Speedup = Annotated[
    float | None,
    Option(metavar="X", help="Decode this many times as fast as the teacher."),
]
Cache = Annotated[
    float | None,
    Option(
        metavar="SHARE",
        help="The share of the teacher's KV cache to keep at --context, such as 0.125.  "
        "[default: the least within a quality floor]",
    ),
]
MaxKl = Annotated[
    float | None,
    Option("--max-kl", metavar="X", help="The fastest hybrid whose KL on text at --context is within X, such as 0.01."),
]
Keep = Annotated[
    float | None,
    Option(
        metavar="SHARE", help="The smallest KV cache that keeps this share of each --task's score.  [default: 0.99]"
    ),
]
Recurrent = Annotated[
    float | None,
    Option(
        metavar="SHARE", help="The share of KV heads that take a recurrent --mixer. The others get a compressed cache."
    ),
]
TaskMatch = Annotated[str | None, Option(metavar="HOW", help="How a --task's replies are marked, as in eval.")]
TaskLimit = Annotated[
    int | None, Option(min=1, metavar="N", help="The most questions of each --task to use.  [default: 2400]")
]
AnswerTokens = Annotated[int | None, Option(min=1, metavar="N", help="The longest reply to a --task, as in eval.")]
Device = Annotated[
    str | None,
    Option(metavar="NAME", help="The GPU that will serve it, such as h100 or rtx4090.  [default: this machine]"),
]
Memory = Annotated[str | None, Option(metavar="SIZE", help="That device's memory, such as 48GB.")]
Bandwidth = Annotated[str | None, Option(metavar="RATE", help="That device's memory bandwidth, such as 900GB/s.")]
Lengths = Annotated[
    list[str] | None,
    Option(
        metavar="PROMPT+REPLY",
        help="Tokens of the requests to forecast: 8k+500, or a mix like 2k+300:70%,32k+1k:30%.  [default: --context]",
    ),
]
SharedPrefix = Annotated[
    str | None, Option(metavar="T", help="Forecast prompts that all begin alike, for 4k tokens or 50% of each.")
]
Weights = Annotated[
    str | None,
    Option(metavar="FORMAT", help="Forecast weights in bf16, fp8, int8, int4, mxfp4 or nvfp4.  [default: as stored]"),
]
Gpus = Annotated[int | None, Option(min=1, metavar="N", help="Forecast tensor parallelism over N such devices.")]
KvMemory = Annotated[
    str | None, Option(metavar="SIZE", help="Forecast this KV cache on each, as in vLLM's log.  [default: estimated]")
]
TemplateOption = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="An option of the chat template, such as enable_thinking=false. Repeatable."),
]
Context = Annotated[
    int | None, Option(min=128, metavar="T", help="The context that speed is judged at.  [default: 8000]")
]
Batch = Annotated[int | None, Option(min=1, metavar="B", help="The batch that speed is judged at.  [default: 8]")]
Target = Annotated[
    str | None,
    Option(metavar="RUNTIME", help="Build only what stock transformers, vllm with the plugin, or gguf can serve."),
]
Data = Annotated[
    list[str] | None,
    Option(
        metavar="PATH",
        help="Text or chats: a file, a folder or a Hub data set. Name its columns as in FILE#prompt=A,completion=B. "
        "Repeatable.  [default: the teacher's own]",
    ),
]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds all that is random.  [default: 0]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")]
AsJson = Annotated[bool, Option("--json", help="Print the figures as JSON.")]
Overlay = Annotated[
    str | None, Option("--overlay", metavar="OVERLAY", help="Attach this overlay, or this hybrid's, to MODEL.")
]
Placement = Annotated[str | None, Option(metavar="NAME", help="Which of a supernet's placements, or mixers, to use.")]
