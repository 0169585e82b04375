"""examples/finetune_llama.py, run as a user runs it, beside transformers in one process."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import EXAMPLES
from support.processes import clean_environ

PYTHON = Path(f"{sys.prefix}-tools/bin/python")
SCRIPT = EXAMPLES / "finetune_llama.py"

MAKE_TINY_MODEL = """
import sys, torch
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=384, hidden_size=48, intermediate_size=101, num_hidden_layers=5,
    num_attention_heads=6, num_key_value_heads=3, initializer_range=0.2, pad_token_id=35,
    tie_word_embeddings=sys.argv[1] == "tied",
)
LlamaForCausalLM(config).bfloat16().save_pretrained(sys.argv[1], max_shard_size="100KB")
ByT5Tokenizer().save_pretrained(sys.argv[1])
"""
DOWNLOAD = """
import sys, huggingface_hub
files = ["*.json", "*.txt", "*.safetensors"]
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=files))
"""


@pytest.mark.slow
@pytest.mark.unsanitized("reaches no more of the C")
@pytest.mark.skipif(not PYTHON.exists(), reason="`make test ALL=1` installs transformers")
@pytest.mark.parametrize(
    ("model", "runs"),
    [
        ("tied", [(8, "--stop 6", "pp2 x dp2 x mp2"), (3, "--stop 9 --mp 3", "pp1 x dp1 x mp3")]),
        (
            "apart",
            [(2, "--stop 2 --pp 1 --mp 1", "pp1 x dp2"), (3, "--stop 4 --pp 3", "pp3 x dp1")],
        ),
        (
            "HuggingFaceTB/SmolLM2-135M",
            [(8, "--stop 2", "pp2 x dp2 x mp2"), (3, "--stop 4 --mp 3", "pp1 x dp1 x mp3")],
        ),
    ],
    ids=["tied", "apart", "published"],
)
def test_losses_and_the_export_are_those_of_transformers(tmp_path, model, runs):
    environ = clean_environ() | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environ["PYTHONPATH"] = f"{EXAMPLES}:{EXAMPLES.parent}"

    def python(*arguments, may_fail=False):
        command = [PYTHON, *map(str, arguments)]
        result = subprocess.run(
            command, cwd=tmp_path, env=environ, capture_output=True, text=True, timeout=900
        )
        if may_fail and result.returncode:
            pytest.skip(f"{model} cannot be downloaded: {result.stderr[-300:]}")
        assert result.returncode == 0, result.stderr
        return result.stdout

    if "/" in model:
        model = python("-c", DOWNLOAD, model, may_fail=True).strip()
    else:
        python("-c", MAKE_TINY_MODEL, model)
    rows = []
    for ranks, flags, title in runs:
        launch = ["-m", "orthostrat", "run", "-n", ranks, SCRIPT, "--model", model]
        output = python(*launch, *flags.split())
        assert output.startswith(title)
        rows += re.findall(r"^step +(\d+) +loss (\S+) +gradient norm (\S+)$", output, re.M)
    steps, losses, norms = (list(map(float, column)) for column in zip(*rows, strict=True))
    assert steps == list(range(1, int(flags.split()[1]) + 1))

    reference = Path(__file__).with_name("llama_reference.py")
    expected = json.loads(python(reference, model, "finetuned/export", len(steps)))
    print(losses, norms, expected)
    assert losses == pytest.approx(expected["losses"], abs=1e-4)
    assert norms == pytest.approx(expected["norms"], rel=1e-3)
    assert max(norms) > 1, "nothing was clipped"
    assert expected["loading_faults"] == []
    assert expected["export_error"] < min(0.01, expected["change_by_training"] / 100)
    assert f"generated: {expected['generated']}" in output.splitlines()


def test_the_parallel_code_is_under_40_lines():
    functions = {getattr(node, "name", None): node for node in ast.parse(SCRIPT.read_text()).body}
    bodies = [functions[name].body[1:] for name in ("train", "hand_over")]
    assert sum(body[-1].end_lineno - body[0].lineno + 1 for body in bodies) < 40
