"""How closely do the token tree, plain rows and plain peft agree in float32? docs/benchmarks.md holds the results."""

import tempfile

import peft
import torch

import agentrl_wb as wb
from agentrl_wb.models.tiny import tiny_model
from agentrl_wb.train.learner import Learner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def logprobs(policy: wb.Policy, rollouts: wb.Rollouts) -> torch.Tensor:
    return torch.tensor([x for group in policy.logprobs(rollouts) for e in group for turn in e for x in turn])


def gradient(policy: wb.Policy, rollouts: wb.Rollouts) -> torch.Tensor:
    learner = Learner(policy, wb.losses.defaults(), lr=0, seed=0)
    signs = rollouts.advantages(lambda batch: [[(-1) ** e for e in range(len(g.episodes))] for g in batch], "token")
    learner.backward(rollouts, signs, step=0)
    return torch.cat([parameter.grad.flatten() for parameter in learner.parameters if parameter.grad is not None])


@torch.no_grad()
def peft_logprobs(adapter: str, rollouts: wb.Rollouts) -> torch.Tensor:
    model, found = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32).eval(), []
    for call in (call for episode in rollouts.episodes for call in episode.calls):
        logits = model(torch.tensor([call.prompt_ids + call.token_ids])).logits[0, len(call.prompt_ids) - 1 : -1]
        found.append(logits.log_softmax(-1)[range(len(logits)), call.token_ids])
    return torch.cat(found)


def measure(name: str, model: str, folder: str) -> str:
    """A row of the table, for an adapter that has taken a few steps away from zero."""
    options = {"dtype": "float32", "device": "cpu"}
    shown = wb.rollout(wb.Random(), wb.envs.Courier(), tasks=6, group_size=1)
    run = wb.imitate(wb.Policy(model, **options), shown, batch_size=2, lr=1e-3, dir=folder, progress=False)
    tree, rows = run.policy(**options), run.policy(packing="rows", **options)
    free = wb.rollout(tree, wb.envs.Courier(choices=False), 1, 3, sampling=wb.Sampling(max_new_tokens=16))
    both = wb.Rollouts([*free, *wb.rollout(tree, wb.envs.Courier(), 2, 4)])
    sampled = torch.tensor([x for episode in both.episodes for call in episode.calls for x in call.logprobs])
    scored, expected = logprobs(tree, both), gradient(rows, both)
    gaps = [
        (scored - logprobs(rows, both)).abs().max() if tree.support.tree else None,
        (gradient(tree, both) - expected).norm() / expected.norm() if tree.support.tree else None,
        (scored - sampled).abs().max(),
        (logprobs(tree, free) - peft_logprobs(str(run.dir / "adapter"), free)).abs().max(),
    ]
    return f"| {name} | {' | '.join('falls back' if gap is None else f'{gap:.0e}' for gap in gaps)} |"


def main() -> None:
    print("| Model | Tree, rows: log-probs | Tree, rows: gradient | Sampler, trainer | Trainer, peft |")
    print("|---" * 5 + "|")
    kinds = ("llama", "qwen3", "gemma", "gemma2", "gemma3_text", "mistral", "gpt2")
    tiny = {f"tiny {kind}": tiny_model(kind) for kind in kinds}
    for name, model in (tiny | {"SmolLM2-135M": MODEL}).items():
        with tempfile.TemporaryDirectory() as folder:
            print(measure(name, model, folder), flush=True)


if __name__ == "__main__":
    main()
