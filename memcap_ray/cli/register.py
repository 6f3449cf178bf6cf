"""`memcap register`."""

from typing import Annotated

import typer

from memcap_ray.cli.options import BanksModel, MemoryFolder, chosen_model
from memcap_ray.core.errors import InputError


def register(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Its name in MLflow's model registry.")],
    model: BanksModel = None,
    memory: MemoryFolder = None,
) -> None:
    """Put a copy of a model and its bank in MLflow's registry as a pyfunc model, and print its URI."""
    if not (model or memory):
        raise InputError("say what to register: --model MODEL, --memory BANK, or both")
    from memcap_ray import registry

    print(registry.register(name, chosen_model(model, memory), memory))
