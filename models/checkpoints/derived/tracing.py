"""Runs a model on the meta device, and records which weights and cached tensors depend on which."""

import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .building import build, ignored_keys
from .steps import MANY_TOKENS, OUTSIDE, Kind, Step, Trace, UnexplainedError

_FEW_TOKENS = 11  # reference scans loop over tokens, so the pass is short
_GEMMS = ("mm", "addmm", "bmm", "baddbmm")
_SHAPE_ONLY = ("new_", "empty_like", "zeros_like", "ones_like", "full_like")
_NONE: frozenset[Any] = frozenset()
_layouts: dict[Any, tuple[Any, ...]] = {}  # each operator's result, by its arguments' layouts


def trace_config(document: Mapping[str, Any]) -> Trace:
    """Build the config's model, and trace it."""
    with _failing_as("Transformers cannot build it"):
        model = build(document)
    if model.main_input_name != "input_ids":
        raise UnexplainedError("it does not read tokens")
    with _failing_as("its forward pass does not run on the meta device"):
        steps = _Recorder(model, _FEW_TOKENS).run()
        _check_all_used(model, steps)
        if any(step.kind == Kind.ENTRIES for step in steps):
            steps = _with_long_shapes(steps, model)
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None)
    frequencies = (len(b) for n, b in model.get_decoder().named_buffers() if n.endswith("inv_freq"))
    return Trace(
        origin=f"{type(model).__name__} of Transformers {transformers.__version__}",
        parameters={name: tuple(each.shape) for name, each in model.named_parameters()},
        steps=steps,
        tokens=_FEW_TOKENS,
        generates=model.can_generate(),
        context=context if isinstance(context, int) and context > 0 else None,
        rotary_dim=2 * max(frequencies, default=0),
        ignored_keys=ignored_keys(document, model),
    )


@contextmanager
def _failing_as(clause: str) -> Iterator[None]:
    """Transformers raises errors of any type for a config that it cannot use."""
    try:
        yield
    except UnexplainedError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UnexplainedError(f"{clause} ({type(error).__name__}: {cause})") from error


def _check_all_used(model: Any, steps: list[Step]) -> None:
    """A tower may lie idle while the model reads text, but no part of its layers may."""
    used = {name for step in steps for name in step.weights}
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for layers in _stacks(model):
        own = {names[id(parameter)] for parameter in layers.parameters() if parameter.numel()}
        if own & used and own - used:
            raise UnexplainedError(f"a prompt of text does not use {min(own - used)}")


def _with_long_shapes(steps: list[Step], model: Any) -> list[Step]:
    """Only a long sequence shows how many tokens an indexer keeps, and how many share an entry."""
    kinds = (Kind.TOP_K, Kind.ENTRIES)
    with ExitStack() as stack:
        for module in model.modules():
            if any(isinstance(child, torch.nn.Conv1d) for child in module.children()):
                stack.enter_context(_replaced(module, _skip))  # its scan would take minutes
        long = [step for step in _Recorder(model, MANY_TOKENS).run() if step.kind in kinds]
    places = [index for index, step in enumerate(steps) if step.kind in kinds]
    shapes = {index: step.shape for index, step in zip(places, long, strict=True)}
    return [step._replace(shape=shapes.get(i, step.shape)) for i, step in enumerate(steps)]


def _skip(hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return hidden_states


@contextmanager
def _replaced(module: Any, forward: Any) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def _stacks(module: torch.nn.Module) -> list[torch.nn.ModuleList]:
    """The outermost lists of modules with weights. Those that text runs through are the layers."""
    if isinstance(module, torch.nn.ModuleList):
        return [module] if list(module.parameters()) else []
    return [stack for child in module.children() for stack in _stacks(child)]


def _holds_experts(module: torch.nn.Module) -> bool:
    """Transformers stacks each of the experts' two or three matrices in one tensor."""
    stacks = [len(each) for each in module.parameters(recurse=False) if each.ndim == 3]
    return len(stacks) in (2, 3) and len(set(stacks)) == 1 and stacks[0] > 1


def _truth(tensor: torch.Tensor) -> bool:
    """A meta tensor has no value to test. Models look for padding, overflow or far positions, and a
    weight that is skipped for want of them is found unused."""
    return not tensor.is_meta and tensor.is_nonzero()


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _layout(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_layout, value)) if isinstance(value, list | tuple) else (type(value), value)


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Most meta kernels are slow Python, and layers repeat them, so their results are kept."""
    if func._schema.is_mutable or any(each.alias_info for each in func._schema.returns):
        return func(*args, **kwargs)
    key = func, _layout(args), _layout(list(kwargs.items()))
    if known := _layouts.get(key):
        return torch.empty_strided(known[0], known[1], dtype=known[2], device="meta")
    result = func(*args, **kwargs)
    if isinstance(result, torch.Tensor) and result.is_meta:
        _layouts[key] = _layout(result)
    return result


class _Recorder(TorchDispatchMode):
    """Follows each tensor back to the nearest steps, or to the parameters that alone make it up.

    Both are kept by storage, so that a view or an in-place write needs no rule of its own.
    """

    def __init__(self, model: Any, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self._tokens = tokens
        self._steps: list[Step] = []
        self._layer = OUTSIDE
        self._layer_indices = itertools.count()
        self._storages: dict[torch.UntypedStorage, int] = {}
        self._sources: dict[int, frozenset[int]] = {}
        self._weights = {self._key(p): frozenset([name]) for name, p in model.named_parameters()}

    def run(self) -> list[Step]:
        """The steps of a prompt, and then those that stand for its cache."""
        model = self._model
        with ExitStack() as stack:
            for layer in {layer for layers in _stacks(model) for layer in layers}:
                stack.enter_context(_replaced(layer, partial(self._in_layer, layer.forward)))
            for module in filter(_holds_experts, model.modules()):
                stack.enter_context(_replaced(module, partial(self._in_experts, module)))
            ids = torch.zeros(1, self._tokens, dtype=torch.long, device="meta")
            self._record(Kind.TOKENS, _NONE, ids)
            with torch.no_grad(), patch.object(torch.Tensor, "__bool__", _truth), self:
                output = model(input_ids=ids, use_cache=True)
        caches = [each for each in output.values() if isinstance(each, transformers.Cache)]
        if model.can_generate() and not caches:
            raise UnexplainedError("it returns no cache of a kind that can be read")
        for cache in caches[:1]:
            self._read_cache(cache)
        return self._steps

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        if name == "_local_scalar_dense" and args[0].is_meta and args[0].dtype == torch.bool:
            return _truth(args[0])
        result = _run(func, args, kwargs)
        if func.is_view or name.startswith(_SHAPE_ONLY):
            return result
        inputs = _tensors([*args, *kwargs.values()])
        sources, weights = self._origins(inputs)
        if name in (*_GEMMS, "embedding") and not all(each.numel() for each in inputs):
            return result  # Transformers builds an absent shared expert with a width of 0.
        if name == "embedding" and weights:
            self._record(Kind.TABLE, sources, result, args[0].shape, weights)
        elif not sources:
            self._weights |= {self._key(each): weights for each in _tensors(result)}
        elif name in _GEMMS:
            self._gemm(args, sources, result)
        elif name == "convolution":
            shape = len(args[1]), args[1][0].numel()
            self._record(Kind.CONVOLUTION, sources, result, shape, weights)
        elif name == "topk":
            scored = args[0].shape[args[2] if len(args) > 2 else -1]
            selections = args[0].numel() // scored // self._tokens
            self._record(Kind.TOP_K, sources, result, (args[1], scored, selections))
        elif name == "_softmax":
            self._record(Kind.SOFTMAX, sources, result)
        else:
            self._pass_on(sources, weights, result)
        return result

    def _gemm(self, args: Any, sources: frozenset[int], result: torch.Tensor) -> None:
        *added, left, right = _tensors(args)
        batch = math.prod(left.shape[:-2])
        for weight, operand, outputs in ((right, left, -1), (left, right, -2)):
            if weights := self._origins([weight])[1]:
                groups = batch if weight.stride(0) else 1  # a batch may repeat one matrix
                shape = left.shape[-1], weight.shape[outputs], groups
                self._record(
                    Kind.LINEAR, self._origins([operand])[0], result, shape, weights, operand
                )
                break
        else:
            self._record(Kind.PRODUCT, sources, result, (batch, *left.shape[-2:], right.shape[-1]))
        self._pass_on(*self._origins([*added, result]), result)

    def _in_layer(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(forward).bind(*args, **kwargs)
        first, stream = next(iter(call.arguments.items()))
        call.arguments[first] = stream = stream.clone()
        self._layer = next(self._layer_indices)
        self._record(Kind.STREAM, self._origins([stream])[0], stream, stream.shape)
        result = forward(*call.args, **call.kwargs)
        leaving = _tensors(result)[0]
        self._record(Kind.RESULT, self._origins([leaving])[0], leaving)
        self._layer = OUTSIDE
        return result

    def _in_experts(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Stand in for the experts, whose loop depends on the values that meta tensors lack."""
        inputs = _tensors((args, kwargs))
        experts = next(len(each) for each in module.parameters() if each.ndim == 3)
        chosen = next((each.shape[-1] for each in inputs if not each.is_floating_point()), 0)
        result = torch.empty_like(inputs[0])
        shape = experts, chosen, result.shape[-1]
        weights = self._origins(list(module.parameters()))[1]
        self._record(Kind.EXPERTS, self._origins(inputs)[0], result, shape, weights, inputs[0])
        return result

    def _read_cache(self, cache: Any) -> None:
        """Record every tensor of the cache that depends on the input."""
        for holder in (cache, *cache.layers):
            for field, held in vars(holder).items():
                for tensor in _tensors(held):
                    sources = self._origins([tensor])[0]
                    # The tokens of an unfinished pool are few, and engines keep them apart.
                    if sources and tensor.numel() and field != "compression_tails":
                        kind, shape = _cached(holder, field, tensor, self._tokens)
                        self._layer = self._steps[max(sources)].layer
                        self._record(kind, sources, None, shape)

    def _key(self, tensor: torch.Tensor) -> int:
        return self._storages.setdefault(tensor.untyped_storage(), len(self._storages))

    def _origins(self, tensors: list[Any]) -> tuple[frozenset[int], frozenset[str]]:
        keys = list(map(self._key, tensors))
        return (
            _NONE.union(*(self._sources.get(key, _NONE) for key in keys)),
            _NONE.union(*(self._weights.get(key, _NONE) for key in keys)),
        )

    def _pass_on(self, sources: frozenset[int], weights: frozenset[str], result: Any) -> None:
        if weights:
            self._record(Kind.VECTOR, sources, None, weights=weights)
        self._mark(result, sources)

    def _mark(self, result: Any, sources: frozenset[int]) -> None:
        for key in map(self._key, _tensors(result)):
            self._sources[key] = sources
            self._weights.pop(key, None)

    def _record(
        self,
        kind: Kind,
        sources: frozenset[int],
        result: Any,
        shape: tuple[int, ...] = (),
        weights: frozenset[str] = _NONE,
        operand: torch.Tensor | None = None,
    ) -> None:
        self._mark(result, frozenset([len(self._steps)]))
        read = 0 if operand is None else self._key(operand)
        step = Step(kind, self._layer, sources, tuple(shape), tuple(sorted(weights)), read)
        self._steps.append(step)


def _cached(holder: Any, field: str, tensor: Any, tokens: int) -> tuple[Kind, tuple[int, ...]]:
    """The kind and shape of a tensor, by the field of Transformers' cache layers that holds it."""
    match field, tensor.shape:
        case "keys" | "values", (1, heads, length, head_dim):
            window = getattr(holder, "sliding_window", 0)
            if length == min(tokens, window - 1 if window else tokens):
                return Kind(field), (heads, head_dim, window)
        case "compressed_states", (1, entries, *width):
            return Kind.ENTRIES, (round(tokens / entries), math.prod(width))
        case "conv_states", (1, channels, kernel):
            return Kind.CONVOLVED, (channels, kernel)
        case "recurrent_states" | "linear_cache", (1, *shape):
            return Kind.STATE, tuple(shape)
    raise UnexplainedError(f"its cache keeps {field} of the shape {list(tensor.shape)}")
