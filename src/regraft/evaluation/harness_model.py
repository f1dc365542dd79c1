"""A loaded model as lm-eval takes it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from regraft.data.chat import TRACE_TOKENS, ChatFormat
from regraft.errors import import_extra
from regraft.evaluation.tasks.marking.replies import after_reasoning


def harness_model(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chat_template: bool, batch_size: int
) -> Any:
    """Through its chat template, a model that thinks gets room for its trace, and is marked on what follows.

    The library's own `think_end_token` is not enough. A task's stop string would still end the trace, and a trace that
    is cut off would still be marked as an answer.
    """
    plain: Any = import_extra("lm_eval.models.huggingface", "lm-eval", "lm-eval").HFLM
    settings = {"pretrained": model, "tokenizer": tokenizer, "backend": "causal", "batch_size": batch_size}
    if not chat_template or not (chat := ChatFormat(tokenizer)).thinks:
        return plain(**settings)
    prompt = chat.prompt([{"role": "user", "content": "?"}])  # its end may open the trace

    class Thinking(plain):
        def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **options: Any) -> Tensor:
            # The library cuts the decoded answer at the task's stop strings afterwards.
            room = min(max_length + TRACE_TOKENS, self.max_length)
            return super()._model_generate(context, room, [*filter(None, [tokenizer.eos_token])], **options)

        def tok_decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
            if not skip_special_tokens or isinstance(tokens, int):
                return super().tok_decode(tokens, skip_special_tokens)
            return after_reasoning(chat.reply_text(prompt, tokens, ())[0])

    return Thinking(**settings)
