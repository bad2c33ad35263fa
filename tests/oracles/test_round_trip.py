"""Reading what roofcast printed gives back the job, as the real tool resolved it."""

import pytest

from oracles.answers import read_answers
from oracles.engines.serving_cases import replicas, scenario_of, sized, without_peer
from oracles.trainers.cases import GRIDS, differences, make_case
from roofcast.planners.engines.reading.servers import read_command
from roofcast.planners.trainers.launch import read_settings


def test_each_serving_command_reads_back_as_the_replica_that_the_engine_resolved():
    rows = read_answers("serving") + read_answers("serving_plans")
    for row in (row for row in rows if "/" not in row["case"].get("model", "")):
        scenario = scenario_of(row["case"])
        sharing = scenario.traffic.sharing
        for printed, (command, answer) in zip(replicas(row["case"]), row["answers"], strict=False):
            options, _, role, *_ = read_command(command)
            # A command says nothing of the GPU, the traffic or the other pool.
            options |= {"gpu": printed.config.device.id, "urgent_share": sharing.urgent_share}
            if sharing.adapters:
                options["adapters"] = sharing.adapters
            options |= scenario.deployment.mechanisms.vision.given()
            (read,) = replicas(options, role)
            assert sized(read) == without_peer(answer), command


def test_the_command_of_each_node_of_a_wide_layout_reads_back_as_the_whole_replica():
    for row in (row for row in read_answers("layouts") if "/" not in row["case"]["model"]):
        acceptance = {key: own for key, own in row["case"].items() if key == "acceptance"}
        for printed in replicas(row["case"]):
            for command in (printed.commands[0], printed.commands[-1]):
                options, _, role, *_ = read_command(command)
                (read,) = replicas(options | acceptance | {"gpu": printed.config.device.id}, role)
                # A pool's command may have the other pool's larger page.
                page = {"block": options["block_tokens"]} if "--page-size" in command else {}
                assert sized(read) == sized(printed) | page, command


@pytest.mark.parametrize("framework", [name for name in GRIDS if name != "trl_settings"])
def test_each_trainers_settings_read_back_as_the_job_that_the_tool_resolved(framework):
    for answer in read_answers(framework):
        case = make_case(answer["options"])
        printed = case.printed
        gpus = case.trainer.job.gpus
        options, _ = read_settings(framework, gpus, printed.settings, printed.settings_code)
        # Only adapters on every module of a Hugging Face model are read. A list is unmodelled.
        kept = {key: case.options.get(key) for key in ("model", "gpu", "lora_targets")}
        read = make_case({key: own for key, own in kept.items() if own} | options)
        assert not differences(read.trainer, answer["resolved"]), (case.options, options)
        assert read.printed == printed, (case.options, options)
