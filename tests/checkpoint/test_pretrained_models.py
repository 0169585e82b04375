"""The recipe of docs/checkpoints.md takes a published model into shards and out again."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import DOCS
from support.processes import clean_environ, loopback_only

pytestmark = [pytest.mark.slow, pytest.mark.unsanitized("reaches no more of the C")]

PYTHON = Path(f"{sys.prefix}-tools/bin/python")
PAGE = (DOCS / "checkpoints.md").read_text("utf-8")
(SCRIPT,) = re.findall(r"^```py\n(# orthostrat run .*?)^```$", PAGE, re.M | re.S)
(NAME,) = re.findall(r'^name = "(.*)"', SCRIPT, re.M)
(MERGE,) = re.findall(r"^orthostrat (merge run export/.*)$", PAGE, re.M)
DOWNLOAD = f"""
from huggingface_hub import snapshot_download
snapshot_download({NAME!r}, allow_patterns=["config.json", "model*.safetensors*"])
"""
COMPARE = f"""
import torch
from transformers import AutoModelForCausalLM as Model
published = Model.from_pretrained({NAME!r}, dtype=torch.float32)
exported, report = Model.from_pretrained("export", output_loading_info=True)
assert not any(report.values()), report
assert exported.lm_head.weight is exported.model.embed_tokens.weight
tokens = torch.arange(0, 48_000, 1500)[None]
assert torch.equal(exported(tokens).logits, published(tokens).logits)
"""


def test_the_export_gives_the_published_models_logits(tmp_path):
    def python(*arguments, is_offline=True):
        return subprocess.run(
            [*(loopback_only() if is_offline else ()), PYTHON, *arguments],
            cwd=tmp_path,
            env=clean_environ() | {"HF_HUB_OFFLINE": str(int(is_offline))},
            capture_output=True,
            text=True,
            timeout=600,
        )

    if not PYTHON.exists():
        pytest.skip(f"there is no {PYTHON}; `make test ALL=1` makes it")
    if (result := python("-c", DOWNLOAD, is_offline=False)).returncode:
        pytest.skip(f"cannot download {NAME}: {result.stderr[-500:]}")
    (tmp_path / "example.py").write_text(SCRIPT, "utf-8")
    launch = SCRIPT.partition("\n")[0].split()[1:]
    for arguments in (["-m", *launch], ["-m", "orthostrat", *MERGE.split()], ["-c", COMPARE]):
        result = python(*arguments)
        assert result.returncode == 0, result.stderr
