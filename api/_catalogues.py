"""The shipped GPUs, models and examples."""

from dataclasses import asdict
from typing import Any

from roofcast.models.checkpoints.catalogue import load_model, shipped_models
from roofcast.models.files import StrPath
from roofcast.models.hardware.devices import catalogue
from roofcast.models.hardware.prices import PriceList
from roofcast.models.llm.blocks import SINGLE_GPU
from roofcast.models.llm.sizes import fullest_stage
from roofcast.models.scenarios.examples import describe_example, example_path, example_paths


def list_gpus(*, prices: StrPath | None = None) -> list[dict[str, Any]]:
    """Each GPU's datasheet, and its price for one GPU. `prices` is your own list, as CSV."""
    price_list, gpus = PriceList(prices), []
    for device in catalogue().values():
        price = price_list.of(device)
        rent = {
            "usd_per_hour": price and price.usd_per_hour / price.gpus,
            "price_date": price and price.date,
            "price_source": price and price.source,
        }
        gpus.append(asdict(device) | {"names": list(device.names)} | rent)
    return gpus


def list_examples(name: str | None = None) -> list[dict[str, Any]]:
    """The example scenarios, or the named one. Its `command` runs "example:NAME"."""
    return list(map(describe_example, [example_path(name)] if name else example_paths().values()))


def list_models() -> list[dict[str, Any]]:
    """The models that need no network."""
    return [
        {
            "name": model.name,
            "ids": list(shipped_models()[model.name]["ids"]),
            "parameters": model.parameters,
            "active_parameters": model.active_parameters,
            "weight_dtype": model.precision.weight_dtype,
            "weights_bytes": round(fullest_stage(model, SINGLE_GPU, model.precision).weights_bytes),
            "context": model.context,
        }
        for model in map(load_model, shipped_models())
    ]
