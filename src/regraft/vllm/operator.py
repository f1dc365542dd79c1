"""The one operator through which our layers reach vLLM's pages. Like vLLM's attention, it is opaque to the compiler."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name, direct_register_custom_op

_OPERATOR = "regraft_advance"


class Stateful(nn.Module):
    """A layer that works on pages."""

    def __init__(self, prefix: str, width: int) -> None:
        super().__init__()
        self.layer_name, self._width = prefix, width
        compilation = get_current_vllm_config().compilation_config
        compilation.static_forward_context[prefix] = self
        # A prompt's work depends on the host's lengths, so piecewise CUDA graphs must leave it out.
        if compilation.splitting_ops and f"vllm::{_OPERATOR}" not in compilation.splitting_ops:
            compilation.splitting_ops.append(f"vllm::{_OPERATOR}")

    def advance(self, steps: dict[str, Any], output: Tensor, hidden: Any, q: Any, k: Any, v: Any) -> None:
        """Fill `output` [tokens, width], and update the pages. `steps` has what each cache's builder made, by name."""
        raise NotImplementedError

    def through_operator(
        self, hidden: Tensor | None, q: Tensor | None = None, k: Tensor | None = None, v: Tensor | None = None
    ) -> Tensor:
        given = next(x for x in (q, hidden) if x is not None)
        output = given.new_zeros(given.shape[0], self._width)
        torch.ops.vllm.regraft_advance(output, hidden, q, k, v, _encode_layer_name(self.layer_name))
        return output


@eager_break_during_capture
def _advance(
    output: Tensor,
    hidden: Tensor | None,
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    layer_name: LayerNameType,
) -> None:
    context = get_forward_context()
    if context.attn_metadata:  # there is none while vLLM measures memory
        context.no_compile_layers[_resolve_layer_name(layer_name)].advance(
            context.attn_metadata, output, hidden, q, k, v
        )


direct_register_custom_op(_OPERATOR, _advance, mutates_args=["output"], fake_impl=lambda *_: None)
