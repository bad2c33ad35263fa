import itertools
import json

import pytest

import roofcast

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn


def mlp():
    layers = [
        nn.Linear(512, 2048),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(2048, 2048),
        nn.ReLU(),
        nn.Linear(2048, 10),
    ]
    return nn.Sequential(*layers), {"input": torch.randn(512, 512)}


def resnet():
    config = transformers.ResNetConfig(
        depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic"
    )
    inputs = {
        "pixel_values": torch.randn(16, 3, 128, 128),
        "labels": torch.zeros(16, dtype=torch.long),
    }
    return transformers.ResNetForImageClassification(config), inputs


def vit():
    config = transformers.ViTConfig(
        hidden_size=192, num_hidden_layers=4, num_attention_heads=3, intermediate_size=768
    )
    inputs = {
        "pixel_values": torch.randn(8, 3, 224, 224),
        "labels": torch.zeros(8, dtype=torch.long),
    }
    return transformers.ViTForImageClassification(config), inputs


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = (
            nn.Linear(base.in_features, 8, False),
            nn.Linear(8, base.out_features, False),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


DECODER = {
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 4000,
    "use_cache": False,
}


def decoder():
    tokens = torch.ones(4, 256, dtype=torch.long)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)), {
        "input_ids": tokens,
        "labels": tokens,
    }


def lora_decoder():
    module, inputs = decoder()
    for layer in module.requires_grad_(False).model.layers:
        layer.self_attn.q_proj, layer.self_attn.v_proj = (
            Lora(layer.self_attn.q_proj),
            Lora(layer.self_attn.v_proj),
        )
    return module, inputs


def real_peak_bytes(module, inputs, make_optimizer, passes=1):
    """What the CPU's own allocator reports over two real steps."""
    held = {
        t.data_ptr(): t.nbytes for t in (*module.parameters(), *module.buffers(), *inputs.values())
    }
    optimizer = make_optimizer([p for p in module.parameters() if p.requires_grad])

    def loss(output):
        return output.sum() if torch.is_tensor(output) else output.loss

    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in range(2):
            for _ in range(passes):
                loss(module(**inputs)).backward()
            optimizer.step()
            optimizer.zero_grad()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return sum(held.values()) + max(itertools.accumulate(changes))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("build", [mlp, resnet, vit, lora_decoder])
def test_the_traced_peak_is_the_real_one(build, optimizer):
    module, inputs = build()
    traced = roofcast.memory(module, inputs, optimizer=optimizer)
    real_bytes = real_peak_bytes(module, inputs, optimizer)
    assert traced.peak_tensor_bytes == pytest.approx(real_bytes, rel=0.02)
    assert traced.peak_tensor_bytes <= traced.peak_allocated_bytes <= traced.peak_reserved_bytes
    assert sum(tensor["size_bytes"] for tensor in traced.live_at_peak) == traced.peak_tensor_bytes


def test_accumulated_gradients_give_the_real_peak():
    module, inputs = mlp()
    inputs = {"input": torch.randn(768, 512)}

    def peak(**options):
        return roofcast.memory(module, inputs, optimizer="sgd", **options).peak_tensor_bytes

    real_bytes = real_peak_bytes(module, inputs, torch.optim.SGD, passes=3)
    assert peak(global_batch=3 * 768) == pytest.approx(real_bytes, rel=0.02)
    assert peak(global_batch=768) == peak(global_batch=4, batch=4) == peak() < 0.8 * real_bytes
    assert peak(global_batch=3) == peak(accumulation_steps=10**6) == peak(global_batch=3 * 768)
    with pytest.raises(roofcast.InputError, match="less than batch"):
        peak(global_batch=2, micro_batch=4)
    with pytest.raises(roofcast.InputError, match="needs an optimizer"):
        roofcast.memory(module, inputs, global_batch=4)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_the_analytic_estimate_agrees_with_a_trace(write, recompute):
    config = transformers.LlamaConfig(
        **DECODER
        | {
            "hidden_size": 2048,
            "intermediate_size": 5632,
            "num_hidden_layers": 12,
            "vocab_size": 32000,
        }
    )
    with torch.device("meta"):
        module, tokens = (
            transformers.LlamaForCausalLM(config).bfloat16(),
            torch.ones(16, 2048, dtype=torch.long),
        )
    if recompute == "full":
        module.gradient_checkpointing_enable()
    traced = roofcast.memory(
        module, {"input_ids": tokens, "labels": tokens}, optimizer="adamw", gpu="b200"
    )
    job = {
        "train": "full",
        "framework": "transformers",
        "batch": 16,
        "context": 2048,
        "recompute": recompute,
    }
    analytic = roofcast.memory(write("config.json", config.to_dict()), **job)
    assert analytic.peak_allocated_bytes == pytest.approx(traced.peak_allocated_bytes, rel=0.12)


def test_a_module_far_larger_than_this_machine_is_sized_and_left_alone():
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(2**18, 2**18, bias=False), nn.Linear(2**18, 4))
    optimizer = torch.optim.AdamW(module.parameters())
    answer = roofcast.memory(module, torch.ones(2, 2**18), optimizer=optimizer, gpu="h100")
    names = {tensor["name"] for tensor in answer.live_at_peak[:5]}
    assert {"0.weight", "0.weight.grad", "0.weight.exp_avg", "0.weight.exp_avg_sq"} < names
    assert answer.peak_tensor_bytes == pytest.approx(5 * 4 * 2**36, rel=0.001)
    assert (answer.verdict, answer.peak_phase) == ("does not fit", "optimizer")
    assert module[0].weight.is_meta and module[0].weight.grad is None and not optimizer.state
    assert json.dumps(answer.to_dict())


def test_inference_keeps_only_what_the_next_layer_needs():
    module = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(10)))
    assert roofcast.memory(module, torch.ones(1000, 100)).peak_tensor_bytes == 4 * (
        10 * 100**2 + 3 * 100_000
    )


class Picky(nn.Linear):
    def forward(self, x):
        return super().forward(x[x.sum(-1) > 0])


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Picky(4, 4), "depend on its data in '0'.*worst-case shapes"),
        (nn.Linear(5, 4), "could not be traced in '0'"),
    ],
)
def test_a_module_that_cannot_be_traced_is_explained(module, message, capfd):
    with pytest.raises(roofcast.InputError, match=message):
        roofcast.memory(nn.Sequential(module), torch.ones(3, 4), optimizer="sgd")
    assert capfd.readouterr().err == ""


def test_attention_dropout_inside_an_encoder_layer_stores_no_scores():
    def peak(dropout):
        layer = nn.TransformerEncoderLayer(64, 8, 64, batch_first=True)
        layer.self_attn.dropout = dropout
        inputs = torch.ones(2, 512, 64)
        return roofcast.memory(layer, inputs, optimizer="sgd", gpu="l4").peak_tensor_bytes

    assert peak(0.1) == peak(0.0) < 2 * 8 * 512 * 512 * 4


def test_an_optimizer_that_reads_norms_is_traced():
    answer = roofcast.memory(nn.Linear(64, 32, bias=False), torch.ones(64), optimizer="adafactor")
    assert answer.at_peak["optimizer"] == 4 * (64 + 32 + 1)


def test_closures_over_the_users_parameters_leave_them_alone():
    module, inputs = nn.Linear(64, 64), torch.ones(2, 64)
    plain = roofcast.memory(module, inputs, optimizer="adamw")
    inner = module.forward
    module.forward = lambda x: inner(x)
    wrapped = roofcast.memory(module, inputs, optimizer="adamw")
    roofcast.memory(module, inputs, optimizer="sgd", loss=lambda y: y.sum() + module.weight.norm())
    assert module.weight.grad is None
    assert wrapped.peak_tensor_bytes == plain.peak_tensor_bytes


def test_a_recurrent_module_warns_of_its_workspace():
    answer = roofcast.memory(nn.LSTM(8, 8), torch.ones(3, 2, 8), optimizer="sgd")
    assert "workspace" in answer.warnings[0]
