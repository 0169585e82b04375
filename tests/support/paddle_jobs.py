"""Makes the ranks of a test into a job of Paddle's, on Gloo over the loopback interface."""

import os
from unittest import mock

import paddle

from orthostrat.paddle._gloo import own_store


def start_paddle():
    """Sets what Paddle's launcher sets. The ranks are forks, so nothing needs to be undone."""
    port = os.environ["MASTER_PORT"]
    os.environ.update(
        PADDLE_TRAINER_ID=os.environ["RANK"],
        PADDLE_TRAINERS_NUM=os.environ["WORLD_SIZE"],
        PADDLE_MASTER=f"127.0.0.1:{port}",
        PADDLE_CURRENT_ENDPOINT=f"127.0.0.1:{port}",
        PADDLE_DISTRI_BACKEND="gloo",
        GLOO_SOCKET_IFNAME="lo",
    )
    paddle.distributed.init_parallel_env()


def dependable_new_group():
    """For Paddle's own classes, whose Gloo groups otherwise connect only by luck."""
    original = paddle.distributed.new_group

    def new_group(ranks, **options):
        with own_store(ranks):
            return original(ranks, **options)

    return mock.patch.object(paddle.distributed, "new_group", new_group)
