"""Image towers and their processors, against the modules and the code of Transformers."""

import ast
import itertools
import json
import math
import statistics
from collections import defaultdict
from pathlib import Path

import pytest

from roofcast.estimators.kernel.parts import resource_s
from roofcast.estimators.serving.pricing import EnginePricer
from roofcast.models.base.errors import InputError
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.checkpoints.hf_reader import read_config
from roofcast.models.hardware.devices import load_device
from roofcast.models.llm.blocks import SINGLE_GPU
from roofcast.models.llm.image_tower import image_tower
from roofcast.models.records.calibration import load_calibration
from roofcast.models.serving.engines import load_engine

TEXT = {"model_type": "llama", "hidden_size": 96, "intermediate_size": 64, "vocab_size": 99}
TEXT |= {"num_hidden_layers": 1, "num_attention_heads": 4}
SIZES = [(1024, 1024), (1280, 720), (640, 480), (500, 1700), (224, 224), (90, 60), (5000, 4000)]


def tower_of(model_type, vision, **top):
    """The tower of a config with this `vision_config`, beside a small decoder."""
    document = {"model_type": model_type, "vision_config": vision, "text_config": TEXT, **top}
    return image_tower(read_config(document, "small", "small"))


def small_transformers_model(model_type, vision):
    """The model on the meta device, and its tower as roofcast reads it."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, vision_config=vision)
    document = json.loads(config.to_json_string(use_diff=False))
    document["text_config"] = TEXT | {"hidden_size": config.text_config.hidden_size}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    return model, image_tower(read_config(document, "small", "small"))


@pytest.mark.parametrize(
    "model_type", ["kimi_k25", "muse_glimmer", "step3p7", "glm5_next", "minimax_m3_vl"]
)
def test_a_tower_has_the_parameters_that_transformers_builds(model_type):
    depth = "depth" if model_type == "glm5_next" else "num_hidden_layers"
    model, tower = small_transformers_model(model_type, {depth: 3, "patch_size": 8})
    outside = (p for name, p in model.named_parameters() if not name.startswith("language_model"))
    assert tower.parameters == sum(parameter.numel() for parameter in outside)


QWEN = {"depth": 3, "hidden_size": 64, "intermediate_size": 80, "num_heads": 4}
QWEN |= {"out_hidden_size": 96, "patch_size": 14}


@pytest.mark.parametrize(
    ("model_type", "module", "vision"),
    [
        ("qwen2_5_vl", "Qwen2_5_VisionTransformerPretrainedModel", {"fullatt_block_indexes": [1]}),
        ("qwen3_vl", "Qwen3VLVisionModel", {"deepstack_visual_indexes": [0, 1]}),
        ("glm5_next", "Glm5NextVisionModel", {"projection_intermediate_size": 112}),
    ],
)
def test_a_towers_flops_are_those_that_torch_counts(model_type, module, vision):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    config = transformers.AutoConfig.for_model(model_type, vision_config=QWEN | vision)
    config = config.vision_config
    config._attn_implementation = "eager"
    source = getattr(getattr(transformers.models, model_type), f"modeling_{model_type}")
    tower = tower_of(model_type, config.to_dict())
    image = tower.processor.process(400, 250)  # Its last windows are cut short.
    ((_, rows, columns),) = image.grids
    pixels = torch.zeros(2 * image.patches, 3 * 2 * 14 * 14)
    with FlopCounterMode(display=False) as counter:
        getattr(source, module)(config)(pixels, torch.tensor([[1, rows, columns]] * 2))
    ops = tower.image_operators(image, 2, SINGLE_GPU, "bf16")
    assert sum(op.flops * n for op, n in ops) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def processor_code(family):
    """The functions and methods of a family's image processor, which needs torchvision to load."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    file = Path(transformers.__file__).parent / "models" / family / f"image_processing_{family}.py"
    functions = [n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.FunctionDef)]
    for function in functions:
        function.decorator_list = []
    names = {"math": math, "itertools": itertools, "torch": torch, "defaultdict": defaultdict}
    for function in functions:
        if function.name not in ("__init__", "_preprocess", "preprocess", "resize"):
            exec("from __future__ import annotations\n" + ast.unparse(function), names)
    return names


def cells(sides, pixels):
    return sides[0] * sides[1] // pixels**2


def llama4_tiles(code, width, height):
    tile = type("Size", (), {"height": 336, "width": 336})
    shapes = code["torch"].tensor(code["find_supported_resolutions"](16, tile))
    tiles = cells(code["get_best_fit"]((height, width), shapes).tolist(), 336)
    return (tiles + (tiles > 1)) * 144


def step_crops(code, width, height):
    own = {"max_image_size": 3024, "_is_extreme_aspect": staticmethod(code["_is_extreme_aspect"])}
    plan = code["_plan_patches"](type("Processor", (), own), width, height, 728, 504)
    return 169 + 81 * plan[3] * plan[4]


# By the type of the model: the family of its processor, the embeddings that this gives an image,
# and the error that is allowed where roofcast rounds otherwise.
PROCESSORS = {
    "qwen2_5_vl": ("qwen2_vl", lambda f, w, h: cells(f["smart_resize"](h, w, 28, 3136, 12845056), 28), 0),
    "qwen3_5": ("qwen2_vl", lambda f, w, h: cells(f["smart_resize"](h, w, 32, 65536, 2**24), 32), 0),
    "gemma4": ("gemma4", lambda f, w, h: cells(f["get_aspect_ratio_preserving_size"](h, w, 16, 2520, 3), 48), 0),
    "kimi_k25": ("kimi_k25", lambda f, w, h: cells(f["navit_resize"](h, w, 14, 2, 16384, 512)[1], 28), 0),
    "glm5_next": ("glm5_next", lambda f, w, h: cells(f["smart_resize"](2, h, w), 28), 0.02),
    "muse_glimmer": ("muse_glimmer", lambda f, w, h: cells(f["smart_resize"](h, w, 28, 4096), 28), 0.06),
    "llama4": ("llama4", llama4_tiles, 0),
    "step3p7": ("step3p7", step_crops, 0),
}  # fmt: skip


@pytest.mark.parametrize("model_type", PROCESSORS)
def test_an_image_has_the_tokens_that_the_real_processor_gives(model_type):
    family, embeddings, error = PROCESSORS[model_type]
    code = processor_code(family)
    config = pytest.importorskip("transformers").AutoConfig.for_model(model_type, vision_config={})
    vision = json.loads(config.vision_config.to_json_string(use_diff=False))
    if model_type == "llama4":  # The class's default is not the checkpoints'.
        vision["image_size"] = 336
    processor = tower_of(model_type, vision).processor
    for size in SIZES:
        own = processor.process(*size).patches // processor.token_patches**2
        assert own == pytest.approx(embeddings(code, *size), rel=error), size


def test_gemma_3_gives_every_image_256_tokens_and_their_marks():
    processor = image_tower(load_model("gemma-3-27b")).processor
    assert {processor.process(*size) for size in SIZES} == {(((1, 64, 64),), 260)}


@pytest.mark.parametrize("size", [{"patch_size": 0}, {"depth": "x"}, {"num_heads": 128}])
def test_a_broken_vision_config_is_an_input_error(size):
    with pytest.raises(InputError):
        tower_of("qwen2_5_vl", QWEN | size)


VITS = {"small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}


def test_towers_take_about_as_long_as_measured_vision_transformers(shared_rows):
    """timm's models ran in PyTorch, eager or compiled. No constant is fitted to them."""
    errors = []
    for row in shared_rows("measured/vision.csv"):
        if not (row["model"].startswith("vit_") and row["mode"] == "inference"):
            continue
        width, layers, heads = VITS[row["model"].split("_")[1]]
        pixels = int(row["image_size"])
        vision = {"hidden_size": width, "intermediate_size": 4 * width, "image_size": pixels}
        vision |= {"num_hidden_layers": layers, "num_attention_heads": heads}
        tower = tower_of("gemma3", vision, mm_tokens_per_image=1)
        image = tower.processor.process(pixels, pixels)
        pricer = EnginePricer(
            load_device(row["gpu"]), load_calibration(), load_engine("vllm", None)
        )
        parts = pricer.total(tower.image_operators(image, int(row["batch"]), SINGLE_GPU, "fp16"))
        time_s = resource_s(parts, pricer.overheads, pricer.device_factors).sum()
        errors.append(time_s / float(row["measured_step_s"]) - 1)
    assert len(errors) >= 36
    assert statistics.median(map(abs, errors)) < 0.1
