"""What does lag=1 cost in learning, at an equal number of tokens? docs/own-agents.md holds the result."""

import tempfile

import agentrl_wb as wb

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(wb.prove({"lag": {"lag": 1}}, dir=folder, progress=False))
