"""The entry point that registers "orthostrat" with `torch.distributed`.

Every `import torch` runs it, so it loads as little as it can and changes nothing else, unless
ORTHOSTRAT_TORCH_BACKEND asks it to replace Gloo and NCCL.
"""

from typing import Any

from orthostrat._interop import torch_private
from orthostrat._interop.frameworks import TORCH_BACKEND
from orthostrat._job import settings


def _create(options: Any, pg_options: Any) -> Any:
    from orthostrat.torch._backend import create

    return create(options, pg_options)


def register() -> None:
    import torch.distributed

    if torch.distributed.is_available():
        torch_private.hide_plugin(TORCH_BACKEND)
        torch.distributed.Backend.register_backend(
            TORCH_BACKEND, _create, extended_api=True, devices=["cpu", "cuda"]
        )
        if settings.flag("ORTHOSTRAT_TORCH_BACKEND"):
            from orthostrat._interop.torch_redirect_private import redirect_gloo_and_nccl

            redirect_gloo_and_nccl()
