"""When each tensor of a PyTorch step is made and freed, found on fake tensors.

Fake tensors have shapes but no data, so nothing is computed and nothing large is allocated.
"""

import copy
import inspect
import itertools
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...models.base.errors import InputError, check_choice
from ...models.training.lifetimes import TensorLifetime, TracedStep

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
_LARGEST_REAL_BYTES = 2**22
_STEPS = 2  # the second has the optimizer's state from its start

Watch = Callable[[Any, Any, Any, Any], None]  # sees each operator, its arguments and its outputs


class _Recorder(TorchDispatchMode):
    """Sees each operator's outputs, and watches their storages die."""

    def __init__(self, mode: fake_tensor.FakeTensorMode, watch: Watch | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode, self._watch = mode, watch
        self.tensors: list[TensorLifetime] = []
        self.phases: list[tuple[int, str]] = []
        self.scopes = [""]
        self._clock = itertools.count()
        self._alive: dict[int, TensorLifetime] = {}

    def begin(self, phase: str) -> None:
        self.phases.append((next(self._clock), phase))

    def see(self, tensor: torch.Tensor, name: str, kind: str, rename: bool = True) -> None:
        storage = tensor.untyped_storage()
        if known := self._alive.get(id(storage)):
            if rename:
                known.name, known.kind = name, kind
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
            return 1.0  # an update's scale decides no shape
        outputs = self._run(func, args, kwargs or {})
        if self._watch:
            self._watch(func, args, kwargs or {}, outputs)
        if (
            any(result.alias_info for result in func._schema.returns)
            and "lift" not in func.__name__
        ):
            return outputs  # a view, or its own input
        phase = self.phases[-1][1]
        name = f"{self.scopes[-1] or phase}: {func.__name__.partition('.')[0]}"
        for output in tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.layout == torch.strided:
                self.see(output, name, "activations" if phase == "forward" else "buffers", False)
        return outputs

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For real only where real inputs give a small mask or index."""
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
    return func is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point()


def _stays_real(tensor: torch.Tensor) -> bool:
    """Models choose their kernels by token ids, positions and masks, so those keep their values."""
    is_number = tensor.is_floating_point() or tensor.is_complex()
    return not is_number and tensor.nbytes <= _LARGEST_REAL_BYTES and tensor.device.type == "cpu"


class _OnTwins(TorchFunctionMode):
    """A closure, as in a wrapped `forward` or a loss, still holds the user's own parameters."""

    def __init__(self, mode: fake_tensor.FakeTensorMode, fakes: dict[int, Any]) -> None:
        super().__init__()
        self._mode, self._fakes = mode, fakes

    def _twin(self, tensor: torch.Tensor) -> Any:
        is_real = not isinstance(tensor, fake_tensor.FakeTensor)
        return _fake(tensor, self._mode, self._fakes) if is_real else tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.nn.Parameter, self._twin, (args, kwargs or {}))
        return func(*args, **kwargs)


class _AsOnCuda(TorchFunctionMode):
    """Where the CPU's kernels keep more than CUDA's, ask for the ones that keep the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.nn.functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # a mask of one byte
        if func is torch.nn.functional.scaled_dot_product_attention:
            # CUDA's fused attention drops out without storing scores; the CPU's cannot.
            kwargs.pop("dropout_p", None)
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        if func is torch.nn.functional.multi_head_attention_forward and not kwargs["need_weights"]:
            args = (*args[:10], 0.0, *args[11:])  # the same, called where this mode does not reach
        return func(*args, **kwargs)


def trace_lifetimes(
    module: torch.nn.Module,
    inputs: Any,
    optimizer: Any = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    as_cuda: bool = False,
    watch: Watch | None = None,
) -> TracedStep:
    """Training steps with an optimizer; without one, a forward pass that keeps no gradients."""
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    recorder = _Recorder(mode, watch)
    with ExitStack() as stack:
        stack.enter_context(_explained(recorder))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        fakes: dict[int, Any] = {}
        twin = _fake_twin(module, mode, fakes)
        inputs = tree_map_only(torch.Tensor, lambda t: _fake(t, mode, fakes), _plain(inputs))
        stepper = None if optimizer is None else _stepper(optimizer, twin, fakes, as_cuda)
        _watch(twin, inputs, recorder)
        stack.enter_context(recorder)
        stack.enter_context(torch.set_grad_enabled(stepper is not None))
        stack.enter_context(_OnTwins(mode, fakes))
        if as_cuda:
            stack.enter_context(_AsOnCuda())
        for _ in range(_STEPS if stepper else 1):
            _step(twin, inputs, stepper, loss or _default_loss, recorder)
        tensors = [copy.copy(tensor) for tensor in recorder.tensors]
    parameters = sum(parameter.numel() for parameter in twin.parameters())
    is_recurrent = any(isinstance(part, torch.nn.RNNBase) for part in twin.modules())
    caveats = [_RECURRENT_CAVEAT] * is_recurrent
    return TracedStep(type(module).__name__, parameters, tensors, recorder.phases, caveats)


def _plain(inputs: Any) -> Any:
    """A tokenizer's batch is a mapping of its own kind, which trees do not look into."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def _fake(tensor: torch.Tensor, mode: fake_tensor.FakeTensorMode, fakes: dict[int, Any]) -> Any:
    """On the CPU, wherever the real one is. Tensors that were one stay one."""
    if id(tensor) not in fakes and _stays_real(tensor) and type(tensor) is torch.Tensor:
        fakes[id(tensor)] = tensor.clone()
    elif id(tensor) not in fakes:
        with mode:
            fake = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"
            )
            if isinstance(tensor, torch.nn.Parameter):
                fake = torch.nn.Parameter(fake, tensor.requires_grad)
            fakes[id(tensor)] = fake.requires_grad_(tensor.requires_grad)
    return fakes[id(tensor)]


def _fake_twin(
    module: torch.nn.Module, mode: fake_tensor.FakeTensorMode, fakes: dict[int, Any]
) -> torch.nn.Module:
    """A copy that shares no tensor with the user's module, and copies none."""
    attributes = [v for part in module.modules() for v in vars(part).values() if torch.is_tensor(v)]
    for tensor in (*module.parameters(), *module.buffers(), *attributes):
        _fake(tensor, mode, fakes)
    return copy.deepcopy(module, dict(fakes))


def _stepper(
    optimizer: Any, twin: torch.nn.Module, fakes: dict[int, Any], as_cuda: bool
) -> torch.optim.Optimizer:
    trained = [parameter for parameter in twin.parameters() if parameter.requires_grad]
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
        stepper = type(optimizer)(
            groups, **{k: v for k, v in optimizer.defaults.items() if k in accepted}
        )
    else:
        stepper = optimizer(trained)
    for group in stepper.param_groups:
        if as_cuda and group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True  # PyTorch's default on CUDA, which needs more at once
    return stepper


def _watch(twin: torch.nn.Module, inputs: Any, recorder: _Recorder) -> None:
    """Name what is there from the start, and have each submodule name what it makes."""
    recorder.begin("setup")
    for name, tensor in itertools.chain(twin.named_parameters(), twin.named_buffers()):
        recorder.see(tensor, name, "weights")
    for tensor in filter(torch.is_tensor, tree_leaves(inputs)):
        recorder.see(tensor, "input", "activations")
    for name, part in twin.named_modules():
        part.register_forward_pre_hook(lambda *_, name=name: recorder.scopes.append(name))
        part.register_forward_hook(lambda *_: recorder.scopes.__delitem__(-1))


def _step(
    twin: torch.nn.Module,
    inputs: Any,
    stepper: torch.optim.Optimizer | None,
    loss: Callable[[Any], torch.Tensor],
    recorder: _Recorder,
) -> None:
    """As `loss(module(inputs)).backward(); optimizer.step(); optimizer.zero_grad()`."""

    def forward() -> Any:
        if isinstance(inputs, dict):
            return twin(**inputs)
        return twin(*inputs) if isinstance(inputs, tuple | list) else twin(inputs)

    recorder.begin("forward")
    if stepper is None:
        forward()
        return
    total = loss(forward())
    recorder.begin("backward")
    total.backward()  # type: ignore[no-untyped-call]
    del recorder.scopes[1:]  # a recomputed forward pass stops midway
    recorder.begin("optimizer")
    stepper.step()
    for name, parameter in twin.named_parameters():
        if parameter.grad is not None:
            recorder.see(parameter.grad, f"{name}.grad", "gradients")
        for key, state in stepper.state.get(parameter, {}).items():
            if torch.is_tensor(state):
                recorder.see(state, f"{name}.{key}", "optimizer")
    stepper.zero_grad()


def _default_loss(output: Any) -> torch.Tensor:
    """The output's own loss if it has one, and otherwise the sum of its first tensor."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    for leaf in (own, *tree_leaves(_plain(output))):
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
            return leaf.sum() if leaf.ndim else leaf
    raise InputError("The module returns no tensor with a gradient. Pass loss=, or drop optimizer.")


@contextmanager
def _explained(recorder: _Recorder) -> Iterator[None]:
    logger = logging.getLogger(fake_tensor.__name__)  # it prints a traceback for each bad shape
    was_disabled, logger.disabled = logger.disabled, True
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
