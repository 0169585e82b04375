"""Recognises the failure of a script that needs CUDA kernels of its own."""

import re
import traceback

# Packages that are of no use without a GPU, and torch's modules that compile or launch kernels.
_PACKAGES = """apex bitsandbytes causal_conv1d cupy deep_ep deep_gemm flash_attn flash_attn_2_cuda
    flash_attn_3 flash_attn_interface flashinfer grouped_gemm liger_kernel mamba_ssm numba.cuda
    pycuda transformer_engine transformer_engine_torch triton xformers
    torch.cuda.jiterator""".split()  # noqa: SIM905
_INSTALLED = re.compile(r"-packages/(.*)\.py$")
_NO_CPU_KERNEL = re.compile(r"Could not run '([\w:.]+)' with arguments from the 'CPU' backend")
_CUDA_LIBRARY = re.compile(r"\b(lib(?:cu|nv|nccl|c10_cuda|torch_cuda)\w*\.so[.\d]*): cannot open")
_CUDA_TOOLS = re.compile(r"CUDA_HOME|nvcc")


def _is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def _installed_modules_in(error: BaseException) -> list[str]:
    """The modules of installed packages through which the exception has passed."""
    paths = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    matches = filter(None, map(_INSTALLED.search, paths))
    return [match[1].replace("/", ".") for match in matches]


def _needed(error: BaseException) -> str | None:
    modules = _installed_modules_in(error)
    if isinstance(error, ImportError) and error.name:
        modules.append(error.name)
    for package in _PACKAGES:
        if any(_is_within(module, package) for module in modules):
            return f"the CUDA kernels of {package}"
    if isinstance(error, NotImplementedError) and (match := _NO_CPU_KERNEL.match(str(error))):
        return f"the operator {match[1]}, which has no kernel for the CPU"
    if isinstance(error, ImportError | OSError) and (match := _CUDA_LIBRARY.search(str(error))):
        return f"an extension that is linked to {match[1]}"
    if "torch.utils.cpp_extension" in modules and _CUDA_TOOLS.search(str(error)):
        return "CUDA kernels that it compiles with torch.utils.cpp_extension"
    return None


def missing_kernels(error: BaseException) -> str | None:
    """Says which kernels the script needs, if that is why it raised this exception."""
    needed = _needed(error) or (error.__cause__ and _needed(error.__cause__))
    if not needed:
        return None
    return (
        f"the script needs {needed}, and the check runs on the CPU; "
        "have it use torch's own operators for the check"
    )
