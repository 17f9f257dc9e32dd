"""Pretend machines, on which a set-up can be planned without a GPU, and the configurations of Qwen3's dense models."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
import torch

from agentrl_wb.models import planning
from agentrl_wb.models.weights import backends

GIB = 2**30
GPU_EXTRA = ("unsloth", "vllm", "vllm_bnb_plugin")


@dataclass(frozen=True)
class Machine:
    """`memory` is the card's as torch reports it. Without a `capability` it is a Mac, with that much in all."""

    memory: float
    capability: tuple[int, int] | None = None

    def free(self):
        """CUDA's context takes some of a card. macOS recommends about two thirds of a machine for the GPU."""
        return int(self.memory - 0.4e9 if self.capability else self.memory * 2 / 3)


T4 = Machine(14.74 * GIB, (7, 5))
CARD_24 = Machine(23.6 * GIB, (8, 9))
H100 = Machine(79.2 * GIB, (9, 0))
MAC_16 = Machine(16 * GIB)
MAC_32 = Machine(32 * GIB)


def pretend(monkeypatch, machine, packages=(), taken=0):
    """Make torch describe `machine`, of which `taken` bytes are in use, with these `packages` installed."""
    free = machine.free() - int(taken)
    monkeypatch.setattr(backends, "find_spec", lambda name: name in packages)
    monkeypatch.setattr(planning, "import_unsloth", lambda placement: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(machine.capability))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: not machine.capability)
    if machine.capability:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: machine.capability)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (free, int(machine.memory)))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device=None: 0)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device=None: 0)
    else:
        monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: True)
        monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: free)
        monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 0)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=int(machine.memory)))


QWEN3_SHARED = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}
QWEN3_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "tie_word_embeddings")
QWEN3 = {"0.6B": (28, 1024, 3072, 16, True), "4B": (36, 2560, 9728, 32, True), "8B": (36, 4096, 12288, 32, False)}


def config_folder(parent, size, **changes):
    """A folder with the configuration of this size of Qwen3, and no weights."""
    folder = parent / f"Qwen3-{size}"
    folder.mkdir(exist_ok=True)
    config = QWEN3_SHARED | dict(zip(QWEN3_KEYS, QWEN3[size], strict=True)) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
