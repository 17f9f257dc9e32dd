"""The baseline of gpu.py: transformers' `generate`, then one training row for each episode, with peft's own layers.

It gets what ours gets: the same adapter, autocast, no cuDNN attention, logits only where a reply was sampled, and no
gradient checkpointing. It is spared the episodes and the checkpoint that we write at every step.
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import peft
import torch
from workloads import GROUP, LORA_LAYERS, LORA_RANK, LR

import agentrl_wb as wb

_PASS_TOKENS = 4096  # as ours on a GPU


@dataclass
class Row:
    """One episode. `sampled` has the places in `ids` of the tokens that the model wrote."""

    env: wb.Env
    ids: list[int]
    sampled: list[int] = field(default_factory=list)
    reward: float = 0.0


class Baseline:
    def __init__(self, base: Any, tokenizer: Any) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would make a new plan for every length
        blocks = base.config.num_hidden_layers
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=LORA_RANK,
            lora_alpha=2 * LORA_RANK,
            target_modules=[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
            layers_to_transform=list(range(blocks - math.ceil(LORA_LAYERS * blocks), blocks)),
        )
        self.model = peft.get_peft_model(base, config)
        self.tokenizer = tokenizer
        self.device = base.device
        self.dtype = base.dtype
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, lr=LR, betas=(0.9, 0.99), weight_decay=0.0)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.pass_tokens = _PASS_TOKENS

    def prompt_ids(self, messages: list[dict[str, str]]) -> list[int]:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def generate(self, prompts: list[list[int]], tokens: int) -> list[list[int]]:
        """A reply of exactly `tokens` tokens to each prompt."""
        batch = self.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(self.device)
        self.model.eval()
        with self._autocast():
            written = self.model.generate(
                **batch, do_sample=True, top_k=0, max_new_tokens=tokens, eos_token_id=None, pad_token_id=0
            )
        assert written.shape[1] == batch["input_ids"].shape[1] + tokens
        return written[:, -tokens:].tolist()

    def play(self, env: wb.Env, tasks: list[wb.Task], reply_tokens: int) -> list[Row]:
        """A group of episodes for each task."""
        rows = []
        for task in tasks:
            for _ in range(GROUP):
                own_env = copy.deepcopy(env)
                system = {"role": "system", "content": env.instructions}
                user = {"role": "user", "content": own_env.reset(task).observation}
                rows.append(Row(own_env, self.prompt_ids([system, user])))

        for turn in range(1, env.max_turns + 1):
            for row, reply in zip(rows, self.generate([row.ids for row in rows], reply_tokens), strict=True):
                row.sampled += range(len(row.ids), len(row.ids) + len(reply))
                row.ids += reply
                step = row.env.step(self.tokenizer.decode(reply))
                row.reward += step.reward
                if turn < env.max_turns:
                    observation = self.prompt_ids([{"role": "user", "content": step.observation}])
                    row.ids += [self.tokenizer.eos_token_id, *observation]
        return rows

    def update(self, rows: list[Row]) -> None:
        """One step of GRPO. The passes are made smaller if the card cannot hold them."""
        while True:
            try:
                self._backward(rows)
                break
            except torch.OutOfMemoryError:
                if self.pass_tokens < 2 * len(rows[0].ids):
                    raise
                self.pass_tokens //= 2
                self.optimizer.zero_grad()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _backward(self, rows: list[Row]) -> None:
        """The rows have one shape, so they need no padding and no mask."""
        assert all(row.sampled == rows[0].sampled for row in rows)
        ids = torch.tensor([row.ids for row in rows], device=self.device)
        sampled = torch.tensor(rows[0].sampled, device=self.device)
        rewards = torch.tensor([row.reward for row in rows], device=self.device).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)

        self.model.train()
        size = max(1, self.pass_tokens // ids.shape[1])
        for some_ids, some_advantages in zip(ids.split(size), advantages.view(-1, 1).split(size), strict=True):
            with self._autocast():
                logits = self.model(input_ids=some_ids, logits_to_keep=sampled - 1, use_cache=False).logits
            targets = some_ids[:, sampled]
            logp = -torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
            loss = -(logp.view_as(targets) * some_advantages).sum() / (len(rows) * len(sampled))
            self.scaler.scale(loss).backward()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)
