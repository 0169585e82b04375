"""A leading ~ is the home folder in options, arguments and variables."""

import json
import os
import subprocess
import sys

import pytest
from support.processes import DEADLINE, clean_environ

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "vocab_size": 100,
    "max_position_embeddings": 128,
}
RANK = """
import orthostrat
orthostrat.get_group().barrier()
orthostrat.write_record()
orthostrat.write_record("~/asked")
assert orthostrat.Model.from_config("~/config.json").layers == 2
"""


@pytest.mark.parametrize("by_option", [True, False])
def test_a_tilde_is_the_home_folder(by_option, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "orthostrat", *arguments]
        subprocess.run(command, cwd=work, env=environ, timeout=DEADLINE, check=True)

    (work := tmp_path / "work").mkdir()
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "rank.py").write_text(RANK)
    environ = clean_environ() | {"HOME": str(tmp_path)}
    if not by_option:
        environ |= {"ORTHOSTRAT_RECORD_DIR": "~/records", "ORTHOSTRAT_STORE": "~/store"}
    run("run", "-n", "2", *["--record=~/records"] * by_option, tmp_path / "rank.py")
    run("explain", "~/records", "--trace=~/trace")
    run("show", "dp=2", "--svg=~/picture")
    assert {"asked", "records", "trace", "picture"} <= set(os.listdir(tmp_path))
    assert os.listdir(work) == []
