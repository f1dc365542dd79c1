"""`--keep` on a support assistant's task: made-up product manuals, each with many questions that have short answers."""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import regraft
from experiments.display import print_table

ROOT = Path(__file__).parents[1]
FACTS_A_PART = 3

_INSTRUCTION = "You are a support assistant. Answer from the manual below with the value alone, and no sentence."
_BRANDS = ("Altavia", "Brenmoor", "Corvane", "Dellwick", "Estrum", "Fenlow", "Galdor", "Harwen", "Istrel", "Jorvane")
_PRODUCTS = ("dishwasher", "washing machine", "coffee machine", "air purifier", "floor scrubber", "ice maker")
_PARTS = (
    *("drain pump", "door hinge", "power cable", "control knob", "water tank", "drive belt", "cooling fan"),
    *("heating coil", "carbon filter", "rubber seal", "glass lid", "spray nozzle", "drip tray", "wall bracket"),
    *("display panel", "inlet hose", "safety valve", "motor brush", "rear wheel", "carry handle", "backup battery"),
    *("steam pipe", "wire basket", "pressure gauge", "dust bag", "circuit board", "mixing paddle", "level sensor"),
    *("top shelf", "child lock", "warning lamp", "foam pad", "gear box", "remote keypad", "salt dispenser"),
)
_COLOURS = ("red", "blue", "green", "yellow", "black", "white", "orange", "purple", "brown", "grey", "pink", "silver")
_CITIES = ("Lisbon", "Oslo", "Dublin", "Vienna", "Prague", "Madrid", "Warsaw", "Athens", "Toronto", "Osaka", "Nairobi")
_MATERIALS = ("steel", "copper", "nylon", "brass", "aluminium", "silicone", "titanium", "ceramic", "bronze", "zinc")
# A sentence, the question on it, and the values that it may state.
_FACTS = (
    ("The part number of the {part} is {value}.", "What is the part number of the {part}?", range(10_000, 100_000)),
    ("A new {part} costs {value} dollars.", "How many dollars does a new {part} cost?", range(11, 400)),
    ("The {part} weighs {value} grams.", "How many grams does the {part} weigh?", range(25, 990)),
    ("The label on the {part} is {value}.", "What colour is the label on the {part}?", _COLOURS),
    ("The {part} ships from our warehouse in {value}.", "Which city does the {part} ship from?", _CITIES),
    ("Inspect the {part} every {value} days.", "Every how many days should I inspect the {part}?", range(12, 181)),
    ("The screws of the {part} are made of {value}.", "What are the screws of the {part} made of?", _MATERIALS),
    ("A faulty {part} shows error code {value}.", "Which error code does a faulty {part} show?", range(101, 1000)),
)
_ADVICE = (
    "Unplug the appliance and let it cool before you begin any work here.",
    "Wipe the area with a soft, dry cloth, since solvents can damage the finish.",
    "If you hear a rattle afterwards, open the cover again and check that nothing is loose.",
    "Keep the old one until the repair is done, as our technicians may ask to see it.",
    "Do not use force. If it does not come away easily, a clip is still holding it.",
    "Most owners can do this job alone, though a second pair of hands makes it quicker.",
    "Damage from a repair with parts that we did not supply is not covered by the warranty.",
    "Run one empty cycle when you have finished, and watch for leaks or unusual smells.",
    "Take a photograph first, so that you can put everything back in the same order.",
    "Worn parts should go to a recycling centre, and never into household waste.",
)


def questions(manuals: int, parts: int, seed: int = 0) -> Iterator[dict[str, str]]:
    """Yield the rows of the task. A manual has a section for each of its `parts`, and a question for each fact."""
    generator = random.Random(seed)
    for number in range(manuals):
        name = f"{_BRANDS[number % len(_BRANDS)]} {generator.randrange(2, 10)}00 {generator.choice(_PRODUCTS)}"
        sections, asked = [_INSTRUCTION, f"# {name}: service manual"], []
        for part in generator.sample(_PARTS, parts):
            sentences = generator.sample(_ADVICE, 3)
            for sentence, question, values in generator.sample(_FACTS, FACTS_A_PART):
                value = str(generator.choice(values))
                sentences.append(sentence.format(part=part, value=value))
                asked.append({"question": question.format(part=part), "answer": value})
            generator.shuffle(sentences)
            sections.append(f"## {part.capitalize()}\n{' '.join(sentences)}")
        yield from ({"system": "\n\n".join(sections), **each} for each in asked)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--work", type=Path, default=ROOT / "build/experiments/support")
    parser.add_argument("--manuals", type=int, default=10)
    parser.add_argument("--parts", type=int, default=32, help="In each manual. A part takes about 90 tokens.")
    parser.add_argument("--keep", type=float, default=0.99)
    parser.add_argument("--answer-tokens", type=int, default=24)
    options = parser.parse_args(arguments)

    options.work.mkdir(parents=True, exist_ok=True)
    task, out = options.work / "support.jsonl", options.work / "out"
    task.write_text("".join(f"{json.dumps(row)}\n" for row in questions(options.manuals, options.parts)))
    if not (out / "report.json").is_file():
        flags = {"tasks": [f"support={task}"], "keep": options.keep, "answer_tokens": options.answer_tokens}
        print(regraft.retrofit(options.teacher, out, **flags), end="\n\n")

    rows = {}
    for each in json.loads((out / "report.json").read_text())["steps"][0]["search"]["candidates"]:
        (found,) = each["tasks"]
        figures = {"bytes": each["cache_ratio"], "answers_kl": found["kl"], "estimate": found["estimated_kept"]}
        rows[f"{each['name']}, chosen" if each["chosen"] else each["name"]] = found | figures
    print_table("Trials", rows, "bytes", "questions", "lost", "gained", "answers_kl", "estimate")


if __name__ == "__main__":
    main()
