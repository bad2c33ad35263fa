"""Finds when each tensor of a PyTorch step is allocated and freed, by running it on fakes.

Fake tensors have shapes but no data, so nothing is computed and nothing large is allocated.
"""

import copy
import inspect
import itertools
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...models.base.errors import InputError, check_choice
from ...models.training.lifetimes import TensorLifetime, TracedStep
from .autocast import CudaAutocast

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "adafactor": torch.optim.Adafactor,
    "sgd": torch.optim.SGD,
    "sgd_momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
}
_DATA_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
_RECURRENT_CAVEAT = (
    "Recurrent layers keep their gates in a workspace that a trace cannot see, "
    "so the real peak may be several times this one."
)
_LARGEST_REAL_BYTES = 2**22  # of a mask or an index that keeps its values
_STEPS = 2  # the second step holds the optimizer's state from its start
_MOST_PASSES = 2  # of a step: each pass after the first holds all the gradients, as the second does

Watch = Callable[[Any, Any, Any, Any], None]
"""Is called with each operator, its arguments, its keyword arguments and its outputs."""


class _Recorder(TorchDispatchMode):
    """Records the storage of each operator's outputs, and the moment at which it is freed."""

    def __init__(self, mode: fake_tensor.FakeTensorMode, watch: Watch | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode = mode
        self._watch = watch
        self.tensors: list[TensorLifetime] = []
        self.phases: list[tuple[int, str]] = []  # the tick at which each began, and its name
        self.scopes = [""]  # the names of the submodules that are running, the innermost last
        self._clock = itertools.count()  # it ticks at each allocation, free and new phase
        self._alive: dict[int, TensorLifetime] = {}  # by the id of the storage

    def begin(self, phase: str) -> None:
        self.phases.append((next(self._clock), phase))

    def see(self, tensor: torch.Tensor, name: str, kind: str, rename: bool = True) -> None:
        """Record a tensor's storage. With `rename`, one that is known gets this name and kind."""
        storage = tensor.untyped_storage()
        if known := self._alive.get(id(storage)):
            if rename:
                known.name = name
                known.kind = kind
        elif storage.nbytes():
            made = TensorLifetime(
                name, kind, tuple(tensor.shape), storage.nbytes(), next(self._clock)
            )
            self._alive[id(storage)] = made
            self.tensors.append(made)
            weakref.finalize(storage, self._freed, id(storage))

    def _freed(self, key: int) -> None:
        self._alive.pop(key).freed = next(self._clock)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.phases[-1][1] == "optimizer" and _is_norm_read(func, args):
            return 1.0  # a fake has no value to read, and an update's scale decides no shape
        outputs = self._run(func, args, kwargs or {})
        if self._watch:
            self._watch(func, args, kwargs or {}, outputs)
        if (
            any(result.alias_info for result in func._schema.returns)
            and "lift" not in func.__name__
        ):
            return outputs  # a view or an in-place result allocates nothing
        phase = self.phases[-1][1]
        name = f"{self.scopes[-1] or phase}: {func.__name__.partition('.')[0]}"
        for output in tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.layout == torch.strided:
                self.see(output, name, "activations" if phase == "forward" else "buffers", False)
        return outputs

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator on fakes, or for real where real inputs give a small mask or index."""
        inputs = tree_leaves((args, kwargs))
        is_real = not any(isinstance(value, fake_tensor.FakeTensor) for value in inputs)
        try:
            with self._mode:
                outputs = func(*args, **kwargs)
        except _DATA_DEPENDENT:
            if not is_real:
                raise
        else:
            if not (
                is_real and all(map(_stays_real, filter(torch.is_tensor, tree_leaves(outputs))))
            ):
                return outputs
        return func(*args, **kwargs)


def _is_norm_read(func: Any, args: Any) -> bool:
    """Tell whether an operator reads a float out of a tensor, as Adafactor does with norms."""
    return func is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point()


def _stays_real(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor keeps its values, as token ids, positions and masks must.

    Models choose their kernels by those.
    """
    is_number = tensor.is_floating_point() or tensor.is_complex()
    return not is_number and tensor.nbytes <= _LARGEST_REAL_BYTES and tensor.device.type == "cpu"


class _Fakes(TorchFunctionMode):
    """Makes a fake of each real tensor. While it is entered, it swaps real parameters for theirs.

    That swap is needed because a closure, as in a wrapped `forward` or a loss, still holds the
    user's own parameters.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        self.by_id: dict[int, torch.Tensor] = {}  # by the real tensor's, so tied weights stay tied

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor's fake, which is on the CPU wherever the real one is."""
        if id(tensor) not in self.by_id:
            self.by_id[id(tensor)] = self._make(tensor)
        return self.by_id[id(tensor)]

    def _make(self, tensor: torch.Tensor) -> torch.Tensor:
        if _stays_real(tensor) and type(tensor) is torch.Tensor:
            return tensor.clone()
        with self.mode:
            fake = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"
            )
            if isinstance(tensor, torch.nn.Parameter):
                fake = torch.nn.Parameter(fake, tensor.requires_grad)
            return fake.requires_grad_(tensor.requires_grad)

    def module(self, module: torch.nn.Module) -> torch.nn.Module:
        """Copy a module, with fakes in place of all its tensors."""
        attributes = (value for part in module.modules() for value in vars(part).values())
        for tensor in (
            *module.parameters(),
            *module.buffers(),
            *filter(torch.is_tensor, attributes),
        ):
            self.of(tensor)
        return copy.deepcopy(module, dict(self.by_id))

    def _unless_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, fake_tensor.FakeTensor) else self.of(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.nn.Parameter, self._unless_fake, (args, kwargs or {}))
        return func(*args, **kwargs)


class _AsOnCuda(TorchFunctionMode):
    """Replaces the CPU kernels that save more for the backward pass than CUDA's do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.nn.functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            # CUDA's fused dropout saves a mask of one byte a value.
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is torch.nn.functional.scaled_dot_product_attention:
            # CUDA's fused attention drops out without storing scores; the CPU's cannot.
            kwargs.pop("dropout_p", None)
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        if func is torch.nn.functional.multi_head_attention_forward and not kwargs["need_weights"]:
            # This calls the same attention, but where this mode does not reach.
            args = (*args[:10], 0.0, *args[11:])
        return func(*args, **kwargs)


def trace_lifetimes(
    module: torch.nn.Module,
    inputs: Any,
    optimizer: Any = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    as_cuda: bool = False,
    watch: Watch | None = None,
    dtype: str | None = None,
    passes: int = 1,
) -> TracedStep:
    """Trace training steps with an optimizer, or without one a forward pass with no gradients.

    `optimizer` is a name, an instance, or a function of the parameters. `as_cuda` picks the kernels
    and defaults that a CUDA GPU would use. `dtype` runs the module and its loss under CUDA's
    autocast, and a step accumulates the gradients of `passes`. The user's module and optimizer are
    left unchanged.
    """
    fakes = _Fakes()
    recorder = _Recorder(fakes.mode, watch)
    autocast = CudaAutocast(dtype, as_cuda)
    with _explain_failures(recorder), torch.random.fork_rng(devices=[]), autocast.followed():
        fake_module = fakes.module(module)
        inputs = tree_map_only(torch.Tensor, fakes.of, _as_dict(inputs))
        if optimizer is not None:
            optimizer = _fake_optimizer(optimizer, fake_module, fakes.by_id, as_cuda)
        _name_tensors(fake_module, inputs, recorder)
        kernels = _AsOnCuda() if as_cuda else nullcontext()

        def forward() -> Any:
            recorder.begin("forward")
            with autocast.forward_region():
                if optimizer is None:
                    return _call(fake_module, inputs)
                return (loss or _default_loss)(_call(fake_module, inputs))

        with recorder, torch.set_grad_enabled(bool(optimizer)), fakes, kernels:
            if optimizer is None:
                forward()
            else:
                for _ in range(_STEPS):
                    _step(fake_module, forward, optimizer, min(passes, _MOST_PASSES), recorder)
            tensors = list(map(copy.copy, recorder.tensors))
    parameters = sum(parameter.numel() for parameter in fake_module.parameters())
    is_recurrent = any(isinstance(part, torch.nn.RNNBase) for part in fake_module.modules())
    caveats = [_RECURRENT_CAVEAT] * is_recurrent + sorted(autocast.caveats)
    return TracedStep(type(module).__name__, parameters, tensors, recorder.phases, caveats)


def leading_size(inputs: Any) -> int:
    """Return the first dimension of the first input tensor, which is usually the batch."""
    tensors = filter(torch.is_tensor, tree_leaves(_as_dict(inputs)))
    return next((len(tensor) for tensor in tensors if tensor.ndim), 1)


def _as_dict(inputs: Any) -> Any:
    """Turn a mapping such as a tokenizer's batch into a dict, which torch's pytrees look into."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def _fake_optimizer(
    optimizer: Any, module: torch.nn.Module, fakes: dict[int, Any], as_cuda: bool
) -> torch.optim.Optimizer:
    """Build the same optimizer on the fake module. `fakes` has each real tensor's, by its id."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trained:
        raise InputError("The module has no parameter to train. Drop optimizer, or unfreeze some.")
    if isinstance(optimizer, str):
        check_choice("optimizer", optimizer.lower(), _OPTIMIZERS)
        optimizer = _OPTIMIZERS[optimizer.lower()]
    if isinstance(optimizer, torch.optim.Optimizer):
        if any(id(p) not in fakes for group in optimizer.param_groups for p in group["params"]):
            raise InputError("The optimizer holds parameters of another module. Give this one's.")
        groups = [
            g | {"params": [fakes[id(p)] for p in g["params"]]} for g in optimizer.param_groups
        ]
        accepted = inspect.signature(type(optimizer)).parameters
        fake = type(optimizer)(
            groups, **{k: v for k, v in optimizer.defaults.items() if k in accepted}
        )
    else:
        fake = optimizer(trained)
    for group in fake.param_groups:
        if as_cuda and group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True  # PyTorch's default on CUDA, which needs more at once
    return fake


def _name_tensors(module: torch.nn.Module, inputs: Any, recorder: _Recorder) -> None:
    """Name the tensors that exist from the start, and have each submodule name those it makes."""
    recorder.begin("setup")
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        recorder.see(tensor, name, "weights")
    for tensor in filter(torch.is_tensor, tree_leaves(inputs)):
        recorder.see(tensor, "input", "activations")
    for name, part in module.named_modules():
        part.register_forward_pre_hook(lambda *_, name=name: recorder.scopes.append(name))
        part.register_forward_hook(lambda *_: recorder.scopes.__delitem__(-1))


def _call(module: torch.nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return module(**inputs)
    return module(*inputs) if isinstance(inputs, tuple | list) else module(inputs)


def _step(
    module: torch.nn.Module,
    forward: Callable[[], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    passes: int,
    recorder: _Recorder,
) -> None:
    """Run `forward().backward()` for each pass, and `optimizer.step(); optimizer.zero_grad()`."""
    for _ in range(passes):
        total = forward()
        recorder.begin("backward")
        # `total.backward()` would turn off the function modes, which a recomputed pass needs too.
        torch.autograd.graph._engine_run_backward(
            (total,),
            (torch.ones_like(total),),
            False,
            False,
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )
        del recorder.scopes[1:]  # a recomputed forward pass stops midway
    recorder.begin("optimizer")
    optimizer.step()
    for name, parameter in module.named_parameters():
        if parameter.grad is not None:
            recorder.see(parameter.grad, f"{name}.grad", "gradients")
        for key, state in optimizer.state.get(parameter, {}).items():
            if torch.is_tensor(state):
                recorder.see(state, f"{name}.{key}", "optimizer")
    optimizer.zero_grad()


def _default_loss(output: Any) -> torch.Tensor:
    """Return the output's own loss if it has one, and otherwise the sum of its first tensor."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    for leaf in (own, *tree_leaves(_as_dict(output))):
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
            return leaf.sum() if leaf.ndim else leaf
    raise InputError("The module returns no tensor with a gradient. Pass loss=, or drop optimizer.")


@contextmanager
def _explain_failures(recorder: _Recorder) -> Iterator[None]:
    """Turn any failure of the user's module into a message that names the submodule."""
    logger = logging.getLogger(fake_tensor.__name__)  # it prints a traceback for each bad shape
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        where = f" in {recorder.scopes[-1]!r}" if recorder.scopes[-1] else ""
        if isinstance(error, _DATA_DEPENDENT):
            raise InputError(
                f"The module's shapes or control flow depend on its data{where} "
                f"({getattr(error, 'func', 'a tensor used as a number')}), and a trace has no "
                "data. Trace a version of that part with fixed, worst-case shapes (with a causal "
                "mask, pass is_causal=True), or pass the model's name or config for the analytic "
                "estimate."
            ) from error
        raise InputError(
            f"The module could not be traced{where}: {type(error).__name__}: "
            f"{str(error).partition(chr(10))[0][:200]}. Check that it runs on example_inputs. "
            "If it does, it uses something that fake tensors lack, such as TorchScript or lazy or "
            "sparse tensors: trace it without that part, or pass its name or config."
        ) from error
    finally:
        logger.disabled = was_disabled
