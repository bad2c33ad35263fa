"""The options that commands share. Quantities stay text here; the API reads their units."""

from typing import Annotated, Any

import typer

from ..models.base.settings import Option


def _option(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False
    )


def as_option(group: type, setting: Option) -> object:
    """For `taking`. Each group has a panel of the help."""
    kind: Any = str | None if setting.metavar else bool | None
    return setting.help and Annotated[kind, _option(group.__name__, setting.metavar, setting.help)]


def traffic(metavar: str, text: str) -> Any:
    return _option("Traffic", metavar, text)


def design(metavar: str | None, text: str) -> Any:
    return _option("Deployment", metavar, text)


def training(metavar: str | None, text: str) -> Any:
    return _option("Training", metavar, text)


def general(metavar: str | None, text: str, *names: str) -> Any:
    return _option("Options", metavar, text, *names)


_MODEL_HELP = (
    "A name from `roofcast models`, a Hugging Face id, a folder, a config.json or a GGUF file."
)
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
Scenario = Annotated[str, typer.Argument(metavar="SCENARIO", help="A TOML file, or example:NAME.")]

Trace = Annotated[
    str | None, traffic("FILE", "A request trace: Azure's, Vidur's, Mooncake's or yours.")
]
TraceColumns = Annotated[
    str | None, traffic("KEY=NAME,...", "Your log's arrived_at, input_tokens and output_tokens.")
]
Workload = Annotated[
    str | None, traffic("NAME", "A preset: chat, code, rag, reasoning or assistant.")
]
InputTokens = Annotated[str | None, traffic("N", "Prompt length.")]
OutputTokens = Annotated[str | None, traffic("N", "Answer length.")]
LengthSpread = Annotated[
    str | None, traffic("SHARE", "Lengths are uniform within this share of the mean.")
]
LengthCv = Annotated[
    str | None, traffic("CV", "Lengths are log-normal, with this deviation over the mean.")
]
Rate = Annotated[str | None, traffic("R", "Requests a second. It rescales a trace's clock.")]
Concurrency = Annotated[str | None, traffic("N", "A closed loop of this many clients.")]
Burstiness = Annotated[
    str | None, traffic("SHAPE", "Gamma shape of the gaps: 1 is Poisson, less is bursty.")
]
Requests = Annotated[str | None, traffic("N", "How many requests to measure.")]

Ttft = Annotated[str | None, _option("Targets", "TIME", "Time to first token, like 2s.")]
Tpot = Annotated[str | None, _option("Targets", "TIME", "Time per output token, like 50ms.")]
Percentile = Annotated[
    str | None, _option("Targets", "P", "The share of requests that must meet each: 99.")
]

Gpu = Annotated[str | None, design("NAME", "A name from `roofcast gpus`, or your own TOML file.")]
Tp = Annotated[str | None, design("N", "Tensor parallelism: the GPUs that split each layer.")]
Pp = Annotated[str | None, design("N", "Pipeline stages.")]
Ep = Annotated[str | None, design("N", "Spread the experts over this many of the --tp GPUs.")]
Spare = Annotated[str | None, design("N", "Replicas that are paid for, but taken to be down.")]
Router = Annotated[
    str | None, design("NAME", "least_loaded (the default), round_robin or prefix_aware.")
]
Engine = Annotated[
    str | None,
    design("NAME", "vllm, sglang, trtllm, llama.cpp, transformers, deepspeed or flexgen."),
]
EngineVersion = Annotated[
    str | None, design("V", "The engine's version; by default the newest known.")
]
WeightDtype = Annotated[str | None, design("TYPE", "Such as bf16 or fp8; by default as stored.")]
KvDtype = Annotated[str | None, design("TYPE", "The cache's type, such as fp8.")]
Context = Annotated[str | None, design("N", "The most tokens in a sequence, like 128k.")]
MaxNumSeqs = Annotated[str | None, design("N", "The most sequences in a step.")]
MaxBatchedTokens = Annotated[str | None, design("N", "The most tokens in a step.")]
MemoryFraction = Annotated[
    str | None, design("SHARE", "The share of memory that the engine may take.")
]
CudaGraphs = Annotated[bool | None, design(None, "Whether small steps run from CUDA graphs.")]
MaxGraphTokens = Annotated[
    str | None, design("N", "The largest CUDA graph; by default the engine's rule.")
]
TextOnly = Annotated[bool | None, design(None, "Serve a vision-language model with images off.")]
PowerLimitW = Annotated[str | None, design("W", "Each GPU's power cap, like 400W.")]
ClockMhz = Annotated[str | None, design("MHZ", "The clock at which the SMs are locked.")]
Batch = Annotated[str | None, design("N", "Sequences at once.")]

Prices = Annotated[str | None, general("FILE", "Your prices: a CSV of gpu, usd_per_hour and gpus.")]
Cautious = Annotated[bool | None, general(None, "Use the slow end of the step costs' interval.")]
Sensitivity = Annotated[
    bool, general(None, "Also run with each of the GPU's roofs raised.", "--sensitivity")
]
Seed = Annotated[str | None, general("N", "For generated traffic.")]
Calibration = Annotated[
    str | None, general("FILE", "A calibration to use instead of the shipped one.")
]
Report = Annotated[str | None, general("FILE", "Write one HTML page with the answer and plots.")]
Json = Annotated[bool, general(None, "Print one JSON document.", "--json")]
