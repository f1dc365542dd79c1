"""Which mixers a search offers. The goal's target filters and adapts those that the config asks for."""

from collections.abc import Sequence

from regraft.errors import UserError
from regraft.exporters.runtimes import Target, runtime
from regraft.perf.goal import Goal
from regraft.selection.config import (
    CACHE,
    CACHE_ROWS,
    GDN,
    WINDOWS,
    MixerSurgery,
    Sample,
    SearchConfig,
    is_recurrent,
    kind_of,
    window,
)
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.placement import per_layer

# Each size needs its own fit of the sink logits, so there are few.
_SINK_LOGIT_WINDOWS = tuple(window(size) for size in (512, 256, 1024))
_SWEPT_ROWS = Sample(length=2048, texts=0, probes=2)


def suited_to_target(config: SearchConfig, goal: Goal, model: Blueprint) -> list[MixerSurgery]:
    """Return the config's mixers that the goal's target can run, in the form that it runs them in."""
    target = None if goal.target is None else runtime(goal.target)
    mixers = config.menu
    if config.record.by_head and mixers in (config.record.menu, WINDOWS):
        mixers = _default_for(config, goal, target, model)
    if target is None:
        return list(mixers)

    kinds = set().union(*target.mixes)
    allowed = [mixer for mixer in mixers if kind_of(mixer) in kinds]
    if not allowed:
        raise UserError(
            f"{target.title} cannot run {kind_of(mixers[0])} layers. "
            f"Use --mixer {' or '.join(sorted(kinds - {'cache'}))}, or another target than {goal.target}."
        )
    plain = [mixer for mixer in allowed if not mixer.get("kept_tokens")]
    if not plain:
        raise UserError(f"{target.title} cannot run kept tokens. Offer a plain window, or leave out --target.")
    if not goal.has_stock_target:
        return plain
    return [_without_sink_tokens(mixer, target.uses_sink_logits(model.architecture)) for mixer in plain]


def swept_by_layer(config: SearchConfig, goal: Goal, model: Blueprint) -> SearchConfig:
    """Turn a shipped search by head into one that measures whole layers: `swap` for a recurrent mixer, else `auto`.

    Measuring each layer takes longer than estimating it, but finds more of the layers that recall.
    """
    if all(map(is_recurrent, config.menu)):
        return config.model_copy(update={"method": "swap", "sample": None, "check": None})
    mixers = WINDOWS
    if goal.target is not None and goal.has_stock_target:
        mixers = _default_for(config, goal, runtime(goal.target), model)
    return config.model_copy(update={"method": "auto", "mixers": mixers, "sample": config.sample or _SWEPT_ROWS})


def beside_a_cache(config: SearchConfig) -> SearchConfig:
    """Turn a search into the one for --recurrent: of a compressed cache, and of the menu's first recurrent mixer."""
    if not config.record.by_head or config.whole_layers:
        raise UserError("--recurrent chooses single KV heads, by the method heads. For whole layers, give --layers.")
    if all(kind_of(mixer) == "window" for mixer in config.menu):
        raise UserError("--recurrent needs a recurrent --mixer, such as gdn, and not a window.")
    cache = config.menu[0] if config.offers_cache else CACHE
    recurrent, rows = next(filter(is_recurrent, config.menu), GDN), config.scoring_rows
    sample = rows.model_copy(update={"long_probes": max(rows.long_probes, CACHE_ROWS.long_probes)})
    return config.model_copy(update={"mixers": (cache, recurrent), "sample": sample, "check": config.checking_rows})


def worth_offering(mixers: Sequence[MixerSurgery], config: SearchConfig, goal: Goal, seen: float) -> list[MixerSurgery]:
    """Return the mixers that the method chooses among. Full attention looks back over `seen` tokens."""
    if not mixers:  # a supernet has its own
        return []
    if kind_of(mixers[0]) == "cache" and goal.layers is not None:
        raise UserError("A compressed cache goes into every layer, so it cannot follow --layers. Give --cache.")
    if config.record.needs_window and kind_of(mixers[0]) != "window":
        raise UserError(f"The method {config.method} scores layers under a window, not under {kind_of(mixers[0])}.")
    useful = [mixer for mixer in mixers if int(mixer.get("window_size", 0)) + int(mixer.get("kept_tokens") or 0) < seen]
    if not useful:
        raise UserError(f"A window of {mixers[0]['window_size']:,} saves nothing at {seen:,} tokens.")
    if goal.layers is not None:  # with no budget to keep it in check, the widest window would always win
        windows = [mixer for mixer in useful if kind_of(mixer) == "window"]
        useful = [mixer for mixer in useful if mixer not in windows[1:]]
    return useful[:1] if config.record.only_ranks else useful


def _default_for(config: SearchConfig, goal: Goal, target: Target | None, model: Blueprint) -> tuple[MixerSurgery, ...]:
    """The default menu of a search by head is made for single heads. Return the one that suits the goal."""
    if target is None or not goal.has_stock_target:
        return config.menu if goal.layers is None and not config.whole_layers else WINDOWS
    if target.uses_sink_logits(model.architecture):
        return _SINK_LOGIT_WINDOWS
    if config.mixers:  # --mixer window
        return WINDOWS
    windows = [{"window_size": 128} if spec.type == "attention" else None for spec in model.architecture.mixers]
    # A window with no sink of either kind can do worse than GDN.
    return (*WINDOWS, GDN) if target.holds(model.apply(per_layer(windows)).architecture) else (GDN,)


def _without_sink_tokens(mixer: MixerSurgery, sink_logit: bool) -> MixerSurgery:
    plain = {key: value for key, value in mixer.items() if key != "sink_tokens"}
    return plain | {"sink_logit": True} if sink_logit and mixer.get("sink_tokens") else plain
