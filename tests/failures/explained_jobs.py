"""Jobs of four ranks, pp=2 tp=2, that go wrong in the way that the argument names."""

import os
import signal
import sys
import time

import numpy as np

import orthostrat

way, rank = sys.argv[1], orthostrat.get_rank()
strategy = orthostrat.OrthogonalStrategy.from_layout(orthostrat.Layout({"pp": 2, "tp": 2}))
pp, tp = strategy.group("pp"), strategy.group("tp")
odd = orthostrat.new_group(range(4), channel='</b>"\\ 通道', timeout=60)
odd.barrier()
for step in range(12 if way in ("straggler", "healthy") else 3):
    is_due = rank == 3 and step == 2
    if rank == 3 and way == "straggler":
        time.sleep(0.1)
    elif is_due and way == "death":
        os.kill(os.getpid(), signal.SIGKILL)
    elif is_due and way in ("sleep", "hang"):
        time.sleep(1)
        if way == "hang":  # As a scheduler or a user would end the job.
            os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)
    elif way == "stray" and rank == 3 and step == 1:
        tp.all_reduce(np.ones(4, "float32"))
    tp.all_reduce(np.ones(4 + (is_due and way == "size"), "float32"))
    (pp.recv if pp.rank else pp.send)(np.ones(2))
odd.barrier()
