"""Make an environment like that of a bare CUDA machine: `python tests/gpu/bare.py FOLDER`.

It links to some of this environment's packages, so nothing is installed. Every other package is simply not there.
"""

import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PRESENT = "torch transformers peft pytest pandas scipy matplotlib typer psutil cloudpickle anyio".split()
# A newer transformers than that machine's requires these.
ABSENT = "kernels pydantic platformdirs".split()


def with_requirements(names):
    """The distributions called `names`, and all that they require, by name. Those in `ABSENT` are left out."""
    found = {}
    seen = set()
    waiting = [(name, "") for name in names]
    while waiting:
        name, extra = waiting.pop()
        if (name, extra) in seen or name in ABSENT:
            continue
        seen.add((name, extra))
        found[name] = distribution(name)
        for requirement in map(Requirement, found[name].requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                waiting += [(canonicalize_name(requirement.name), wanted) for wanted in ("", *requirement.extras)]
    return found


def main(folder):
    distributions = with_requirements(PRESENT)
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for found in distributions.values():
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(found.locate_file(name))


if __name__ == "__main__":
    main(sys.argv[1])
