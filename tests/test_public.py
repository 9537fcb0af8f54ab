"""public.txt lists what has been released. Lines may be added to it, and never taken out."""

import argparse
import inspect
from pathlib import Path

from reference_api import public_methods

import compressai_runner
from compressai_runner import cli
from compressai_runner.config import components, schema
from compressai_runner.config.registry import Registry
from compressai_runner.training.hooks import HOOKS

SECTIONS = {
    "a run": schema.Schema,
    "loaders.*": schema.LoaderConfig,
    "init": schema.InitConfig,
    "divergence": schema.DivergenceConfig,
    "engine": schema.EngineConfig,
    "study": schema.StudyConfig,
    "study.warm_start": schema.WarmStartConfig,
}


def arguments(function):
    """In order, so that a new one before an old one is noticed."""
    found = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return [name for name, parameter in found.items() if parameter.kind != parameter.VAR_KEYWORD]


def offered():
    """Each owner, and what it takes."""
    for name in compressai_runner._PUBLIC:
        value = getattr(compressai_runner, name)
        yield f"python {name}", arguments(value.__init__ if isinstance(value, type) else value)
        cls = value if isinstance(value, type) else type(value)
        for method, member in public_methods(cls).items() if type(value) is not Registry else ():
            yield f"python {name}.{method}", arguments(member)
    yield "python REGISTRY.register", arguments(Registry.register)
    for name, module in cli._COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield f"command {name}", [a.dest for a in parser._actions if not a.option_strings]
        yield f"flags {name}", parser._option_string_actions
    for prefix, section in SECTIONS.items():
        yield f"keys of {prefix}", section.model_fields
    for registry in filter(Registry.__instancecheck__, vars(components).values()):
        for name in registry.builtins:
            yield (
                f"{registry.kind} {name}",
                inspect.signature(registry.resolve(name, "")).parameters,
            )
    yield "hooks", HOOKS


def surface():
    return {owner: [name for name in names if name != "self"] for owner, names in offered()}


def released():
    lines = Path(__file__).with_name("public.txt").read_text().splitlines()
    return {owner: names.split() for owner, _, names in (line.partition(":") for line in lines)}


def test_all_that_was_released_is_still_there_and_arguments_keep_their_places():
    now = surface()
    for owner, names in released().items():
        assert owner in now
        assert set(names) <= set(now[owner]), owner
        if owner.startswith(("python", "command")):
            assert now[owner][: len(names)] == names, owner


def test_nothing_becomes_public_without_being_listed():
    listed = released()
    assert {o: n for o, n in surface().items() if {*n} != {*listed.get(o, [None])}} == {}
