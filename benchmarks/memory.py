"""`doctor`'s estimate beside the peak memory of training on one long sequence. Needs Linux."""

import resource
import subprocess
import sys
import tempfile

import agentrl_wb as wb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(tokens: int, checkpointing: bool) -> None:
    from workloads import Writing

    from agentrl_wb.models.weights.estimate import Estimate

    policy = wb.Policy(MODEL, device="cpu", gradient_checkpointing=checkpointing)
    options = {"tasks_per_step": 1, "group_size": 2, "eval_tasks": 0, "sampling": wb.Sampling(max_new_tokens=4)}
    with tempfile.TemporaryDirectory() as folder:
        wb.Trainer(policy, Writing(words=tokens - 30, turns=1), dir=folder, **options).fit(1, progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    estimate = sum(Estimate(MODEL, policy.base.placement).parts(tokens, checkpointing).values())
    print(f"| {tokens:,} | {'on' if checkpointing else 'off'} | {estimate / 1e9:.1f} GB | {peak / 1e9:.1f} GB |")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]), sys.argv[2] == "on")
    else:
        print("| Context | Checkpointing | Estimate | Measured |\n" + "|---" * 4 + "|", flush=True)
        for case in (("512", "off"), ("2048", "off"), ("2048", "on")):
            subprocess.run([sys.executable, __file__, *case], check=True)
