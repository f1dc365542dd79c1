import pytest
import torch
from lm_eval.api.instance import Instance
from transformers import LlamaForCausalLM

from regraft.evaluation.harness_model import harness_model
from tests.data.test_chats import with_template
from tests.tiny import CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("opening", "written", "answer"),
    [
        ("", "<think>Oslo?\n\nNo.</think>\n\nBergen\n\nMore", "Bergen"),
        ("<think>", "Oslo?\n\nNo.</think>Bergen", "Bergen"),
        ("<think>", "Oslo, or", ""),
    ],
)
def test_lm_eval_marks_what_follows_a_trace_that_outlasts_its_limits(tiny_llama, opening, written, answer):
    tokenizer = with_template(f"{{# </think> #}}{CHAT_TEMPLATE}{{{{ '{opening}' if add_generation_prompt }}}}")
    model, prompt = LlamaForCausalLM.from_pretrained(tiny_llama), "Which town?"
    script = [*tokenizer(prompt + written).input_ids, tokenizer.eos_token_id]
    settings = {"until": ["\n\n"], "max_gen_toks": 8, "do_sample": False}
    settings["prefix_allowed_tokens_fn"] = lambda _, tokens: [script[len(tokens)]]
    with torch.no_grad():
        found = harness_model(model, tokenizer, True, 1).generate_until(
            [Instance("generate_until", {}, (prompt, settings), 0)]
        )
    assert found == [answer]
