"""The comparison at load, on a mixture whose routers are tipped to other experts by rounding."""

import torch
import transformers
from support.tiny import make_engine, make_tokenizer


def test_a_near_tie_between_experts_does_not_cost_the_tree_path(tmp_path):
    sizes = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 16}
    config = transformers.AutoConfig.for_model("gpt_oss", initializer_range=0.02 * 45**0.5, **sizes)
    torch.manual_seed(2)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert make_engine(str(tmp_path), dtype="bfloat16", context=24).backbone.uses_tree_attention
