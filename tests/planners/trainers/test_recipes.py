"""torchtune, TorchTitan, verl and Megatron, against options written by hand from their sources."""

import shlex

import pytest
import yaml
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import roofcast
from roofcast.models.base.errors import InputError
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.planners.engines.syntax import flattened
from roofcast.planners.trainers.reading.files import parse_settings
from roofcast.planners.trainers.reading.jobs import read_job

TUNE = "--framework torchtune --recompute full --context 2048"
ADAPTERS = "--lora-rank 8 --lora-targets q+v+o+gate+up+down --master-weights none"
TITAN = "--framework torchtitan --train full --zero 3 --no-compile"
VERL = (
    "qwen3-4b --framework verl --objective grpo --zero 3 --recompute full --no-fused-optimizer "
    "--rollout colocate --rollout-sleep --rollout-tp 2"
)
BY_HAND = [
    (
        "torchtune/llama3.1-70b-full.yaml --gpus 8",
        f"llama-3.1-70b {TUNE} --train full --dp 8 --zero 3 --batch 2 --loss chunked "
        "--offload optimizer+gradients+weights --no-fused-optimizer",
    ),
    (
        "torchtune/llama3.1-8b-lora-dpo.yaml --gpus 2",
        f"llama-3.1-8b {TUNE} {ADAPTERS} --train lora --objective dpo --dp 2 --zero 3 --batch 4 "
        "--global-batch 64 --context 1024",
    ),
    (
        "torchtune/llama3.1-8b-qlora-single-device.yaml",
        f"llama-3.1-8b {TUNE} {ADAPTERS} --train qlora --batch 2 --global-batch 16 --loss chunked",
    ),
    (
        "torchtune/qwen2.5-7b-full-single-device.yaml",
        f"qwen2.5-7b {TUNE} --train full --batch 2 --loss chunked --optimizer paged_adamw "
        "--optimizer-state fp32 --optimizer-in-backward",
    ),
    (
        "torchtitan/llama3_8b.toml --gpus 64",
        f"llama-3.1-8b {TITAN} --dp 64 --context 8192 --recompute selective",
    ),
    (
        "torchtitan/llama3_70b.toml --gpus 64",
        f"llama-3.1-70b {TITAN} --dp 8 --tp 8 --batch 8 --context 8192 --recompute full",
    ),
    (
        "torchtitan/deepseek_v3_16b.toml --gpus 8",
        f"deepseek-v2-lite {TITAN} --dp 8 --ep 8 --batch 4 --context 4096 --loss fused "
        "--recompute selective",
    ),
    (
        "verl/_generated_ppo_trainer.yaml qwen3-4b",
        f"{VERL} --train full --weight-dtype fp32 --dp 8 --context 1024 --completion-tokens 512 "
        "--global-batch 256 --rollout-batch 1024 --num-generations 1 --reference none "
        "--rollout-memory-fraction 0.5 --rollout-max-num-seqs 256 --remove-padding",
    ),
    (
        "verl/gsm8k_multiturn_grpo.yaml qwen3-4b",
        f"{VERL} --train full --weight-dtype fp32 --dp 8 --context 2048 --completion-tokens 1024 "
        "--global-batch 256 --num-generations 1 --reference none --rollout-engine sglang "
        "--rollout-memory-fraction 0.5 --rollout-max-num-seqs 256 --remove-padding",
    ),
    (
        "verl/user-grpo-lora.yaml qwen3-4b",
        f"{VERL} --train lora --lora-rank 16 --dp 2 --batch 2 --global-batch 32 --context 5632 "
        "--completion-tokens 4096 --num-generations 4 --reference base --no-rollout-cuda-graphs "
        "--rollout-memory-fraction 0.75 --rollout-max-num-seqs 32 "
        "--rollout-offload optimizer+weights",
    ),
]


@pytest.mark.parametrize(("sample", "options"), BY_HAND, ids=[s.split()[0] for s, _ in BY_HAND])
def test_a_sample_gives_the_answer_of_its_options(run, shared, sample, options):
    read = run(f"memory --gpu b200 --json --config {shared}/samples/trainers/{sample}").json
    typed = run(f"memory --gpu b200 --json {options}").json
    for key in ("at_peak", "peak_bytes", "host_bytes", "verdict"):
        assert read[key] == typed[key]


@pytest.fixture
def read(tmp_path):
    def job(name, text, *others, **given):
        (tmp_path / name).write_text(text)
        return read_job([tmp_path / each for each in (*others, name)], given)

    return job


def holds(job, **wanted):
    assert {key: job.options.get(key) for key in wanted} == wanted


RECIPE = """\
length: 3072
model:
  _component_: torchtune.models.qwen2_5.lora_qwen2_5_1_5b_instruct
  lora_attn_modules: [q_proj, v_proj]
tokenizer: {max_seq_len: '${length}'}
optimizer: {_component_: torch.optim.AdamW, fused: true}
batch_size: 4
gradient_accumulation_steps: 2
quantizer: {_component_: some.Quantizer}
"""


def test_torchtune_has_its_builders_defaults(read):
    job = read("a.yaml", RECIPE)
    holds(job, model="Qwen/Qwen2.5-1.5B", method="lora", lora_rank=8, lora_targets="q+v")
    holds(job, seq_len=3072, recompute="none", zero=3)
    assert job.unmodelled == ["quantizer._component_"]


def test_tune_run_overrides_the_config_that_it_names(read, tmp_path):
    (tmp_path / "a.yaml").write_text(RECIPE)
    job = read(
        "run.sh",
        "tune run --nnodes 2 --nproc_per_node 4 lora_finetune_distributed --config a.yaml \\\n"
        "  length=512 model.use_dora=True optimizer=torchao.optim.AdamW8bit ~quantizer \\\n"
        "  data_parallel_replicate_dim=2 model.lora_attn_modules=[k_proj]",
    )
    holds(job, gpus=8, shard_group=4, seq_len=512, method="dora", optimizer="adamw8bit")
    assert (job.options["lora_targets"], job.unmodelled) == ("k", [])


@pytest.mark.parametrize(
    "value", ["${oc.env:BATCH}", "${eval:'2*2'}", "${batch_size}", "-3", "1.5"]
)
def test_a_size_that_is_no_number_is_refused_and_never_looked_up(read, monkeypatch, value):
    monkeypatch.setenv("BATCH", "4")
    text = RECIPE.replace("batch_size: 4", f'batch_size: "{value}"')
    with pytest.raises(InputError, match=r"batch_size is not a positive .* --micro-batch"):
        read("a.yaml", text)
    holds(read("a.yaml", text, micro_batch=2), micro_batch=2)


TOML = '[job]\n[model]\nname = "llama3"\nflavor = "8B"\n'


def test_torchtitan_has_its_own_defaults(read):
    job = read("a.toml", TOML)
    holds(job, micro_batch=8, seq_len=2048, micro_batches=1, compile=False, zero=3)
    assert job.unmodelled == ["activation_checkpoint.selective_ac_option"]  # every second layer


@pytest.mark.parametrize(
    "keys",
    [
        "[training]\nbatch_size = 2\ncompile = true\ntensor_parallel_degree = 2\n"
        "data_parallel_shard_degree = 4\n[float8]\nenable_float8_linear = true",
        'converters = ["float8"]\n[training]\nlocal_batch_size = 2\ncompile = true\n'
        "[parallelism]\ntensor_parallel_degree = 2\ndata_parallel_shard_degree = 4",
        'converters = ["quantize.linear.float8"]\n[training]\nlocal_batch_size = 2\n[compile]\n'
        "enable = true\n[parallelism]\ntensor_parallel_degree = 2\ndata_parallel_shard_degree = 4",
    ],
)
def test_each_release_of_torchtitan_gives_the_same_job(read, keys):
    job = read("a.toml", TOML + keys)
    holds(job, micro_batch=2, compile=True, tp=2, gpus=8, dtype="fp8", fp8_recipe="tensorwise")


def test_torchtitans_pipeline_cuts_a_ranks_batch_and_counts_the_ends_as_layers(read):
    keys = "[parallelism]\npipeline_parallel_degree = 2\n"
    job = read("a.toml", TOML + keys + 'pipeline_parallel_schedule = "Interleaved1F1B"', gpus=8)
    holds(job, micro_batch=1, micro_batches=8, zero=2, virtual_stages=2, stage_layers=[8, 9, 8, 7])
    holds(read("a.toml", TOML + keys, gpus=2), dtype="fp32")  # Only FSDP casts the weights.


def test_torchtitans_command_overrides_its_file(read, tmp_path):
    (tmp_path / "a.toml").write_text(TOML + "[compile]\nenable = true")
    script = "NGPU=4 CONFIG_FILE=./a.toml ./run_train.sh --training.seq-len 512 --compile.no-enable"
    holds(read("run.sh", script), gpus=4, seq_len=512, compile=False)


COMMAND = """\
prompt=1024
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
    actor_rollout_ref.model.path=Qwen/Qwen3-4B data.max_prompt_length=$prompt \\
    data.max_response_length=$((prompt * 3)) data.train_batch_size=128 \\
    actor_rollout_ref.actor.ppo_mini_batch_size=32 actor_rollout_ref.rollout.n=5 \\
    actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.use_dynamic_bsz=True \\
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu=25000 trainer.nnodes=${NODES:-2} "$@"
"""


def test_verls_batches_count_prompts_and_tokens(read):
    job = read("run.sh", COMMAND)
    holds(job, seq_len=4096, completion_tokens=3072, rollout_batch=640, global_batch=160)
    holds(job, micro_batch=6, gpus=16, reference="offloaded", weight_dtype="fp32")
    assert job.unmodelled == []


def test_verls_critic_is_said_to_be_missing(read):
    job = read("run.sh", COMMAND.replace("algorithm.adv_estimator=grpo", ""))
    assert job.unmodelled == ["critic"] and "PPO" in job.notes[-1]


def test_verl_offloads_during_the_update_only_under_fsdp2(read):
    keys = "actor_rollout_ref:\n  actor: {strategy: %s, fsdp_config: {offload_policy: true}}"
    holds(read("a.yaml", keys % "fsdp"), offload="none")
    holds(read("a.yaml", keys % "fsdp2"), offload="optimizer+gradients+weights")


def test_an_overlay_starts_from_the_files_in_its_defaults(read, tmp_path):
    (tmp_path / "base.yaml").write_text("data: {max_prompt_length: 100, max_response_length: 7}")
    overlay = (
        "defaults: [ppo_megatron_trainer, base, _self_]\n"
        "data:\n  max_response_length: ${.max_prompt_length}\n"
        "actor_rollout_ref:\n  actor: {megatron: {tensor_model_parallel_size: 4}}\n"
        "  rollout:\n    n: ${oc.select:nowhere,3}"
    )
    job = read("a.yaml", overlay)
    holds(job, seq_len=200, framework="megatron", tp=4, zero=1, num_generations=3)


def script(flags):
    return (
        "#!/bin/bash\nGPUS=8\nARGS=(\n  --seq-length 4096 --micro-batch-size 1 --bf16\n"
        f"  {flags}\n)\nif [ ! -f pretrain_gpt.py ]; then exit 1; fi\n"
        'torchrun --nproc_per_node $GPUS --nnodes 4 pretrain_gpt.py "${ARGS[@]}" --lr 1e-4\n'
    )


GATED = "--swiglu --disable-bias-linear --untie-embeddings-and-output-weights"
LAYERS = "--num-layers 32 --hidden-size 4096 --num-attention-heads 32"
GROUPED = f"{GATED} {LAYERS} --ffn-hidden-size 14336 --group-query-attention --num-query-groups 8"


@pytest.mark.parametrize(
    ("flags", "parameters"),  # as published
    [
        ("--num-layers 96 --hidden-size 12288 --num-attention-heads 96 --merge-file m "
         "--max-position-embeddings 2048", 174.6e9),
        (f"{GROUPED} --vocab-size 128256", 8.03e9),
        (f"{GROUPED} --num-experts 8 --tokenizer-type Llama2Tokenizer", 46.7e9),
        (f"{GATED} --num-layers 61 --hidden-size 7168 --num-attention-heads 128 "
         "--ffn-hidden-size 18432 --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 "
         "--num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048 "
         "--moe-shared-expert-intermediate-size 2048 --moe-layer-freq '([0]*3+[1]*58)'", 671e9),
    ],
)  # fmt: skip
def test_megatrons_flags_give_the_model(read, flags, parameters):
    model = load_model(read("run.sh", script(flags)).options["model"])
    assert model.parameters == pytest.approx(parameters, rel=1e-3)


def test_a_list_of_layers_is_never_run(read, tmp_path):
    code = shlex.quote(f"[1]*32 if open('{tmp_path}/ran', 'w') else 0")
    with pytest.raises(InputError, match="--moe-layer-freq"):
        read("run.sh", script(f"{GROUPED} --num-experts 8 --moe-layer-freq {code}"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("", {"gpus": 32, "micro_batches": 1, "zero": 0, "grad_dtype": "fp32", "dropout": True}),
        ("--num-layers-per-virtual-pipeline-stage 2", {"virtual_stages": 4}),
        ("--decoder-last-pipeline-num-layers 5", {"stage_layers": [9, 9, 9, 5]}),
        ("--recompute-activations", {"recompute": "selective"}),
        ("--recompute-granularity full --recompute-method block --recompute-num-layers 8",
         {"recompute": "full"}),
        ("--use-distributed-optimizer --num-distributed-optimizer-instances 2", {"shard_group": 4}),
    ],
)  # fmt: skip
def test_the_flags_that_people_write_for_megatron(read, flags, wanted):
    job = read("run.sh", script(f"{GROUPED} --pipeline-model-parallel-size 4 {flags}"))
    holds(job, **wanted)
    assert job.unmodelled == []


def test_a_megatron_flag_that_is_not_modelled_is_named(read):
    job = read("run.sh", script(f"{GROUPED} --fp8-param-gather --wandb-project x --seed 1"))
    assert job.unmodelled == ["--fp8-param-gather"]


def test_flags_that_only_running_would_tell_are_left_out_and_a_size_is_asked_for(read):
    job = read("run.sh", script(f"$MORE {GROUPED} $OTHERS"))
    assert job.options["dtype"] == "bf16" and "Only running" in job.notes[0]
    with pytest.raises(InputError, match="give --tp"):
        read("run.sh", script(f"{GROUPED} --tensor-model-parallel-size $TP"))


@settings(max_examples=12)
@given(
    model=st.sampled_from(["llama-3.1-8b", "qwen3-30b-a3b"]),
    options=st.fixed_dictionaries(
        {
            "tp": st.sampled_from([1, 2]),
            "pp": st.sampled_from([1, 2, 4]),
            "cp": st.sampled_from([1, 2]),
            "micro_batch": st.sampled_from([1, 2]),
            "zero": st.sampled_from([1, 3]),
            "recompute": st.sampled_from(["none", "selective", "full"]),
            "dtype": st.sampled_from(["bf16", "fp16", "fp8"]),
            "loss": st.sampled_from(["plain", "fused"]),
        },
        optional={"grad_dtype": st.just("fp32"), "optimizer_state": st.just("bf16")},
    ),
)
def test_the_printed_megatron_command_gives_back_the_job(tmp_path_factory, model, options):
    where = {"gpu": "h200", "gpus": 32, "top": 1}
    job = {"framework": "megatron", "seq_len": 2048, "global_batch": 64, "virtual_stages": 1}
    try:
        [printed] = roofcast.train(model, **where, **job, **options).options or reject()
    except InputError:
        reject()
    path = tmp_path_factory.mktemp("printed") / "flags.txt"
    path.write_text(printed.settings)
    plan = roofcast.train(model, config=path, **where)
    [again] = plan.options
    assert (again.settings, again.peak_bytes) == (printed.settings, printed.peak_bytes)
    assert again.step_s == pytest.approx(printed.step_s)
    assert (plan.config.unmodelled, again.diff, again.note) == ([], None, None)


@pytest.mark.parametrize(("name", "gpus"), [("deepseek_v3_16b", 8), ("llama3_70b", 16)])
def test_with_no_count_a_job_is_answered_for_the_fewest_gpus_that_run_it(shared, name, gpus):
    """Eight ranks share the experts, and mixed precision under TP 8 needs two to shard over."""
    path = shared / f"samples/trainers/torchtitan/{name}.toml"
    answer = roofcast.memory(config=path)
    assert (answer.config.read["gpus"], answer.config.read["dtype"]) == (gpus, "bf16")
    assert answer.at_peak == roofcast.memory(config=path, gpus=gpus).at_peak


@pytest.mark.parametrize(
    "ending",
    ["", 'a: "two\nlines: here"\n', "a: {\nb: 1,\nc: 2}\n", "data: 1\n", "a: &x 1\nb: *x\n"],
)
def test_a_large_file_parses_in_blocks_as_it_does_whole(shared, ending):
    for path in (shared / "samples/trainers/verl").iterdir():
        text = f"{path.read_text()}\n{ending}"
        assert parse_settings(text, path.name) == flattened(yaml.safe_load(text))
