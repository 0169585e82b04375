"""The source line of each call, and the stack of a rank that is stuck outside any call."""

import _thread
import ctypes
import json
import os
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.jobs import fails, sync_ranks, wait_for_ranks
from support.processes import wait_until

import orthostrat
from orthostrat import CollectiveTimeoutError, MismatchError, _cli, _core, new_group


def here(offset=0):
    return f"test_source_lines.py:{sys._getframe(1).f_lineno + offset}"


def define(source, path, module="mine", **names):
    """The function `call` of a module with that file and name."""
    exec(compile(source, path, "exec"), scope := {"__name__": module, **names})
    return scope["call"]


def passing_on(path, module, name="call"):
    return define(f"def {name}(then):\n    return then()\ncall = {name}", path, module)


def recorded_sites(folder):
    """The text of each recorded call's site, oldest first."""
    lines = [*map(json.loads, Path(orthostrat.write_record(folder)).read_text().splitlines())][1:]
    sites = {line["site"]: line["text"] for line in lines if line["line"] == "site"}
    return [sites.get(line.get("site")) for line in lines[::-1] if line["line"] == "call"]


def test_a_site_is_the_users_line_past_frameworks_with_its_callers_and_its_library():
    torch = passing_on("/anywhere/c10d.py", "torch.distributed.c10d")
    library = passing_on("/env/site-packages/tool/ops.py", "tool.ops")
    helper = passing_on("/job/utils.py", "torch_utils")
    generated = define("def call(then):\n    return then()", "<eval_with_key>.1", None)
    assert _core._site() == (here(), ((__file__, sys._getframe().f_lineno),))
    assert torch(_core._site)[0] == here()
    assert generated(_core._site)[0] == here()
    assert [_core._site()[0] for _ in "a"] == [here()]
    assert library(_core._site)[0] == f"{here()} (in ops.py:2)"
    assert helper(_core._site)[0] == f"utils.py:2 (from {here()})"
    nested = define(
        "def call():\n    return a(lambda: b(c))", "/job/m.py", a=helper, b=library, c=_core._site
    )
    assert nested()[0] == "m.py:2 (in ops.py:2, from utils.py:2, m.py:2)"


def test_whatever_ran_a_script_is_not_its_caller():
    assert define("\ncall = site()[0]", "/job/train.py", site=_core._site) == "train.py:2"


def test_code_that_is_made_again_and_again_gets_its_own_line_and_is_freed():
    first = None
    for number in range(5000):
        call = define("\n" * (number % 7) + "call = lambda: site()", "/job/x.py", site=_core._site)
        assert call()[1][0] == ("/job/x.py", 1 + number % 7)
        first = first or weakref.ref(call.__code__)
        call.__globals__.clear()
    assert first() is None


def test_a_native_thread_gets_the_line_of_backward_and_a_thread_of_pythons_does_not():
    found, done = [], _thread.allocate_lock()
    hook = define(
        "def call():\n    found.append(site()[0])\n    done.release()",
        "/anywhere/hooks.py",
        "torch.hooks",
        found=found,
        site=_core._site,
        done=done,
    )
    backward = define(
        "def backward(f, *args):\n done.acquire()\n f(*args)\n with done: pass\ncall = backward",
        "/anywhere/graph.py",
        "torch.autograd.graph",
        done=done,
    )
    backward(_thread.start_new_thread, hook, ())
    assert found == [here(-1)]
    (timer := threading.Timer(0.05, hook)).daemon = True
    backward(timer.start)
    timer.join()
    assert found[1] == ""


@pytest.mark.ranks(2)
def test_an_error_begins_with_its_line_and_gives_the_others_if_they_differ(tmp_path):
    world = orthostrat.get_group()
    with pytest.raises(MismatchError, match=rf"^{here(1)}: all_reduce\(.* 2 elements$"):
        world.all_reduce(np.ones(1 + world.rank))
    for _ in range(20):  # Either rank may see the other's call before it is in that rank's record.
        group = new_group([0, 1])
        group.barrier()
        told = f"rank 0 was at {here(3)}, and rank 1 was at {here(5)}$"
        with pytest.raises(MismatchError, match=told):  # noqa: PT012
            if world.rank == 0:
                group.barrier()
            else:
                group.all_reduce(np.ones(1))
    group = new_group([0, 1])
    told = f"; in call 1, rank 0 was at {here(3)}, and rank 1 was at {here(5)}"
    with pytest.raises(MismatchError, match=told):  # noqa: PT012
        if world.rank == 0:
            group.send(np.ones(1))
        else:
            group.recv(np.ones(2))


@pytest.mark.ranks(2)
def test_every_way_of_posting_records_its_own_line(tmp_path):
    world, due = orthostrat.get_group(), []
    for _ in range(2):  # The second time, on the fast path.
        world.all_reduce(np.ones(1)), due.append(here())
    world.all_reduce(np.ones(1 << 16)), due.append(here())
    task, _ = world.barrier(sync_op=False), due.append(here())
    task.wait()
    world.all_gather_object("text"), due.extend([here()] * 2)
    with orthostrat.batch():
        world.send(np.ones(1)), due.append(here())
        world.recv(np.ones(1)), due.append(here())
    assert recorded_sites(tmp_path) == due


@pytest.mark.ranks(2)
def test_file_names_stay_text(tmp_path, capsys):
    world = orthostrat.get_group()
    path = "/job/" + "ü" * 400 + '/%s%n"<b>\x1b[2J\n\udcff训练.py'
    call = define("def call(group, x):\n    group.all_reduce(x)", path)
    shown = '%s%n"<b>\\x1b[2J\\n\\udcff训练.py:2'
    error = fails(MismatchError, "size", [0, 1], call, world, np.ones(1 + world.rank))
    assert str(error).startswith(shown)
    assert recorded_sites(tmp_path)[0].startswith(shown)
    sync_ranks()
    assert _cli.main(["explain", str(tmp_path)]) == 0
    assert shown in capsys.readouterr().out


@pytest.mark.ranks(1)
def test_a_later_job_has_the_lines_too_and_a_full_table_only_loses_new_ones(tmp_path):
    for _ in range(2):
        orthostrat.shutdown()
        orthostrat.get_group().barrier()
        assert recorded_sites(tmp_path) == [here(-1)]
    barrier = orthostrat.get_group().barrier
    many = define("def call():\n" + "    barrier()\n" * 2100, "/job/long.py", barrier=barrier)
    many()
    sites = recorded_sites(tmp_path)
    assert (sites[0].startswith("long.py:1078 "), sites[-1]) == (True, None)


def load_data(folder):
    wait_for_ranks(folder, [0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["call", "task", "hosts"])
def test_a_timeout_gives_the_stack_of_the_rank_that_is_outside_any_call(
    simulate_hosts, tmp_path, way
):
    if way == "hosts":
        simulate_hosts("ab")
    world = orthostrat.get_group()
    world.barrier()
    told = (
        rf"since barrier\(\) on 'world' at {here(-2)}; it is now at .*"
        rf"from test_source_lines.py:\d+ in load_data, from {here(3)} in "
    )
    if world.rank == 1:
        load_data(tmp_path)
    elif way == "task":
        fails(CollectiveTimeoutError, told, [1], world.barrier(sync_op=False).wait, 0.3)
    else:
        fails(CollectiveTimeoutError, told, [1], new_group([0, 1], timeout=0.3).barrier)
    (tmp_path / f"done{world.rank}").touch()


@pytest.mark.ranks(2)
def test_a_rank_that_holds_the_gil_does_not_hold_up_the_timeout(tmp_path):
    world = orthostrat.get_group()
    world.barrier()
    if world.rank == 1:
        os.chdir(tmp_path)
        wait = b"touch done1; timeout 60 sh -c 'until [ -e done0 ]; do sleep 0.05; done'"
        ctypes.PyDLL(None).system(wait)
        return
    wait_until((tmp_path / "done1").exists)
    try:
        told = "gives no stack, so it is stopped, starved, or in native code that holds the GIL"
        fails(CollectiveTimeoutError, told, [1], new_group([0, 1], timeout=0.5).barrier)
    finally:
        (tmp_path / "done0").touch()
