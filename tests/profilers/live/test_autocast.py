import runpy
import warnings

import pytest

import roofcast

torch = pytest.importorskip("torch")
nn = torch.nn
F = nn.functional
BF16 = torch.bfloat16


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 64), nn.GELU())

    def forward(self, x):
        return self.function(self.layers, x)


def traced(function=lambda layers, x: layers(x), **options):
    options = {"optimizer": "sgd", "gpu": "l4"} | options
    return roofcast.memory(Calls(function), torch.ones(4096, 64), **options)


def made_before(*arguments, **keywords):
    with warnings.catch_warnings(action="ignore"):  # that there is no GPU
        return torch.autocast(*arguments, **keywords)


def output_types(x):
    """Of operators under each policy, under only the CPU's, under none, and inside composites."""
    half, index = x.to(BF16), x.long() * 0
    outputs = [
        *(x @ x, F.linear(x, half), torch.einsum("ij,jk", x, x), torch.addmm(x, x, x)),
        F.conv1d(x.unsqueeze(0), x.unsqueeze(2)),
        *(half.softmax(0), half.softmax(0, BF16), half.log_softmax(0), half.sum(), index.sum()),
        *(half.cumsum(0), half.norm(), half.exp(), half**2, half.rsqrt(), F.softplus(half)),
        *(F.layer_norm(half, [4]), F.mse_loss(half, half), F.cross_entropy(half, index.sum(0))),
        *(torch.addcmul(half, half, x), torch.addcmul(half, half, half), x.double() @ x.double()),
        *(
            half.trace(),
            F.pad(half.unsqueeze(0), (1, 1), "reflect"),
            F.gelu(half),
            half + x,
            half.mean(),
        ),
    ]
    return [output.dtype for output in outputs]


def test_operators_get_the_types_that_cudas_own_kernels_give(monkeypatch):
    seen = []
    traced(lambda _, x: seen.extend(output_types(x[:4, :4])), optimizer=None, dtype="bf16")
    # A forward pass on fake CUDA tensors needs no GPU, and runs PyTorch's own policy.
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    with torch._subclasses.FakeTensorMode(), torch.autocast("cuda", BF16):
        assert seen == output_types(torch.ones(4, 4, device="cuda"))
    with torch.autocast("cpu", BF16):
        assert seen != output_types(torch.ones(4, 4))


@pytest.mark.filterwarnings("error")
def test_every_way_to_ask_for_autocast_gives_the_same_peak():
    def inside(layers, x):
        with torch.autocast("cuda", dtype=BF16):
            return layers(x)

    def by_device(layers, x):
        with torch.autocast(x.device.type, dtype=BF16):
            return layers(x)

    @made_before("cuda", BF16)
    def decorated(layers, x):
        return layers(x)

    options = {"loss": lambda y: y.mean()}
    with made_before("cuda", BF16):
        around = traced(**options)
        off = traced(dtype="fp32", **options)
    answers = [traced(each, **options) for each in (inside, by_device, decorated)]
    answers += [around, traced(dtype=torch.float16, **options)]
    peaks = [answer.peak_tensor_bytes for answer in answers]
    assert peaks == pytest.approx([peaks[0]] * 5, rel=0.01)
    assert peaks[0] < 0.8 * off.peak_tensor_bytes
    assert off.peak_tensor_bytes == traced(**options).peak_tensor_bytes
    assert answers[0].warnings == [] and "taken to be enabled" in around.warnings[0]


@pytest.mark.parametrize("cache_enabled", [True, False])
def test_a_reused_weight_is_cast_as_often_as_by_pytorchs_own_cache(cache_enabled):
    def peak(device):
        def forward(layers, x):
            with torch.autocast(device, BF16, cache_enabled=cache_enabled):
                return nn.Sequential(*[layers[0]] * 8)(x[:8])

        return traced(forward, gpu=None).peak_tensor_bytes

    assert peak("cuda") == pytest.approx(peak("cpu"), abs=64 * 2)  # a bias


def test_a_disabled_region_computes_in_fp32():
    seen = []

    @made_before("cuda", enabled=False)
    def decorated(x):
        return x @ x.T

    def forward(layers, x):
        seen.append(decorated(x).dtype)
        for device in ("cuda", x.device.type):
            with torch.autocast(device, enabled=False):
                seen.append(layers(x).dtype)
        seen.append(layers(x).dtype)

    traced(forward, optimizer=None, dtype="bf16")
    assert seen == [torch.float32] * 3 + [BF16]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputed_pass_is_cast_like_the_first(is_reentrant):
    seen = []

    def forward(layers, x):
        def segment(x):
            seen.append((x @ x.T).softmax(0).dtype)
            seen.append((x @ x.T).dtype)
            return layers(x)

        return torch.utils.checkpoint.checkpoint(segment, layers(x), use_reentrant=is_reentrant)

    traced(forward, dtype="bf16")
    assert seen == [torch.float32, BF16] * 4


def test_a_failed_trace_leaves_torch_as_it_was():
    def state():
        devices = [
            (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")
        ]
        keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        kernels = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastIPU")
        return devices, list(map(repr, keys)), kernels, dict(vars(torch.autocast))

    before = state()
    with pytest.raises(roofcast.InputError, match="could not be traced"):
        traced(lambda layers, x: layers(x.T), dtype="fp16")
    assert state() == before


def test_the_reported_script_gets_the_cpus_peak_under_cudas_autocast(shared, capsys):
    runpy.run_path(str(shared / "faults/inputs/traced.py"))
    assert capsys.readouterr().out.splitlines() == ["None 340 []", "cpu 232 []", "cuda 232 []"]


def test_a_scaler_in_the_loss_is_left_as_it_was():
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    model, inputs = torch.nn.Linear(8, 8), torch.ones(2, 8)
    roofcast.memory(model, inputs, optimizer="sgd", loss=lambda out: scaler.scale(out.sum()))
    assert scaler.scale(torch.ones(())).item() == 4
