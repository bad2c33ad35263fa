"""Gives a trace, whose fake tensors lie on the CPU, the casts of CUDA's autocast.

PyTorch's own kernels for it cast only CUDA's tensors, and the CPU's have another policy: they leave
softmax, norms and sums at 16 bits. So kernels with CUDA's policy are put in the dispatcher while a
trace runs. There they also see the operators inside composite ones, and recomputed passes.
"""

import copy
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map_only

from ...models.base.errors import check_choice
from ...models.base.shipped import shipped_toml

# The IPU's key has no kernels in PyTorch, and comes before the CPU's. Only this thread turns it on.
_KEY = DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_KEYS = DispatchKeySet(_KEY) | DispatchKeySet(DispatchKey.AutocastCPU)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": None, "tf32": None}
_OTHER_DEVICE = {"cpu": "cuda", "cuda": "cpu"}
_ASSUMED_CAVEAT = (
    "Without a GPU, PyTorch turns off a CUDA autocast that was made before the trace, and forgets "
    "whether it was enabled. It is taken to be enabled."
)


class CudaAutocast:
    """The autocast regions of one trace.

    `dtype` asks for one around each forward pass; by default that is the caller's own, if any.
    With `as_cuda`, or once CUDA's autocast is used, the CPU's stands for it too, since a module
    that asks its tensors for their device is told the CPU.
    """

    def __init__(self, dtype: str | None, as_cuda: bool) -> None:
        self.caveats: set[str] = set()
        self._is_cuda = as_cuda
        self._regions: list[list[torch.autocast]] = []  # each with its twin on the other device
        self._cached: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # weights and their casts
        self._kernels = ExitStack()
        self._has_kernels = False
        if dtype:
            check_choice("dtype", dtype, _DTYPES)
        self._device = "cuda" if dtype else self._callers_device()
        own = torch.get_autocast_dtype(self._device) if self._device else None
        self._dtype = _DTYPES[dtype] if dtype else own

    def _callers_device(self) -> str | None:
        """Return the device of the autocast region that the trace is called in, if there is one."""
        torch.autocast_increment_nesting()
        is_nested = torch.autocast_decrement_nesting() > 0
        if device := next(filter(torch.is_autocast_enabled, ("cuda", "cpu")), None):
            return device
        if is_nested and not torch.cuda.is_available():
            self.caveats.add(f"{_ASSUMED_CAVEAT} Pass dtype='fp32' if it is not.")
            return "cuda"
        return None

    def forward_region(self) -> AbstractContextManager[Any]:
        """Return the region for a forward pass and its loss. A backward pass runs outside it."""
        if self._device and self._dtype:
            return torch.autocast(self._device, self._dtype)
        return nullcontext()

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Follow every `torch.autocast` that is entered, and then leave PyTorch as it was."""
        create, enter, leave = (
            getattr(torch.autocast, name) for name in ("__init__", "__enter__", "__exit__")
        )

        def on_create(
            region: Any,
            device_type: str,
            dtype: Any = None,
            enabled: bool = True,
            *a: Any,
            **k: Any,
        ) -> None:
            create(region, device_type, dtype, enabled and device_type != "cuda", *a, **k)
            if device_type == "cuda":
                region.was_asked_for = enabled

        def on_enter(region: Any) -> Any:
            self._regions.append(self._stand_ins(region))
            for each in self._regions[-1]:
                enter(each)
            return region

        def on_leave(region: Any, *error: Any) -> None:
            for each in reversed(self._regions.pop()):
                leave(each, *error)
            if not self._regions:
                self._cached.clear()
                torch.clear_autocast_cache()

        with (
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            patch.multiple(
                torch.autocast, __init__=on_create, __enter__=on_enter, __exit__=on_leave
            ),
            # A scaler that first ran in a trace would keep a fake tensor as its scale.
            patch.object(torch.amp.GradScaler, "scale", lambda _, outputs: outputs),
            torch.library._scoped_library("_", "IMPL") as any_operator,
            self._kernels,
        ):
            any_operator.fallback(torch.library.fallthrough_kernel, _KEY.name)
            with (
                torch._C._IncludeDispatchKeyGuard(_KEY),
                torch._C._SetExcludeDispatchKeyGuard(_KEY, False),
            ):
                yield

    def _stand_ins(self, region: Any) -> list[torch.autocast]:
        """Return the regions to enter in place of one: as on a GPU, and the same on the CPU."""
        own = copy.copy(region)
        if own.device == "cuda":
            own._enabled = self._is_enabled(region)
            self._is_cuda |= own._enabled
        if not self._is_cuda or own.device not in _OTHER_DEVICE:
            return [own]
        if own._enabled and not self._has_kernels:
            self._add_kernels()
        twin = copy.copy(own)
        twin.device = _OTHER_DEVICE[own.device]
        return [own, twin]

    def _is_enabled(self, region: Any) -> bool:
        """Tell whether a region of CUDA's would be enabled on a GPU."""
        if not hasattr(region, "was_asked_for"):
            if region._enabled or torch.cuda.is_available() or _decorator_disables(region):
                return bool(region._enabled)
            self.caveats.add(_ASSUMED_CAVEAT)
        return getattr(region, "was_asked_for", True)

    def _add_kernels(self) -> None:
        """Register a kernel for each operator that either device's autocast has one for."""
        self._has_kernels = True
        policies: dict[str, Callable[..., Any]] = {
            "lower_precision": self._in_lower_precision,
            "fp32_output": _with_fp32_output,
            "widest": _in_widest_type,
        }
        listed = shipped_toml("autocast.toml")
        by_name = {name: policy for key, policy in policies.items() for name in listed[key]}
        on_cuda, on_cpu = (
            set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
            for key in ("AutocastCUDA", "AutocastCPU")
        )
        aten = self._kernels.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for full_name in on_cuda | on_cpu:
            space, _, overloaded = full_name.partition("::")
            name, _, overload = overloaded.partition(".")
            if space == "aten":
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                policy = by_name.get(name, _in_fp32) if full_name in on_cuda else None
                aten.impl(op, partial(_kernel, op, policy), _KEY.name, with_keyset=True)

    def _in_lower_precision(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run a product at 16 bits. A trained fp32 weight is cast once in the outermost region."""
        dtype = torch.get_autocast_dtype("cuda")

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            is_weight = tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
            if is_weight and tensor.dtype == torch.float32 and torch.is_autocast_cache_enabled():
                if id(tensor) not in self._cached:
                    self._cached[id(tensor)] = tensor, tensor.to(dtype)
                return self._cached[id(tensor)][1]
            return _cast(dtype, tensor)

        return _call(op, cast, args, kwargs)


def _decorator_disables(region: object) -> bool:
    """Tell whether a region decorates the function being called, with `enabled=False` written."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    wrapper = next((each for each in callers if each.f_code.co_name == "decorate_autocast"), None)
    if wrapper and wrapper.f_locals.get("autocast_instance") is region:
        with suppress(OSError, TypeError):  # the function may have no source
            decorators = inspect.getsource(wrapper.f_locals["func"]).partition("def ")[0]
            return "enabled=False" in decorators.replace(" ", "")
    return False


def _kernel(op: Any, policy: Any, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    if policy is None or not torch.is_autocast_enabled("cuda"):
        return op.redispatch(keys - _KEYS, *args, **kwargs)
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        return policy(op, args, kwargs)


def _is_eligible(value: object) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if _is_eligible(tensor) else tensor


def _call(op: Any, cast: Callable[[torch.Tensor], torch.Tensor], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
    return op(*args, **kwargs)


def _in_fp32(op: Any, args: Any, kwargs: Any) -> Any:
    return _call(op, partial(_cast, torch.float32), args, kwargs)


def _in_widest_type(op: Any, args: Any, kwargs: Any) -> Any:
    dtypes = {value.dtype for value in tree_leaves((args, kwargs)) if _is_eligible(value)}
    return _in_fp32(op, args, kwargs) if torch.float32 in dtypes else op(*args, **kwargs)


def _with_fp32_output(op: Any, args: Any, kwargs: Any) -> Any:
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    if given.get("dtype") is None and _is_eligible(args[0]):
        kwargs = kwargs | {"dtype": torch.float32}
    return op(*args, **kwargs)
