import itertools
from dataclasses import replace

import numpy as np
import pytest

from roofcast.estimators.training.memory import StageMemory
from roofcast.estimators.training.step_builder import StepPlanner
from roofcast.estimators.training.step_plan import Chunk, Stage, StepPlan, Unit
from roofcast.estimators.training.step_power import step_power_w
from roofcast.estimators.training.tasks import RankGroup, TaskPricer, amount
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.checkpoints.hf_reader import read_config
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration
from roofcast.models.training.cluster import Cluster
from roofcast.models.training.job import Training
from roofcast.models.training.passes import sequence_flops, unit_passes
from roofcast.sim.training.placement import data_parallel_groups
from roofcast.sim.training.ranks import run_step, simulate_step
from roofcast.sim.training.schedules import actions

FORWARD, BACKWARD, GATHER, REDUCE = 1, 2, 3, 4


def bare(stages, passes, chunks=1, schedule="1f1b", layers=1, **options):
    """Tasks 1 and 2 are a layer's passes, 3 and 4 its gather and reduction."""
    unit = Unit(FORWARD, BACKWARD, GATHER, REDUCE)
    stage = Stage((Chunk((unit,) * layers, 5, 6, 0),) * chunks, 0, 0, 0)
    job = Training(pp=stages, virtual_stages=chunks, schedule=schedule, **options)
    return StepPlan(job, {}, [stage] * stages, passes, None, [])


def durations(forward, backward, gather=0, reduce=0, layers=1):
    return np.array(
        [0, forward, backward, gather, reduce, layers * forward, layers * backward], float
    )


@pytest.mark.parametrize(
    ("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("1f1b", 2), ("1f1b", 5)]
)
def test_bubbles_equal_their_closed_forms(schedule, chunks):
    for stages, rounds in itertools.product((2, 3, 8), (1, 2, 5, 40)):
        passes = stages * rounds + (chunks == 1)
        outcome = simulate_step(bare(stages, passes, chunks, schedule), durations(1, 2) / chunks)
        assert outcome.step_s == pytest.approx(3 * (passes + (stages - 1) / chunks))
        bubbles = outcome.waited_s[:, 0] / (3 * passes)
        assert bubbles == pytest.approx([(stages - 1) / (chunks * passes)] * stages)


@pytest.mark.parametrize(("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("1f1b", 2)])
@pytest.mark.parametrize("micro_batches", [4, 16])
def test_a_stage_is_sized_for_the_most_passes_that_its_schedule_leaves_open(
    schedule, chunks, micro_batches
):
    model = load_model("llama-2-7b")
    job = Training(pp=4, virtual_stages=chunks, schedule=schedule, global_batch=micro_batches)
    job = replace(job, recompute="full", offload="activations", context=1)
    inputs_bytes = (8 - 2) * 2 * 4096  # of one token, in all but two of a stage's layers
    for stage in range(4):
        order = actions(job, stage, micro_batches)
        most = np.cumsum([-1 if action.is_backward else 1 for action in order]).max()
        sized_bytes = StageMemory(model, job, stage).offloaded["activations"]
        assert sized_bytes == most / chunks * inputs_bytes


@pytest.mark.parametrize(("reduce_s", "exposed_s"), [(1, 1), (2, 2), (5, 10 * 5 - 9 * 2)])
def test_gradient_buckets_hide_behind_the_backward_pass(reduce_s, exposed_s):
    times_s = durations(1, 2, reduce=reduce_s, layers=10)
    hidden, serial = (
        simulate_step(bare(1, 4, layers=10, framework=framework), times_s).step_s
        for framework in ("generic", "megatron-deepspeed")  # the second never overlaps
    )
    assert (hidden, serial) == (120 + exposed_s, 120 + 10 * reduce_s)


@pytest.mark.parametrize(("gather_s", "forward_s"), [(0.5, 10.5), (3, 31)])
def test_prefetching_leaves_one_gather_or_one_layer_exposed(gather_s, forward_s):
    plan = bare(1, 1, layers=10, zero=2)  # it gathers in the forward pass only
    assert simulate_step(plan, durations(1, 2, gather_s, layers=10)).step_s == forward_s + 20


@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 8, "zero": 3},
        {"dp": 2, "pp": 4, "zero": 1, "virtual_stages": 2, "framework": "megatron"},
        {"dp": 2, "pp": 3, "tp": 2, "framework": "nanotron"},
        {"offload": "optimizer:nvme+gradients+weights+activations", "recompute": "full"},
    ],
)
def test_a_step_carried_on_from_short_ones_is_the_whole_one(layout):
    job, calibration = Training(global_batch=480, **layout), load_calibration()
    planner, cluster = StepPlanner(load_model("llama-3.1-8b"), calibration), Cluster()
    (group,) = data_parallel_groups(
        planner, job, cluster, cluster.node_groups(load_device("a100"), job.gpus)
    )
    plan = planner.plan(job, group)
    times_s = plan.spent_s(calibration).sum(axis=1)
    short = simulate_step(plan, times_s)
    whole = run_step(plan, times_s, plan.micro_batches)
    assert short.step_s == pytest.approx(whole.step_s, rel=2e-3)
    assert whole.critical_path @ times_s == pytest.approx(whole.step_s)
    assert np.allclose(whole.computed @ times_s + whole.waited_s.sum(axis=1), whole.step_s)


@pytest.mark.parametrize(("copy_s", "step_s"), [(0.5, 96), (1, 96), (5, 96 + 30 * 4 + 30 * 3)])
def test_all_but_the_last_two_layers_swap_beside_their_neighbours(copy_s, step_s):
    job, cluster = Training(offload="activations"), Cluster()
    planner = StepPlanner(load_model("llama-3.1-8b"), load_calibration())
    (group,) = data_parallel_groups(
        planner, job, cluster, cluster.node_groups(load_device("a100"), 1)
    )
    plan = planner.plan(job, group)
    layer, times_s = plan.stages[0].chunks[0].units[1], np.zeros(len(plan.tasks))
    times_s[[layer.forward, layer.backward, layer.copy_activations]] = 1, 2, copy_s
    assert simulate_step(plan, times_s).step_s == step_s


def test_what_is_not_swapped_is_recomputed_but_for_attention():
    model = load_model("llama-2-7b")

    def flops(**options):
        passes = unit_passes(model, Training(context=65536, **options), model.stack[0])
        return sum(
            float(item.op.flops) * item.times for item in passes.backward if "op" in item._fields
        )

    products = 2 * 65536 * (4 * 4096**2 + 3 * 4096 * 11008)
    added = flops(offload="activations", swapped_share=0.25) - flops()
    assert added == pytest.approx(0.75 * products, rel=0.01)


def step_s(model="llama-3.1-8b", gpu="a100", cluster=None, **options):
    job, calibration, cluster = Training(**options), load_calibration(), cluster or Cluster()
    planner = StepPlanner(load_model(model), calibration)
    nodes = cluster.node_groups(load_device(gpu), job.gpus)
    plan = planner.plan(job, *data_parallel_groups(planner, job, cluster, nodes))
    return float(simulate_step(plan, plan.spent_s(calibration).sum(axis=1)).step_s)


@pytest.mark.parametrize("options", [{}, {"attention": "eager"}, {"cp": 2, "zero": 3}])
def test_a_pair_without_a_reference_takes_as_long_as_two_sequences(options):
    assert step_s(objective="dpo", reference="none", **options) == step_s(batch=2, **options)


def test_the_reference_adds_a_forward_pass_of_the_base_model():
    model = load_model("llama-3.1-8b")
    base = sequence_flops(model, Training())[0]
    for train in ("full", "lora"):
        forward, backward = sequence_flops(model, Training(train=train))
        pair = sequence_flops(model, Training(train=train, objective="dpo"))
        assert pair == pytest.approx((2 * (forward + base), 2 * backward))
    many = {"batch": 4, "global_batch": 64, "objective": "dpo", "compile": True}
    assert step_s(**many) / step_s(**many, reference="none") == pytest.approx(4 / 3, rel=0.04)


def test_a_sharded_reference_is_gathered_and_an_offloaded_one_is_copied():
    slow = {"cluster": Cluster(gpus_per_node=1, network_gb_s=0.1), "dp": 2, "objective": "dpo"}
    for zero, ratio in ((3, 4 / 3), (0, 1)):  # ZeRO 3 has two gathers and a reduction without it
        with_reference = step_s(**slow, zero=zero) / step_s(**slow, zero=zero, reference="none")
        assert with_reference == pytest.approx(ratio, rel=0.01)
    host = {"cluster": Cluster(host_bandwidth_gb_s=1), "objective": "dpo", "context": 128}
    assert 16 < step_s(**host, reference="offloaded") - step_s(**host) < 32  # 16 GB at under 1 GB/s


def test_grpo_computes_the_logits_of_the_completion_only():
    model, job = load_model("llama-3.1-8b"), Training(objective="grpo", reference="none")
    whole, part = (sequence_flops(model, replace(job, completion_tokens=n)) for n in (None, 512))
    assert whole[0] - part[0] == pytest.approx(2 * (2048 - 512) * 4096 * 128256)


@pytest.mark.parametrize("gpu", ["h100", "rtx-3090", "l4"])
def test_gemms_draw_the_rated_power_and_a_bubble_does_not(gpu):
    device, calibration = load_device(gpu), load_calibration()
    busy, half, idle = (
        step_power_w(np.array([0.9, 0, 0.1, 0]) * share, 0.7 * share, 1, calibration, device)
        for share in (1, 0.5, 0)
    )
    assert 0.9 < busy / device.tdp_w < 1.001
    assert idle < 0.4 * device.tdp_w
    assert half == pytest.approx((busy + idle) / 2)


def test_a_ring_across_nodes_uses_the_cards_of_its_members():
    (site,) = Cluster(network_gb_s=5).node_groups(load_device("h100"), 64)
    pricer = TaskPricer(site, load_calibration())
    for ranks, cards in ((RankGroup(64, 1), 8), (RankGroup(16, 4), 2), (RankGroup(8, 8), 1)):
        network_s = amount(pricer.collective("all_reduce", 1e9, ranks), "network")
        assert network_s == pytest.approx(2e9 * (1 - 1 / ranks.size) / (cards * 5e9))
    assert amount(pricer.collective("all_reduce", 1e9, RankGroup(8, 1)), "network") == 0


SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


@pytest.mark.parametrize(
    "config",
    [
        SHAPE | {"model_type": "llama"},
        SHAPE | {"model_type": "qwen3", "tie_word_embeddings": True},
        SHAPE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
        {
            "model_type": "gpt2",
            "n_embd": 64,
            "n_layer": 2,
            "n_head": 4,
            "n_positions": 32,
            "vocab_size": 128,
        },
    ],
    ids=lambda config: config["model_type"],
)
def test_flops_equal_torchs_count(config):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    module = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    tokens = torch.randint(128, (1, 32), generator=torch.Generator().manual_seed(0))
    with FlopCounterMode(display=False) as forward:
        loss = module(tokens, labels=tokens).loss
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    # Torch also counts the one small product that makes the table of rotations.
    rotations = sum(sum(n.values()) for name, n in forward.flop_counts.items() if "rotary" in name)
    counted = (forward.get_total_flops() - rotations, backward.get_total_flops())
    job, model = Training(context=32, attention="eager"), read_config(config, "small", "")
    assert sequence_flops(model, job) == counted
    assert sequence_flops(model, replace(job, tp=2, recompute="full")) == counted


def small_llama(layers, dtype="bfloat16"):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = SHAPE | {"model_type": "llama", "num_hidden_layers": layers, "use_cache": False}
    config |= {"intermediate_size": 224, "max_position_embeddings": 512}
    module = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), dtype=getattr(torch, dtype)
    )
    return module.train(), read_config(config, "small", "")


@pytest.mark.parametrize(("framework", "is_reentrant"), [("generic", False), ("megatron", True)])
def test_recomputation_repeats_the_gemms_that_torch_does(framework, is_reentrant):
    module, model = small_llama(2, "float32")
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    def backward_flops():
        tokens = torch.zeros(1, 32, dtype=int)
        loss = module(tokens, labels=tokens).loss
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    def planned_flops(recompute):
        job = Training(context=32, framework=framework, recompute=recompute)
        ops = unit_passes(model, job, model.stack[0]).backward
        return 2 * sum(op.op.flops * op.times for op in ops if op.kind == "product")

    plain = backward_flops()
    module.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    assert planned_flops("full") - planned_flops("none") == backward_flops() - plain


@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", "bf16"), ("float32", "fp32")])
def test_an_unfused_layer_launches_and_moves_about_what_transformers_does(dtype, stored):
    torch = pytest.importorskip("torch")
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Counter(TorchDispatchMode):
        launches = size_bytes = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if not op.is_view and "view" not in op.__name__:
                self.launches += 1
                if not op.__name__.startswith(("mm", "_scaled_dot")):
                    tensors = filter(torch.is_tensor, tree_leaves((args, out)))
                    sizes = (min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
                    self.size_bytes += sum(sizes)
            return out

    counted = []
    for layers in (1, 2):
        module, model = small_llama(layers, dtype)
        tokens = torch.zeros(1, 256, dtype=int)
        with Counter() as counter:
            with torch.autocast("cpu", torch.bfloat16):
                loss = module(tokens, labels=tokens).loss
            loss.backward()
        counted.append(np.array([counter.launches, counter.size_bytes]))
    job = Training(context=256, framework="transformers", weight_dtype=stored)
    ops = [op for ops in unit_passes(model, job, model.stack[0]) for op in ops]
    size_bytes = sum(op.op.bytes_moved * op.times for op in ops if op.kind == "elementwise")
    planned = sum(op.times for op in ops), size_bytes
    assert planned == pytest.approx(counted[1] - counted[0], rel=0.2)


def test_a_small_batch_waits_for_the_host_on_any_gpu():
    small = {"model": "qwen3-4b", "framework": "transformers", "train": "qlora", "context": 64}
    assert step_s(gpu="h100", **small) == pytest.approx(step_s(gpu="b200", **small), rel=0.15)
    assert step_s(**small, batch=2) < 1.15 * step_s(**small)


def test_looped_experts_cost_the_host_time_whatever_the_batch():
    moe = {"model": "qwen3-30b-a3b", "gpu": "h100", "framework": "transformers", "context": 512}
    added_s = [step_s(**moe, batch=n, looped_experts=True) - step_s(**moe, batch=n) for n in (1, 2)]
    assert added_s[0] > 48 * 128 * 20 * 5e-6  # at least 20 launches of 5 us for each expert
    assert added_s[1] == pytest.approx(added_s[0], rel=0.1)


def test_ligers_kernels_leave_pefts_adapters_unfused():
    lora = {"framework": "transformers", "train": "lora", "batch": 4}
    liger = step_s(**lora, fused_ops=True)
    assert step_s(**lora, fused_ops=True, fused_adapters=True) < 0.9 * liger
    assert liger < 0.95 * step_s(**lora)


def test_llm_int8_is_slower_than_nf4_which_is_slower_than_16_bits():
    lora = {"framework": "transformers", "train": "lora", "context": 1024, "recompute": "full"}
    plain, nf4, int8 = (step_s(**lora, weight_dtype=w) for w in ("bf16", "nf4", "int8_weights"))
    assert plain < nf4 < int8 / 1.1 < 2 * plain
