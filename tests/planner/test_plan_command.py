"""`orthostrat plan`."""

import json
import re
import shlex
from pathlib import Path

import pytest
from support.models import BENCH, LLAMA, LLAMA3
from support.paths import DOCS

import orthostrat
from orthostrat import Cluster, Constants, Device, Model, estimate, plan
from orthostrat._cli import main

pytestmark = pytest.mark.usefixtures("no_job")

HARDWARE = "--device h100-80gb --devices 24 --global-batch 96"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(LLAMA3))

    def run(line, command="plan"):
        try:
            code = main([command, *shlex.split(line)])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


def test_the_page_shows_what_it_prints(run):
    page = (DOCS / "planning.md").read_text("utf-8")
    ((line, output),) = re.findall(r"^\$ orthostrat plan (.*?[^\\])\n(.*?)^```$", page, re.M | re.S)
    assert run(line.replace("\\\n", "")) == (0, output, "")


def test_the_printed_commands_draw_and_build_the_first_plan(run):
    code, output, errors = run(f"config.json {HARDWARE} --order dp,tp,pp --pp 3 --cp 1")
    cluster = Cluster(device="h100-80gb", devices=24)
    best = plan(LLAMA, cluster, global_batch=96, order=("dp", "mp", "pp"), pp=3, cp=1)[0]
    assert code == 0
    assert "8,192 tokens is the config's longest sequence" in errors
    assert eval(re.search(r"layers cut as (\S+),", output)[1]) == list(best.stage_layers)

    orthostrat.init("dry", rank=5, world_size=24)
    names = {"orthostrat": orthostrat}
    exec(output.splitlines()[-1], names)
    assert names["strategy"].layout == best.layout
    drawn = run(re.search("orthostrat show (.*)", output)[1], "show")
    assert drawn[1].startswith(f"dp={best.dp} mp={best.mp} pp=3: 24 ranks on 3 hosts")


def test_options_may_be_typed_as_people_say_them(run):
    line = "config.json --device h100 --global-batch 8 --json"
    typed = run(f"{line} --gpus 8 --seq-len 4K")
    assert (typed[0], typed) == (0, run(f"{line} --devices 8 --seq-len 4096"))
    assert "such as 8192 or 8k, not '1.5k'" in run(f"{line} -n 8 --seq-len 1.5k")[2]


def test_a_batch_that_looks_like_tokens_is_remarked_on(run):
    line = "config.json --seq-len 8192 --device h100 --devices 64 --pp 4 --tp 8 --global-batch"
    assert run(f"{line} 8192")[2] == ""
    code, _, errors = run(f"{line} {2**22}")
    assert code == 0
    assert f"counts sequences, not tokens, so a step has {2**35:,} tokens" in errors


def test_the_report_says_what_a_framework_needs_and_whether_it_was_measured(run):
    def said(choices):
        code, _, errors = run(f"config.json --device h100 -n 64 --global-batch 128 {choices}")
        assert code == 0
        return " ".join(errors.split())

    queues, unmeasured = "CUDA_DEVICE_MAX_CONNECTIONS=1", "None of those runs used torchtitan"
    megatron = said("--emit megatron --tp 8 --sharding-stage 1")
    torchtitan = said("--emit torchtitan --tp 8")
    assert (queues in megatron, unmeasured in megatron) == (True, False)
    assert (queues in torchtitan, unmeasured in torchtitan) == (False, True)
    assert queues not in said("--emit megatron --tp 8 --sharding-stage 3 --sharding -1")
    experts = "--emit megatron --layers 4 --experts 16 --experts-per-token 2 --ep"
    assert "DeepEP" in said(f"{experts} 16")
    assert "DeepEP" not in said(f"{experts} 8 --tp 1 --etp 1")


def test_an_unmeasured_first_plan_comes_with_the_fastest_measured_one(run):
    line = "config.json --seq-len 131072 --device h100 --devices 64 --global-batch 2 --top"
    plans = json.loads(run(f"{line} 100 --json")[1])["plans"]
    place = [bool(each["unmeasured"]) for each in plans].index(False) + 1
    assert place > 1
    assert f"inside them is plan {place}, " in " ".join(run(f"{line} 1")[1].split())


def test_json_holds_all_that_the_plans_follow_from(run):
    code, output, errors = run(
        f"--json . --seq-len 512 --no-flash-attention {HARDWARE} --per-host 4 --tflops 500 --top 3 "
        f"--constant launch_seconds=0 --overlap-gradients --measurements {shlex.quote(str(BENCH))}"
    )
    document = json.loads(output)
    assert (code, document["closest"], len(document["plans"])) == (0, None, 3)
    assert re.match("orthostrat plan: the measurements .* are of CPU memory", errors)
    assert (document["format"], document["version"]) == ("orthostrat-plan", 1)
    model, fields = Model(**document["model"]), document["cluster"]
    cluster = Cluster(**fields | {"constants": Constants(**fields["constants"])})
    assert (model.seq_len, model.flash_attention, cluster.per_host) == (512, False, 4)
    assert (cluster.device.tflops, cluster.constants.launch_seconds) == (500, 0)
    assert cluster.device.link_gb_per_s < 10
    expected = plan(model, cluster, global_batch=96, overlap_gradients=True)
    for printed, each in zip(document["plans"], expected, strict=False):
        assert estimate(model, cluster, **{name: printed[name] for name in each.choices}) == each
        assert (printed["step_seconds"], printed["breakdown"]) == (
            each.step_seconds,
            each.breakdown,
        )


def test_flags_are_all_that_is_printed_for_a_framework(run):
    line = (
        "config.json --device H100 -n 64 --global-batch 128 --tp 2 --precision FP8 --emit megatron"
    )
    code, output, errors = run(line)
    choices = {"global_batch": 128, "mp": 2, "precision": "fp8", "framework": "megatron"}
    best = plan(LLAMA, Cluster(device="h100", devices=64), **choices)[0]
    assert (code, shlex.split(output)) == (0, best.arguments("megatron"))
    assert "Where the time goes" in errors
    assert json.loads(run(f"{line} --json")[1])["arguments"] == shlex.split(output)
    assert run(f"{line} --memory-gib 1")[:2] == (1, "")


def test_a_measured_step_calibrates_the_report(run):
    line = f"config.json {HARDWARE} --dp 24 --micro-batch 1 --cp 1 --measured-step 3.25"
    output = run(line)[1]
    assert "3.25 s" in output
    speed = re.search(r"calibrated to (kernel_speed=\S+)", output)[1]
    assert "3.25 s" in run(line.replace("--measured-step 3.25", f"--constant {speed}"))[1]


def test_the_report_of_experts_has_both_layouts_and_says_how_far_to_trust_it(run):
    Path("vl.json").write_text(json.dumps({"model_type": "llava", "text_config": LLAMA3}))
    experts = "--experts 8 --experts-per-token 2 --imbalance 1.2 --ep 8"
    code, output, errors = run(f"vl.json {experts} --device h200 -n 64 --global-batch 64")
    assert (code, "only its text model is planned" in errors) == (0, True)
    words = " ".join(output.split())
    assert "an imbalance of 1.2" in words
    assert re.search("Trust .* outside all measured runs, as none had fused kernels on h200", words)
    orthostrat.init("dry", rank=5, world_size=64)
    names = {"orthostrat": orthostrat}
    exec("\n".join(output.splitlines()[-2:]), names)
    names["strategy"].layout.require_same_groups(names["experts"].layout, "pp")
    assert len(names["experts"].group("ep").ranks) == 8


def test_a_device_can_be_given_by_its_figures(run):
    figures = "--tflops 165 --memory-gib 24 --memory-gb-per-s 1008 --link-gb-per-s 16"
    document = json.loads(run(f"config.json {figures} -n 8 --global-batch 8 --json")[1])
    assert Device(**document["cluster"]["device"]) == Device(
        tflops=165, memory_gib=24, memory_gb_per_s=1008, link_gb_per_s=16
    )


def test_the_command_says_when_no_plan_fits(run):
    line = "config.json --seq-len 128 --device a100-40gb -n 2 --global-batch 2"
    code, output, errors = run(line)
    assert (code, "8.03 billion parameters" in output) == (1, True)
    assert re.search(r"no plan fits. The closest, .* GiB more than the 37.2 GiB", errors)
    code, output, _ = run(f"{line} --json")
    document = json.loads(output)
    assert (code, document["plans"], document["closest"]["fits"]) == (1, [], False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"--layers 2 --heads 4 {HARDWARE}", "config.json, or else --hidden, --vocab, --seq-len"),
        (f"nowhere.json {HARDWARE}", "there is no file or folder 'nowhere.json'"),
        (f"meta-llama/Llama-3.1-8B {HARDWARE}", "The planner downloads nothing"),
        (f".. {HARDWARE}", "the folder '..' has no config.json"),
        ("config.json -n 8 --global-batch 8 --tflops 9", "or else --memory-gib, --memory-gb-per-s"),
        ("config.json -n 8 --global-batch 8 --device v100", "there is no device 'v100'"),
        (f"config.json {HARDWARE} --mp 3", "heads (32) is not divisible by mp (3)"),
        (f"config.json {HARDWARE} --ep 2", "but the model has no experts"),
        (f"config.json {HARDWARE} --emit jax", "invalid choice: 'jax'"),
        (f"config.json {HARDWARE} --measured-step 0.01", "no speed of the kernels"),
        (f"config.json {HARDWARE} --order pp,dp", "order must list"),
        (f"config.json {HARDWARE} --top 0", "--top must be at least 1"),
        (f"config.json {HARDWARE} --constant speed=1", "'speed' is none of matmul_efficiency"),
        (f"config.json {HARDWARE} --constant usable_memory", "has no number"),
        (f"config.json {HARDWARE} --measurements config.json", "'format' is missing"),
    ],
)
def test_bad_input(run, line, message):
    code, output, errors = run(line)
    assert (code, output) == (2, "")
    assert message in errors
