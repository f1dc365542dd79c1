"""Modules that hold their weights only while they run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn


class Streamed:
    """Makes `module` fetch each parameter by name when it is called, and drop them all when it returns."""

    def __init__(
        self, module: nn.Module, fetch: Callable[[str], nn.Parameter], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._module, self._fetch, self._users = module, fetch, 0
        # Stand-ins that take no memory, and that spoil any result which reads them by mistake.
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        self._absent = {key: nn.Parameter(nan.expand(each.shape), False) for key, each in module.named_parameters()}
        assign(module, self._absent)
        vars(module)["streamed"] = self
        module.register_forward_pre_hook(self.__enter__)
        module.register_forward_hook(self.__exit__, always_call=True)

    def __enter__(self, *_: object) -> None:
        self._users += 1
        if self._users == 1:
            assign(self._module, {key: self._fetch(key) for key in self._absent})

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            assign(self._module, self._absent)


@contextmanager
def resident(module: nn.Module) -> Iterator[None]:
    """Hold whatever is streamed within `module`, so that many calls read it once."""
    with ExitStack() as stack:
        for each in module.modules():
            if streamed := vars(each).get("streamed"):
                stack.enter_context(streamed)
        yield


def assign(module: nn.Module, parameters: Mapping[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        owner, _, key = name.rpartition(".")
        module.get_submodule(owner).register_parameter(key, parameter)
