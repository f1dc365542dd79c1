"""Which of a supernet's mixers run at a step. A draw depends on its seed alone, so every rank makes the same one."""

import random
from itertools import pairwise

from regraft.errors import UserError, suggest
from regraft.mixers.stochastic.spec import StochasticSpec
from regraft.surgery.architecture import Architecture
from regraft.training.config import Placements


def supernet_layers(architecture: Architecture) -> dict[int, StochasticSpec]:
    return {layer: spec for layer, spec in enumerate(architecture.mixers) if isinstance(spec, StochasticSpec)}


def mixer_names(architecture: Architecture) -> list[str]:
    """The names of the mixers that a supernet can choose among. A plain model has none."""
    return list(dict.fromkeys(name for spec in supernet_layers(architecture).values() for name in spec.mixers))


def check_placements(placements: Placements, architecture: Architecture) -> None:
    names, layers = mixer_names(architecture), supernet_layers(architecture)
    if not names and placements != Placements():
        raise UserError("A stage has `placements`, but the student is not a supernet.")
    for name in placements.named or {}:
        architecture.placement(name)
    for name in placements.weights or {}:
        if name not in names:
            raise UserError(f"`placements.weights` names '{name}', which the student lacks. {suggest(name, names)}")
    for layer, spec in layers.items():
        if not any(_odds(placements, spec)):
            raise UserError(f"`placements.weights` gives every mixer of layer {layer} a weight of zero.")
        if placements.strategy == "full_layout" and set(spec.mixers) != set(names):
            raise UserError(f"The full_layout strategy needs the same mixers in every layer; layer {layer} lacks some.")


def draw_placement(placements: Placements, architecture: Architecture, seed: str) -> list[str]:
    """Draw the name of a mixer for each layer."""
    generator = random.Random(seed)
    chance = generator.random()
    for name, probability in (placements.named or {}).items():
        chance -= probability
        if chance < 0:
            return architecture.placement(name)

    layers = supernet_layers(architecture)
    if placements.strategy == "full_layout":
        drawn = _by_counts(mixer_names(architecture), len(layers), generator)
    else:
        drawn = [generator.choices(list(spec.mixers), _odds(placements, spec))[0] for spec in layers.values()]
    chosen = dict(zip(layers, drawn, strict=True))
    return [chosen.get(layer, spec.main_name) for layer, spec in enumerate(architecture.mixers)]


def _odds(placements: Placements, spec: StochasticSpec) -> list[float]:
    if placements.strategy == "uniform":
        return [1.0] * len(spec.mixers)
    weights = placements.weights or (spec.sampling_weights if placements.strategy else spec.probabilities) or {}
    return [weights.get(name, 1.0) for name in spec.mixers]


def _by_counts(names: list[str], layers: int, generator: random.Random) -> list[str]:
    """Draw how many layers each mixer gets, with all counts equally likely, so that extreme layouts are trained too."""
    places = layers + len(names) - 1
    bars = [-1, *sorted(generator.sample(range(places), len(names) - 1)), places]  # stars and bars
    drawn = [name for name, (left, right) in zip(names, pairwise(bars), strict=True) for _ in range(right - left - 1)]
    generator.shuffle(drawn)
    return drawn
