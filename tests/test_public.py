"""public.txt pins what the manual shows. After adding to that, run `make reference`."""

import argparse
import inspect
from pathlib import Path

from reference_api import public_methods

import compressai_runner
from compressai_runner import cli
from compressai_runner.config import components, schema
from compressai_runner.config.registry import Registry
from compressai_runner.config.signatures import parameters
from compressai_runner.training.hooks import HOOKS

FILE = Path(__file__).with_name("public.txt")
SECTIONS = {
    "a run": schema.Schema,
    "loaders.*": schema.LoaderConfig,
    "init": schema.InitConfig,
    "divergence": schema.DivergenceConfig,
    "engine": schema.EngineConfig,
    "study": schema.StudyConfig,
    "study.warm_start": schema.WarmStartConfig,
    "tune": schema.TuneConfig,
    "tune.space.*": schema.RangeConfig,
}


def arguments(function):
    """The names that it takes, with a `*` before those that only keywords can give."""
    if not inspect.isfunction(function):
        return []
    named = parameters(function)[0].values()
    keywords = sorted(each.name for each in named if each.kind == each.KEYWORD_ONLY)
    positional = [each.name for each in named if each.name not in keywords]
    return [*positional, "*", *keywords] if keywords else positional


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
        yield f"flags {name}", sorted(parser._option_string_actions)
    for prefix, section in SECTIONS.items():
        yield f"keys of {prefix}", section.model_fields
    for registry in filter(Registry.__instancecheck__, vars(components).values()):
        for name in registry.builtins:
            yield f"{registry.kind} {name}", parameters(registry.resolve(name, ""))[0]
    yield "hooks", HOOKS


def surface():
    return {owner: [name for name in names if name != "self"] for owner, names in offered()}


def listed():
    lines = FILE.read_text().splitlines()
    return {owner: names.split() for owner, _, names in (line.partition(":") for line in lines)}


def test_the_public_surface_changes_only_together_with_its_list():
    assert surface() == listed()


if __name__ == "__main__":
    FILE.write_text("".join(" ".join([f"{o}:", *names]) + "\n" for o, names in surface().items()))
