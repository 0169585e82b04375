"""Each kind of fault is reported once, at its lines, and what only looks like one is not."""

import pytest
from support.checking import check_numpy, marks

GRID = """
        layout = orthostrat.Layout({"dp": 2, "tp": size // 2})
        strategy = orthostrat.OrthogonalStrategy.from_layout(layout)
        dp, tp = strategy.group("dp"), strategy.group("tp")
        """
slow = pytest.mark.slow


def test_one_mismatch_along_an_axis_is_one_fault_named_by_coordinates(tmp_path):
    body = """
        def step():
            tp.all_reduce(x[: 3 if tp.rank == 2 else 4])  # reduce
        step()
        world.barrier()
        """
    checked = check_numpy(tmp_path, GRID + body, 6)
    fault = checked.only(1, "mismatch")
    assert marks(fault) == {(2, 5): "reduce", (0, 1, 3, 4): "reduce"}
    assert fault["culprits"] == [2, 5]
    assert fault["sides"][0]["callers"][0]["source"] == "step()"
    assert "ranks 2, 5 (tp=2): calling all_reduce(3 x float32, sum) on 'tp'" in checked.text
    assert "train.py:12  tp.all_reduce(" in checked.text


@slow
@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("world.all_reduce(np.ones((2, 3) if rank else (3, 2)))", "disagree on the shape"),
        ("world.recv(x[:2]) if rank else world.send(x)", "A send and its receive do not match"),
        ("world.all_reduce(x[rank:], sync_op=False)", "all_reduce(3 x float32, sum)"),
        (
            "world.all_reduce(x[rank:], sync_op=False); time.sleep(0.3); world.barrier()",
            "all_reduce(3 x float32, sum)",
        ),
        (
            "try: world.broadcast(x, rank)\nexcept orthostrat.MismatchError: pass",
            "broadcast(4 x float32, root=1)",
        ),
        (
            "world.all_to_all(x.copy(), x, counts=[1, 3], out_counts=[1, 3])",
            "disagree on the size",
        ),
    ],
    ids=["shape", "transfer", "never awaited", "raised later", "caught", "counts"],
)
def test_a_mismatch_is_found_however_it_surfaces(tmp_path, body, told):
    checked = check_numpy(tmp_path, body, 2)
    checked.only(1, "mismatch")
    assert told in " ".join(checked.text.split())


@slow
def test_strategies_that_differ_are_a_mismatch(tmp_path):
    body = """
        axes = {"dp": 2, "tp": 2} if rank else {"tp": 2, "dp": 2}
        orthostrat.OrthogonalStrategy.from_layout(orthostrat.Layout(axes)).group("dp").all_reduce(x)
        """
    checked = check_numpy(tmp_path, body, 4)
    assert checked.status == 1, checked.text
    assert set(checked.kinds()) == {"mismatch"}
    assert "strateg" in checked.text


@slow
def test_an_extra_call_of_the_same_size_is_blamed_where_it_happened(tmp_path):
    body = """
        for step in range(4):
            world.all_reduce(x)  # gradient
            if rank == 0 and step == 1:
                world.all_reduce(x)  # log
        """
    fault = check_numpy(tmp_path, body, 3).only(1, "ended-early")
    assert marks(fault["origin"]) == {(0,): "log", (1, 2): "gradient"}


def test_a_deadlock_is_found_beside_an_idle_thread(tmp_path):
    body = """
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        if rank == 4:
            world.barrier()  # early
        task = tp.all_reduce(x, sync_op=False)  # reduce
        task.wait()  # wait
        world.barrier()  # late
        """
    # The time is that of idleness, so a busy machine does not shorten it.
    fault = check_numpy(tmp_path, GRID + body, 6, "--patience=1").only(1, "deadlock")
    assert marks(fault) == {(4,): "early", (3, 5): "reduce", (0, 1, 2): "late"}
    assert fault["sides"][1]["then"]["source"].endswith("# wait")
    assert fault["culprits"] == [3, 4, 5]


@slow
@pytest.mark.parametrize(
    ("body", "culprits"),
    [
        ("world.recv(x, (rank + 1) % size)", [0, 1, 2]),
        ("world.barrier() if rank else world.send(x, 1)", [0, 1]),
        ("world._recv_any(x).wait()", [0, 1, 2]),
    ],
    ids=["ring", "send facing a collective", "any source"],
)
def test_the_backend_finds_a_deadlock_long_before_the_patience_ends(tmp_path, body, culprits):
    checked = check_numpy(tmp_path, body, 3, "--patience=3000")
    assert checked.kinds()[0] == "deadlock", checked.text
    assert checked.report["faults"][0]["culprits"] == culprits


@slow
@pytest.mark.parametrize(
    ("stuck", "action"),
    [
        ("threading.Event().wait()", "in no call"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "suspended by a signal"),
    ],
)
def test_a_rank_that_never_comes_is_shown_with_its_line(tmp_path, stuck, action):
    body = f"""
        world.barrier()
        if rank == 1:
            {stuck}  # stuck
        world.all_reduce(x)  # reduce
        """
    fault = check_numpy(tmp_path, body, 3, "--patience=1").only(1, "hang")
    assert marks(fault) == {(1,): "stuck", (0, 2): "reduce"}
    assert (fault["sides"][0]["action"], fault["culprits"]) == (action, [1])


COMPUTES = """
        end = time.process_time() + 2.5
        while rank == 0 and time.process_time() < end:
            pass
        """


@slow
def test_a_rank_that_computes_is_waited_for(tmp_path):
    check_numpy(tmp_path, COMPUTES + "world.barrier()", 3, "--patience=1").assert_clean()


@slow
def test_the_scripts_timeout_on_a_slow_rank_is_no_fault(tmp_path):
    body = COMPUTES + "orthostrat.new_group(range(size), timeout=0.3).barrier()"
    assert check_numpy(tmp_path, body, 2).only(2, "timeout")["culprits"] == [0]


@slow
def test_a_thread_that_can_still_send_is_waited_for(tmp_path):
    body = """
        if rank == 0:
            threading.Timer(5, world.send, (x.copy(), 1)).start()
        world.recv(x)
        if rank == 1:
            world.send(x)
        """
    check_numpy(tmp_path, body, 2).assert_clean()


@pytest.mark.parametrize(
    ("leaving", "mark"),
    [
        ("sys.exit()", "leave"),
        pytest.param("break", "reduce", marks=slow),
        pytest.param("os._exit(0)", "reduce", marks=slow),
        pytest.param("os.kill(os.getpid(), signal.SIGKILL)", "reduce", marks=slow),
    ],
)
def test_a_rank_that_ends_early_is_the_only_fault(tmp_path, leaving, mark):
    body = f"""
        for step in range(3):
            if rank == 3 and step == 1:
                {leaving}  # leave
            tp.all_reduce(x)
            dp.all_reduce(x)  # reduce
        """
    fault = check_numpy(tmp_path, GRID + body, 4).only(1, "ended-early")
    assert (fault["culprits"], marks(fault)[3,]) == ([3], mark)


@pytest.mark.parametrize(
    "body",
    [
        "if rank == 0: world.send(x, sync_op=False)  # send",
        pytest.param("if rank == 0: world.send(x)  # send", marks=slow),
        pytest.param("world.send(x, sync_op=False)  # send", marks=slow),
        pytest.param("world.send(x, sync_op=False)  # send\northostrat.shutdown()", marks=slow),
    ],
)
def test_a_send_that_is_never_received(tmp_path, body):
    fault = check_numpy(tmp_path, f"world.barrier()\n{body}", 2).only(1, "unreceived-send")
    assert "send" in marks(fault).values()
    assert 1 in fault["culprits"]


@slow
def test_a_collective_that_only_one_member_starts(tmp_path):
    body = "world.barrier()\nif rank == 1: world.all_reduce(x, sync_op=False)  # alone"
    assert marks(check_numpy(tmp_path, body, 3).only(1, "unmatched-call")) == {(1,): "alone"}


@slow
def test_an_exception_that_a_barrier_would_hide_is_shown(tmp_path):
    body = """
        try:
            assert rank != 1, "bad batch"
            world.all_reduce(x)
        finally:
            world.barrier()
        """
    assert (
        "AssertionError: bad batch" in check_numpy(tmp_path, body, 3).only(1, "mismatch")["details"]
    )


@slow
def test_a_mismatch_is_found_though_the_script_skips_its_teardown(tmp_path):
    body = """
        world.all_reduce(np.ones(4 + rank), sync_op=False)  # here
        os._exit(0)
    """
    assert set(marks(check_numpy(tmp_path, body, 2).only(1, "mismatch")).values()) == {"here"}


@slow
def test_the_exception_of_any_ranks_thread_is_shown(tmp_path):
    body = """
        assert __builtins__.print is print
        world.barrier()
        threading.Thread(target=lambda: 1 / (1 - rank)).start()  # here
    """
    note = check_numpy(tmp_path, body, 2).only(0, "thread-failed")
    assert marks(note) == {(1,): "here"}
    assert "ZeroDivisionError" in note["details"]
