"""Does the sampled gradient check tell right from wrong on long episodes and on free text? See docs/benchmarks.md."""

import argparse
import time

import agentrl_wb as wb


class Chatter(wb.Env):
    """Two turns of free text. Each pays for the share of its characters that are vowels."""

    max_turns = 2

    def reset(self, task: wb.Task) -> wb.Step:
        return wb.Step("Say something.")

    def step(self, action: str) -> wb.Step:
        vowels = sum(character in "aeiou" for character in action)
        return wb.Step("Say more.", reward=vowels / max(len(action), 1))


def negated(rollouts: wb.Rollouts) -> list[list[list[float]]]:
    return [[[-advantage for advantage in row] for row in table] for table in wb.credit.RLOO()(rollouts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    pocket = wb.pocket()
    cases = {
        "delay, random": (wb.Random(), wb.probes.make("delay"), None),
        "delay, pocket": (pocket, wb.probes.make("delay"), None),
        "free text, pocket": (pocket, Chatter(), wb.Sampling(max_new_tokens=8)),
    }
    for name, (policy, env, sampling) in cases.items():
        start, start_cpu = time.monotonic(), time.process_time()
        table = wb.check_estimators(policy, env, ["rloo", negated], sampling=sampling, seed=args.seed)
        print(f"{name}: {time.monotonic() - start:.0f} s, {time.process_time() - start_cpu:.0f} s of CPU time")
        print(table.round(2).to_string(), flush=True)


if __name__ == "__main__":
    main()
