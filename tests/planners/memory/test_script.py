import os
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

import roofcast

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
GIB = 2**30
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
TINY = LLAMA_8B | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 256,
}
JOB = {"gpu": "h100", "seq_len": 1024}
BY_HAND = JOB | {"framework": "transformers", "optimizer": "adamw_torch_fused", "batch": 2}


@pytest.fixture
def arguments(tmp_path):
    usual = {"per_device_train_batch_size": 2, "bf16": True, "use_cpu": True, "report_to": []}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "max_steps": 2}
    return lambda **own: transformers.TrainingArguments(str(tmp_path), **usual | quiet | own)


def llama(sizes=LLAMA_8B, dtype=torch.bfloat16, device="meta", **config):
    with torch.device(device):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **config)).to(dtype)


def peak(*objects, **options):
    return roofcast.memory(*objects, **options).peak_bytes


def test_each_way_to_give_a_job_has_the_answer_of_its_options(arguments):
    args = arguments(gradient_accumulation_steps=4, activation_checkpointing=True)
    lora = peft.LoraConfig(r=32, target_modules=["q_proj", "up_proj"])
    by_hand = {"train": "lora", "lora_rank": 32, "lora_targets": "q+up", "recompute": "full"}
    expected = peak("llama-3.1-8b", global_batch=8, **BY_HAND, **by_hand)
    model = llama()
    assert peak(model, args, lora, **JOB) == expected
    assert peak(model, args=args, peft_config=lora, **JOB) == expected
    assert peak(model.config, args, lora, **JOB) == expected
    assert peak("llama-3.1-8b", args, lora, **JOB) == expected
    assert (
        roofcast.require_fit(peft.get_peft_model(model, lora), args, **JOB).peak_bytes == expected
    )


def test_the_live_model_decides_what_its_arguments_leave_open(arguments):
    model = llama(dtype=torch.float32, attn_implementation="eager")
    model.activation_checkpointing_enable()
    model.model.layers[:16].requires_grad_(False)
    answer = roofcast.memory(model, arguments(), **JOB)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert answer.weights_bytes == 4 * model.num_parameters()
    assert answer.optimizer_bytes == pytest.approx(8 * trained, rel=1e-6)
    assert {"attention": "eager", "recompute": "full"}.items() <= answer.config.read.items()


def test_a_quantised_model_is_trained_through_adapters(arguments):
    scheme = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    model = llama(quantization_config=scheme | {"bnb_4bit_use_double_quant": True})
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    expected = peak("llama-3.1-8b", train="qlora", **BY_HAND)
    assert peak(model, arguments(), lora, **JOB) == pytest.approx(expected, rel=0.001)
    with pytest.raises(roofcast.InputError, match="Pass its peft_config"):
        peak(model, arguments(), **JOB)


def test_advice_is_in_the_names_of_the_arguments_and_fits_when_taken(arguments):
    def job(**changed):
        args = arguments(**{"per_device_train_batch_size": 12} | changed)
        return "llama-3.1-8b", args, peft.LoraConfig()

    with pytest.raises(roofcast.DoesNotFitError, match="activation_checkpointing=True") as raised:
        roofcast.require_fit(*job(), **JOB)
    assert "--" not in str(raised.value)
    changes = roofcast.memory(*job(), **JOB).changes
    settings = [each for each in changes if each.options.keys() <= {"batch", "recompute"}]
    assert len(settings) == 2
    for change in settings:
        _, taken, _ = changed = job(**eval(f"dict({change.text})"))
        assert roofcast.require_fit(*changed, **JOB).peak_bytes == change.peak_bytes
        assert taken.per_device_train_batch_size * taken.gradient_accumulation_steps == 12


def test_a_model_loaded_in_fp32_is_told_to_load_in_bf16(arguments):
    with pytest.raises(roofcast.DoesNotFitError, match=r"from_pretrained\(dtype='bfloat16'\)"):
        model = llama(dtype=torch.float32)
        roofcast.require_fit(model, arguments(), peft.LoraConfig(), gpu="l4", seq_len=128)


def test_a_setting_that_is_not_modelled_is_named(arguments):
    with pytest.warns(UserWarning, match="not modelled: peft.peft_type"):
        roofcast.require_fit("llama-3.1-8b", arguments(), peft.IA3Config(), **JOB)


def test_an_assumed_length_is_said(arguments):
    with pytest.warns(UserWarning, match="taken as 2,048. Pass seq_len="):
        roofcast.require_fit(llama(TINY), arguments(), gpu="l4")


def test_padding_that_would_not_fit_is_said_unless_the_kernel_takes_no_mask(arguments):
    args, job = arguments(activation_checkpointing=True), {"gpu": "h100", "loss": "fused_linear"}
    model, lora = llama(), peft.LoraConfig()
    job["seq_len"] = roofcast.memory(model, args, lora, seq_len=8, **job).max_context
    with pytest.warns(UserWarning, match="Whether the batches hold padding"):
        roofcast.require_fit(model, args, lora, **job)
    assert roofcast.memory(model, args, lora, padded=True, **job).verdict == "tight"
    model.config._attn_implementation = "flex_attention"
    assert "padding" not in str(roofcast.memory(model, args, lora, **job).warnings)


def test_arguments_with_no_limit_on_the_length_say_that_it_is_assumed(arguments):
    args = arguments()
    args.max_length = None
    args.to_dict = lambda own=args.to_dict: own() | {"packing": False, "max_length": None}
    with pytest.warns(UserWarning, match="not known, so it is taken as 2,048"):
        assert not roofcast.require_fit(llama(TINY), args, gpu="l4").config.unmodelled


def test_the_cpus_kernels_are_counted_unless_a_gpu_is_named(arguments):
    def tensor_bytes(args, **options):
        return roofcast.memory(llama(), args, lora, seq_len=64, **options).peak_tensor_bytes

    lora = peft.LoraConfig(lora_dropout=0.1)
    on_cpu = tensor_bytes(arguments(), gpu="h100", use_cpu=True)
    assert tensor_bytes(arguments()) == on_cpu > tensor_bytes(arguments(), gpu="h100")
    assert "pass use_cpu=True" in str(roofcast.memory(llama(), arguments(), **JOB).warnings)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "modules"),
    [
        ("gpt2", None),
        ("phi", None),
        ("phi3", "all-linear"),
        ("gpt_oss", "all-linear"),
        ("qwen3_moe", "all-linear"),
    ],
)
def test_adapters_are_those_that_peft_makes_before_and_after_it_wraps(
    arguments, model_type, modules
):
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    before = roofcast.memory(model, arguments(), peft.LoraConfig(target_modules=modules), **JOB)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=modules))
    after = roofcast.memory(wrapped, arguments(), **JOB)
    moments_bytes = pytest.approx(8 * wrapped.get_nb_trainable_parameters()[0], rel=0.01)
    assert (before.optimizer_bytes, after.optimizer_bytes) == (moments_bytes, moments_bytes)
    assert not after.config.unmodelled


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "llama"])
def test_a_config_has_the_attention_that_its_model_would_load_with(arguments, model_type):
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=2)
    before = roofcast.memory(config, arguments(), **JOB).config.read.get("attention")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert (before == "eager") == (model.config._attn_implementation == "eager")


def test_a_classifier_has_no_logits_of_the_vocabulary(arguments):
    with torch.device("meta"):
        model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**LLAMA_8B))
    assert "logits" not in roofcast.memory(model, arguments(), peft.LoraConfig(), **JOB).at_peak


@pytest.mark.parametrize("second", [transformers.TrainingArguments, {"bf16": True}, "args.yaml"])
def test_what_only_resembles_arguments_is_not_traced(second):
    with pytest.raises(roofcast.InputError, match=r"second argument is a .* Give TrainingArg"):
        roofcast.memory(llama(TINY), second)


def test_a_model_that_its_config_does_not_describe_is_refused_or_traced(arguments):
    model, ids = llama(TINY), torch.ones(2, 16, dtype=torch.long)
    model.extra = torch.nn.Linear(512, 512, device="meta")
    with pytest.raises(roofcast.InputError, match=r"config describes.*To trace"):
        roofcast.memory(model, arguments(), **JOB)
    answer = roofcast.memory(model, {"input_ids": ids, "labels": ids}, args=arguments(), gpu="l4")
    assert (answer.counted_by, answer.parameters) == ("traced", model.num_parameters())
    assert answer.at_peak["optimizer"] > 0


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"args": {"bf16": True}}, "args is a dict"),
        ({"peft_config": 8}, "peft_config is a"),
        ({"peft_config": peft.LoraConfig(), "engine": "vllm"}, "is for inference"),
    ],
)
def test_other_objects_are_refused(objects, message):
    with pytest.raises(roofcast.InputError, match=message):
        roofcast.memory("llama-3.1-8b", **objects)


def test_memory_that_the_model_already_holds_is_not_counted_twice(arguments, monkeypatch):
    model = llama()
    held_bytes, other_bytes = 2 * model.num_parameters(), 3 * GIB
    cuda = SimpleNamespace(
        memory_allocated=lambda _: held_bytes + other_bytes,
        memory_reserved=lambda _: held_bytes + other_bytes + GIB,
        mem_get_info=lambda _: (40 * GIB - held_bytes - other_bytes - GIB - GIB // 2, 40 * GIB),
        get_device_name=lambda _: "NVIDIA A100-SXM4-40GB",
    )
    monkeypatch.setattr("roofcast.profilers.live.loaded._cuda", lambda: cuda)
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True, raising=False)
    answer = roofcast.memory(model, arguments(), peft.LoraConfig(), seq_len=512)
    assert answer.capacity_bytes == pytest.approx(40 * GIB - other_bytes, abs=GIB / 2)


def examples(*lengths):
    return [{"input_ids": [1] * length, "labels": [1] * length} for length in lengths]


class Drawn(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        ids = [*torch.randint(256, [8 * index + 8]).tolist(), random.randrange(256)]
        return {"input_ids": ids, "labels": ids}


class Streamed(torch.utils.data.IterableDataset):
    starts = 0

    def __iter__(self):
        self.starts += 1
        return iter(examples(8, 8))


def train(args, data, *callbacks, model=None):
    transformers.set_seed(0)
    model = model or llama(TINY, torch.float32, "cpu")
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=list(callbacks))
    return trainer.train().training_loss


def test_the_callback_sizes_the_longest_example_and_leaves_the_run_as_it_was(arguments):
    args, callback = arguments(per_device_train_batch_size=1), roofcast.FitCallback(gpu="l4")
    assert train(args, Drawn(), callback) == train(args, Drawn())
    assert (callback.answer.context, callback.answer.verdict) == (33, "fits")
    assert callback.measured is None


@pytest.mark.parametrize(
    ("data", "is_padded"),
    [
        (examples(8, 8), False),
        (examples(8, 5), True),
        ([example | {"attention_mask": [1] * 7 + [0]} for example in examples(8, 8)], True),
    ],
)
def test_the_callback_sees_whether_batches_hold_padding(arguments, data, is_padded):
    callback, loader = roofcast.FitCallback(gpu="l4"), SimpleNamespace(dataset=data)
    callback.on_train_begin(arguments(), None, None, model=llama(TINY), train_dataloader=loader)
    assert callback.answer.config.read["padded"] is is_padded


def test_the_callback_stops_a_job_before_its_first_step(arguments):
    model = llama(TINY, torch.float32, "cpu")
    model.register_forward_pre_hook(lambda *_: pytest.fail("A step was started."))
    args = arguments(per_device_train_batch_size=512)
    with pytest.raises(roofcast.DoesNotFitError, match="per_device_train_batch_size="):
        train(args, examples(8, 30_000), roofcast.FitCallback(gpu="l4"), model=model)


def test_the_callback_neither_reads_a_stream_nor_stops_it_on_a_guess(arguments):
    data, callback = Streamed(), roofcast.FitCallback(gpu="l4", batch=20_000)
    with pytest.warns(UserWarning, match=r"(?s)Does not fit.*not known"):
        train(arguments(max_steps=1), data, callback)
    assert data.starts == 1


def test_the_callback_reports_the_measured_peak(arguments, monkeypatch, capsys):
    cuda = SimpleNamespace(
        max_memory_allocated=lambda: 2 * GIB, max_memory_reserved=lambda: 3 * GIB
    )
    monkeypatch.setattr("roofcast.profilers.live.loaded._cuda", lambda: cuda)
    args = arguments(use_cpu=False, bf16=False, dataloader_pin_memory=False)
    train(args, examples(8, 8), roofcast.FitCallback(gpu="l4"))
    assert "2.0 GiB allocated and 3.0 GiB reserved" in capsys.readouterr().out


def test_the_callback_checks_its_options_at_once_and_loads_no_framework():
    for options in ({"seqlen": 8}, {"seq_len": 0}, {"gpu": "h1000"}):
        with pytest.raises(roofcast.InputError):
            roofcast.FitCallback(**options)
    program = "import sys, roofcast; roofcast.FitCallback(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.gpu
@pytest.mark.skipif(not os.environ.get("ROOFCAST_TEST_GPU"), reason="needs a GPU")
def test_a_real_gpus_peak_is_the_predicted_one(arguments):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs bf16")
    sizes = LLAMA_8B | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
    model, callback = llama(sizes, device="cuda"), roofcast.FitCallback()
    torch.cuda.reset_peak_memory_stats()
    train(arguments(use_cpu=False), examples(*[1024] * 4), callback, model=model)
    predicted_bytes = callback.answer.peak_allocated_bytes
    assert callback.measured.allocated_bytes == pytest.approx(predicted_bytes, rel=0.1)
