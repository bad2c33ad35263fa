import pytest

import roofcast

PLAN = "plan llama-3.1-70b --workload chat --gpu h100 --top 1 --json --ttft 2s --tpot 30ms"


@pytest.mark.parametrize(
    ("load", "key", "sign"),
    [("--rate 12", "usd_per_hour", -1), ("--gpus 8", "request_rate_per_s", 1)],
)
def test_planning_again_with_the_flags_saves_what_was_stated(run, load, key, sign):
    plan = run(PLAN, load).json
    best = plan["options"][0]
    assert (best["weight_dtype"], best["kv_dtype"]) == ("bf16", "bf16")
    assert "draft_tokens" not in best["mechanisms"]
    assert "fp8_weights" in [each["change"] for each in plan["savings"]]
    for saving in plan["savings"]:
        again = run(PLAN, load, saving["flags"], "--no-savings").json
        assert again["savings"] is None
        assert sign * (again["options"][0][key] / best[key] - 1) >= saving["share"] - 1e-9 > 0


def test_one_gpu_leaves_nothing_to_save():
    plan = roofcast.plan("llama-3.1-8b", workload="chat", rate=1, ttft="2s", gpu="h100", top=1)
    assert plan.options[0].gpus == 1 and plan.savings == [] and "added" not in str(plan)


def test_what_the_user_chose_is_not_advised(run):
    chosen = "--rate 40 --weight-dtype bf16 --kv-dtype bf16 --draft-tokens 2 --acceptance 0.5"
    advised = {each["change"] for each in run(PLAN, chosen).json["savings"]}
    assert advised <= {"looser_targets"}
