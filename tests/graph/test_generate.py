"""Hugging Face's `generate` on small models with random weights, compiled as the manual says."""

import pytest
import torch
import transformers

import rlsched
from rlsched.graph.plan import Plan

SIZES = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


def llama():
    widths = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **widths, num_hidden_layers=2))


def t5():
    widths = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**SIZES, **widths, decoder_start_token_id=1))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        pytest.param(llama, {"num_beams": 2}, marks=pytest.mark.slow),
        (llama, {"cache_implementation": "static"}),
        pytest.param(t5, {}, marks=pytest.mark.slow),
    ],
    ids=["beams", "static cache", "encoder and decoder"],
)
def test_each_step_of_a_padded_batch_is_one_native_call(make, options, monkeypatch):
    model, tokens = make().eval(), torch.randint(2, 64, (3, 9))
    mask = (torch.arange(9) >= torch.tensor([[0], [4], [2]])).long()
    options |= {"max_new_tokens": 10, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(tokens * mask, attention_mask=mask, **options)
    for part in (model, model.get_encoder()) if model.config.is_encoder_decoder else (model,):
        part.forward = torch.compile(part.forward, backend="rlsched", options={"trials": 0})
    plans, call = [], Plan.__call__
    monkeypatch.setattr(Plan, "__call__", lambda plan, *given: plans.append(plan) or call(plan, *given))
    for _ in range(2):
        plans.clear()
        missed = rlsched.report(model).missed.total()
        found = model.generate(tokens * mask, attention_mask=mask, **options)
        torch.testing.assert_close((found.sequences, found.logits), (expected.sequences, expected.logits))
    report = rlsched.report(model)
    assert report.missed.total() == missed and not report.left
    assert len(plans) == 10 + model.config.is_encoder_decoder and all(len(plan._steps) == 1 for plan in plans)
