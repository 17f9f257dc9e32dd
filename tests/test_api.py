"""The public names, signatures and flags are those in public_api.txt. To add some, run this file as a script."""

import dataclasses
import inspect
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import typer

import agentrl_wb as wb
from agentrl_wb.cli import app

RECORD, ROOT = Path(__file__).with_name("public_api.txt"), Path(__file__).parents[1]


def public(path="wb", thing=wb):
    """Every public name with its value. An inherited method is listed once for each class that is not public."""
    yield path, thing
    if inspect.ismodule(thing):
        for name in sorted(thing.__all__):
            yield from public(f"{path}.{name}", getattr(thing, name))
    elif inspect.isclass(thing):
        fields = {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
        for name, member in inspect.getmembers(thing):
            owner = next((cls for cls in thing.__mro__ if name in vars(cls)), object)
            own = owner is thing or (owner.__module__.startswith("agentrl_wb") and owner not in BASES)
            if own and name[0] != "_" and name not in fields and (callable(member) or isinstance(member, property)):
                yield f"{path}.{name}", member


BASES = (wb.Env, wb.Agent, wb.agents.Layer, wb.losses.Loss, wb.Curriculum, wb.stores.MemoryStore, wb.trackers.Tracker)


def line(path, thing):
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return path
    signature = inspect.signature(thing)
    parameters = [item.replace(annotation=item.empty) for item in signature.parameters.values()]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    bases = [base.__name__ for base in BASES if inspect.isclass(thing) and base in thing.__mro__[1:]]
    return path + re.sub(r" at 0x\w+", "", text) + "".join(f" is {name}" for name in bases)


def listing():
    commands = typer.main.get_command(app).commands
    flags = (f"agentrl-wb {name} {p.opts[0]} = {p.default}" for name, item in commands.items() for p in item.params)
    return [*(line(*pair) for pair in public()), *flags]


def test_the_public_surface_is_the_recorded_one():
    recorded, found = RECORD.read_text().splitlines(), listing()
    assert [item for item in recorded if item not in found] == [], "These changed. Do old programs still work?"
    assert [item for item in found if item not in recorded] == [], "These are new, and must then be kept for good."


def test_every_public_name_has_a_docstring():
    def documented(thing):
        text = vars(thing)["__doc__"] if inspect.isclass(thing) else inspect.getdoc(thing)
        return text and not text.startswith(f"{getattr(thing, '__name__', '')}(")  # as dataclasses make them

    assert [path for path, thing in public() if not documented(thing)] == []


def test_the_wheel_holds_the_whole_package(tmp_path):
    for name in ("pyproject.toml", "setup.py", "settings.ini", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "agentrl_wb", tmp_path / "agentrl_wb", ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to(tmp_path).as_posix() for path in (tmp_path / "agentrl_wb").rglob("*") if path.is_file()}
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "."], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"agentrl_wb/py.typed", "agentrl_wb/data/courier.jsonl"} < files <= set(wheel.namelist())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{item}\n" for item in listing()))
