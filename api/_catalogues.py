"""The shipped GPUs, models and examples."""

import warnings
from dataclasses import asdict
from typing import Annotated, Any

from roofcast._command import CalibrationFile, Clouds, Prices, cloud_names, command
from roofcast.models.base.errors import InputError
from roofcast.models.base.settings import Option
from roofcast.models.base.units import count
from roofcast.models.checkpoints.catalogue import load_model, shipped_models
from roofcast.models.files import StrPath, path_text
from roofcast.models.hardware.devices import catalogue, load_device
from roofcast.models.hardware.mig import mig_profiles
from roofcast.models.hardware.price_lists import PriceList
from roofcast.models.llm.blocks import SINGLE_GPU
from roofcast.models.llm.sizes import fullest_stage
from roofcast.models.scenarios.examples import EXAMPLE_PREFIX, EXAMPLES, describe_example

_MOST_GPUS = 128


@command()
def list_gpus(
    *,
    cloud: Clouds = (),
    mig: Annotated[bool, Option(None, "List the GPUs' MIG slices.")] = False,
    prices: Prices = None,
) -> list[dict[str, Any]]:
    """The GPUs in the catalogue, with their datasheets and prices.

    With --cloud, or a SkyPilot catalogue as --prices, it lists the instances that have them.
    """
    price_list = PriceList(prices, clouds=cloud_names(cloud))
    for note in price_list.notes:
        warnings.warn(note, stacklevel=4)
    if price_list.instances and not mig:
        return [each._asdict() for each in price_list.instance_types()]
    devices = [catalogue()[gpu] for gpu in price_list.gpus or catalogue()]
    if mig:
        devices = [load_device(f"{gpu.id}:{name}") for gpu in devices for name in mig_profiles(gpu)]
    gpus = []
    for device in devices:
        price = price_list.of(device)
        rent = {
            "usd_per_hour": price and price.usd_per_hour / price.gpus,
            "price_date": price and price.date,
            "price_source": price and price.source,
        }
        datasheet = {k: v for k, v in asdict(device).items() if k not in ("base", "host_speed")}
        gpus.append(datasheet | {"names": list(device.names)} | rent)
    return gpus


@command()
def list_examples(
    name: Annotated[str | None, Option("NAME", "Only this example, with its text to edit.")] = None,
) -> list[dict[str, str]]:
    """A scenario for each mechanism. Its command runs it as example:NAME."""
    if name:
        return [describe_example(EXAMPLES.find(name.removeprefix(EXAMPLE_PREFIX)))]
    return list(map(describe_example, EXAMPLES.paths().values()))


@command()
def list_models(
    *,
    gpu: Annotated[
        StrPath | None, Option("NAME", "Say how each model runs on this GPU, for one user.")
    ] = None,
    gpus: Annotated[
        int | None, Option("N", "How many of that GPU. Default: 1.", count, (1, _MOST_GPUS))
    ] = None,
    engine: Annotated[
        str | None,
        Option(
            "NAME", "vllm, sglang, trtllm or llama.cpp. Default: llama.cpp on a desk, else vllm."
        ),
    ] = None,
    calibration: CalibrationFile = None,
) -> list[dict[str, Any]]:
    """The built-in models, which need no network.

    With --gpu, each has the most accurate type in which it fits, and its context and speed there.
    """
    models = list(map(load_model, shipped_models()))
    entries = [
        {
            "name": model.name,
            "ids": list(shipped_models()[model.name]["ids"]),
            "parameters": model.parameters,
            "active_parameters": model.active_parameters,
            "weight_dtype": model.precision.weight_dtype,
            "weights_bytes": round(fullest_stage(model, SINGLE_GPU, model.precision).weights_bytes),
            "context": model.context,
        }
        for model in models
    ]
    if gpu is None:
        if gpus or engine or calibration:
            raise InputError("--gpus, --engine and --calibration describe a machine. Add --gpu.")
        return entries
    from roofcast.models.records.calibration import load_calibration
    from roofcast.planners.memory.runnable import runs_on

    device = load_device(path_text(gpu))
    runs = runs_on(models, device, gpus or 1, engine, load_calibration(calibration))
    return [entry | run for entry, run in zip(entries, runs, strict=True)]
