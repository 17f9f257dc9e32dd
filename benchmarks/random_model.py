"""A model of Qwen3-4B's shape with random weights, which needs no download and no file of weights."""

import itertools
import json
import shutil
import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

import agentrl_wb as wb
from agentrl_wb.run_folder.shipped import POCKET

QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
SMALL = {
    "vocab_size": 4096,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def _write_tokenizer(folder: Path, size: int, words: Iterable[str]) -> None:
    """The pocket model's tokenizer, filled up to `size` ids with `words` and made-up ones, of one token each."""
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(POCKET / name, folder / name)
    tokenizer = json.loads((POCKET / "tokenizer.json").read_bytes())
    tokenizer["model"]["ignore_merges"] = True  # a word that is in the vocabulary is then never split
    vocabulary = tokenizer["model"]["vocab"]
    made_up = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    all_words = itertools.chain(words, made_up)
    while len(vocabulary) < size:
        vocabulary.setdefault("Ġ" + next(all_words), len(vocabulary))  # Ġ stands for a space
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")


def write_folder(folder: Path, shape: dict[str, int], words: Iterable[str] = ()) -> None:
    """Write everything that a model's folder holds, except its weights."""
    settings = {"max_position_embeddings": 40_960, "tie_word_embeddings": True, "eos_token_id": 0, "bos_token_id": None}
    transformers.AutoConfig.for_model("qwen3", **shape, **settings).save_pretrained(folder)
    _write_tokenizer(folder, shape["vocab_size"], words)


def random_model(folder: Path, device: str, dtype: torch.dtype) -> Any:
    """The model that `folder` describes. Its weights are drawn on `device`, and are the same every time."""
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder), dtype=dtype
        )


def random_policy(folder: Path, device: str, **options: Any) -> wb.Policy:
    """A policy on `random_model`, whose replies always run to their limit."""

    def draw_weights(name: str, dtype: torch.dtype, **unused: Any) -> Any:
        return random_model(folder, device, dtype)

    with patch.object(transformers.AutoModelForCausalLM, "from_pretrained", draw_weights):
        policy = wb.Policy(folder, device=device, backend="transformers", sampler="local", **options)
    policy.codec.stop_ids.clear()
    return policy
