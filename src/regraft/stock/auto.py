"""The classes that a hybrid's `auto_map` names. Each loads what transformers' own does, and attaches the overlay."""

import copy
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from regraft.checkpoint.header import OVERLAY_CONFIG
from regraft.errors import UserError
from regraft.stock.attach import attach
from regraft.stock.shim import remove_keys
from regraft.stock.survey import auto_classes
from regraft.surgery.overlay import OVERLAY_FOLDER, OVERLAY_WEIGHTS, Overlay

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")


class _Loader:
    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing. The stock class stays as it is, so later loads of the teacher are plain."""

    @classmethod
    def from_pretrained(cls, source: str | Path, *args: Any, config: Any, **options: Any) -> Any:
        overlay = _fetch_overlay(source, options)  # first, since the weights take longer
        config = copy.deepcopy(config)
        remove_keys(config)
        stock: Any = auto_classes(config)[cls.__name__]
        if stock.config_class is config.sub_configs.get("text_config"):  # a vision-language model's text model alone
            whole, config = config, config.get_text_config()
            if quantisation := getattr(whole, "quantization_config", None):
                config.quantization_config = quantisation
        return attach(stock.from_pretrained(source, *args, config=config, **options), overlay)

    @classmethod
    def _from_config(cls, config: Any, **options: Any) -> Any:
        raise UserError("A hybrid's config does not hold its overlay. Use from_pretrained, or trust_remote_code=False.")


class AutoModelForCausalLM(_Loader):
    pass


class AutoModelForImageTextToText(_Loader):
    pass


def _fetch_overlay(source: str | Path, options: dict[str, Any]) -> Overlay:
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    subfolder = Path(options.get("subfolder") or "", OVERLAY_FOLDER).as_posix()
    try:
        paths = [cached_file(source, name, subfolder=subfolder, **hub) for name in (OVERLAY_CONFIG, OVERLAY_WEIGHTS)]
    except OSError as error:
        # `pipeline` answers an OSError by loading the stock class, which would lose the overlay in silence.
        raise UserError(f"The overlay of {source} cannot be read. {error}") from error
    return Overlay.read(Path(paths[0]).parent)
