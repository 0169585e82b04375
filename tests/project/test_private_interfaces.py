"""The frameworks' private interfaces still exist, and only `_interop/*_private.py` uses them."""

import ast
import importlib
import inspect
import re
from pathlib import Path
from types import CodeType

import pytest

from orthostrat._interop import numpy_private, paddle_private

PACKAGE = Path(__file__).parents[2] / "orthostrat"
ADAPTERS = sorted(PACKAGE.glob("_interop/*_private.py"))
C10D = "torch.distributed.distributed_c10d"
CHECKPOINT = "torch.utils.checkpoint"

# By module. A name followed by () is called, to reach the attributes of an instance.
ATTRIBUTES = {
    "torch": """_foreach_norm _foreach_mul_ Tensor.__torch_dispatch__ Tensor._version Tensor._base
        Tensor._use_count Tensor._is_zerotensor UntypedStorage._cdata
        autograd.profiler._is_profiler_enabled autograd.Variable._execution_engine.queue_callback
        ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction
        ops._c10d_functional.all_gather_into_tensor_out ops.aten.dropout.default._schema.arguments
        ops.aten.add.Tensor.redispatch ops.aten.add.Tensor.is_view ops.aten._unsafe_view
        nn.Module()._parameters nn.Module()._buffers nn.Module()._non_persistent_buffers_set
        autograd.function.BackwardCFunction autograd.function.BackwardCFunction._sequence_nr""",
    "torch._C": """_has_storage _storage_Use_Count _current_graph_task_id _current_autograd_node
        _are_functorch_transforms_active _get_tracing_state _len_torch_dispatch_stack
        Argument.name Argument.default_value Argument.is_out Argument.alias_info
        DisableTorchFunction DispatchKeySet _TorchDispatchModeKey.FAKE _get_dispatch_mode
        _dispatch_has_kernel_for_dispatch_key _dispatch_has_computed_kernel_for_dispatch_key
        _autograd._record_function_with_args_enter _autograd._record_function_with_args_exit
        _dynamo.eval_frame.set_code_exec_strategy _dynamo.eval_frame._FrameExecStrategy
        _dynamo.eval_frame._FrameAction.SKIP _distributed_c10d._resolve_process_group
        _distributed_c10d._register_work _distributed_c10d.ProcessGroupGloo._set_default_timeout
        _distributed_c10d.Backend._set_sequence_number_for_group""",
    "torch.jit._state": "disable",
    "torch.utils._device": "DeviceContext _device_constructors",
    "torch.utils._python_dispatch": "TorchDispatchMode _push_mode _pop_mode",
    "torch.nn.parallel.distributed": "DistributedDataParallel._passing_sync_batchnorm_handle",
    "threading": "Thread._bootstrap_inner",
    "torch.utils.weak": "WeakIdRef WeakIdKeyDictionary",
    "torch.fx.experimental.proxy_tensor": "get_proxy_mode",
    "torch.multiprocessing.spawn": "_wrap",
    "torch.distributed": "Backend._plugins PrefixStore.underlying_store Work._source_rank",
    "torch.distributed._functional_collectives": "AsyncCollectiveTensor.trigger_wait",
    C10D: """_get_default_store _world.pg_names _world.pg_group_ranks _world.pg_map
        _world.pg_backend_config BackendConfig.get_device_backend_map default_pg_nccl_timeout
        _DistributedBackendOptions.group_rank _DistributedBackendOptions.group_size
        _DistributedBackendOptions.global_ranks_in_group _DistributedBackendOptions.store
        _DistributedBackendOptions.timeout ReduceOptions.reduceOp ReduceOptions.rootRank
        ReduceOptions.timeout BroadcastOptions.asyncOp BarrierOptions.device_ids ReduceOp.op
        ProcessGroup._start_coalescing ProcessGroup._end_coalescing ProcessGroup._device_types
        ProcessGroup._get_backend ProcessGroup._allgather_base ProcessGroup._reduce_scatter_base
        ProcessGroup._has_hooks ProcessGroup._get_sequence_number_for_group
        ProcessGroup._register_on_completion_hook ProcessGroup._wait_for_pending_works
        ProcessGroup._register_backend ProcessGroup._set_default_backend
        ProcessGroup._set_group_name ProcessGroup._set_group_desc Backend.backend_type_map
        _unregister_process_group _world.pg_to_tag _world.tags_to_pg
        ReduceOp.__getstate__ default_pg_timeout _set_pg_timeout""",
    "torch.distributed.tensor": "DTensor._local_tensor DTensor._spec",
    "torch.distributed.algorithms.ddp_comm_hooks.default_hooks": "allreduce_hook",
    "paddle": "Tensor._is_initialized",
    "paddle.base": """core.TCPStore core.create_or_get_global_tcp_store core.default_cpu_generator
        core.default_cuda_generator core.GeneratorState.__getstate__
        core.GeneratorState.__setstate__""",
    "paddle.distributed.collective": "_default_backend _default_store _set_default_store",
    paddle_private.FLEET_TRACKER_MODULE: """get_rng_state_tracker().get_states_tracker
        get_rng_state_tracker().set_states_tracker""",
    "mpi4py.run": "set_abort_status",
    "multiprocessing": "Process()._target Process()._args",
}

# Names that older releases of torch lack, by the first release in which they are required.
LATER_ATTRIBUTES = {
    "2.13": """UntypedStorage._swap_data_ptr_
        utils._python_dispatch.TorchDispatchMode._should_skip_dynamo""",
    "2.14": "distributed.Backend._ensure_backend_registered",
}

# A module, a function in it (alternatives are separated by |), and locals that its frame has.
FRAMES = [
    (C10D, "batch_isend_irecv", "p2p_op_list"),
    (C10D, "_new_process_group_helper", "backend_config backend_options device_id pg timeout"),
    (C10D, "_new_process_group_helper", "group_desc"),
    (C10D, "split_group", "timeout"),
    (C10D, "monitored_barrier", "timeout"),
    (CHECKPOINT, "CheckpointFunction.forward", "ctx"),
    (CHECKPOINT, "CheckpointFunction.backward", "ctx"),
    (CHECKPOINT, "checkpoint|_checkpoint_impl", "gen"),
    (CHECKPOINT, "_checkpoint_hook.__init__.unpack_hook", "frame gid"),
    (
        CHECKPOINT,
        "_checkpoint_without_reentrant_generator|_checkpoint_without_reentrant_generator_impl",
        "new_frame",
    ),
    ("torch.autograd.graph", "_engine_run_backward", ""),
    ("torch.amp.grad_scaler", "GradScaler.step", "self optimizer"),
    ("paddle.distributed.communication.broadcast", "broadcast_object_list", ""),
]

# Names that a module's source must mention, as the framework sets or calls them on other objects.
MENTIONS = {
    "torch.amp.grad_scaler": """_per_optimizer_states found_inf_per_device grad_scale found_inf
        _step_supports_amp_scaling""",
    "torch.fx.experimental.proxy_tensor": "tracer graph",
    "torch._dynamo.eval_frame": "_orig_mod",
    "torch.distributed.tensor.placement_types": "split_factor",
    "torch.distributed.checkpoint._async_process_executor": "Process target init_process_group",
    "paddle.device": paddle_private.INNER_STREAM,
    "paddle.distributed.communication.batch_isend_irecv": "_start_coalescing _end_coalescing",
    "mpi4py.MPI": "_sizeof",
}

DOCUMENTED_MODULES = set(
    """torch torch.amp torch.distributed torch.distributed.device_mesh torch.futures torch.optim
    torch.optim.optimizer torch.utils.dlpack torch.utils.hooks paddle paddle.distributed numpy
    torch.autograd torch.nn torch.overrides
    numpy.random mpi4py mpi4py.MPI""".split()  # noqa: SIM905
)
UNDOCUMENTED_MODULES = {"paddle.base", *ATTRIBUTES} - DOCUMENTED_MODULES
STANDARD_LIBRARY = {"_asdict", "_replace", "_fields", "_make", "_exit", "_flush_std_streams"}
STANDARD_LIBRARY |= {"_args_from_interpreter_flags", "_run_exitfuncs", "_run_module_as_main"}
STANDARD_LIBRARY |= {"_shutdown"}
# Only the pytest plugin may use these.
PYTEST = {"_tmp_path_factory", "_setupstate"}
FRAME_INSPECTION = {"_getframe", "currentframe", "f_locals", "f_globals", "f_code", "gi_frame"}


def require_package(module):
    package = module.partition(".")[0]
    pytest.importorskip(package, reason=f"{package} is not installed")


def torch_from(release):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    if torch.__version__ < release:
        pytest.skip(f"needs torch {release}")
    return torch


def source_of(module):
    """Reads it without running it: importing torch's compiler is slow, and `MPI` starts MPI."""
    require_package(module)
    package, *inner = module.split(".")
    stem = Path(importlib.import_module(package).__file__).parent.joinpath(*inner)
    for path in (stem.with_suffix(".py"), stem.with_suffix(".pyi"), stem / "__init__.py"):
        if path.exists():
            return path.read_text("utf-8")
    pytest.fail(f"there is no module {module}")


def resolves(owner, path):
    for name in path.split("."):
        if not hasattr(owner, name.removesuffix("()")):
            return False
        owner = getattr(owner, name.removesuffix("()"))
        owner = owner() if name.endswith("()") else owner
    return True


@pytest.mark.parametrize("module", ATTRIBUTES)
def test_attributes_exist(module):
    require_package(module)
    owner = importlib.import_module(module)
    missing = [path for path in ATTRIBUTES[module].split() if not resolves(owner, path)]
    assert not missing, f"{module} lacks {missing}"


@pytest.mark.parametrize("release", LATER_ATTRIBUTES)
def test_later_attributes_exist(release):
    torch = torch_from(release)
    assert [path for path in LATER_ATTRIBUTES[release].split() if not resolves(torch, path)] == []


def nested_code(code, prefix=""):
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield prefix + inner.co_name, inner
            yield from nested_code(inner, f"{prefix}{inner.co_name}.")


@pytest.mark.parametrize("module", sorted({module for module, _, _ in FRAMES}))
def test_inspected_frames_have_their_names_and_locals(module):
    found = list(nested_code(compile(source_of(module), module, "exec")))
    for functions, names in (each[1:] for each in FRAMES if each[0] == module):
        codes = [code for name, code in found if name in functions.split("|")]
        assert codes, f"{module} lacks {functions}"
        assert any(
            set(names.split()) <= {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
            for code in codes
        ), f"{module}.{functions} lacks one of the locals {names}"


@pytest.mark.parametrize("module", MENTIONS)
def test_names_that_a_framework_sets_or_calls_are_in_its_source(module):
    missing = set(MENTIONS[module].split()) - set(re.findall(r"\w+", source_of(module)))
    assert not missing, f"{module} does not mention {missing}"


def test_torch_creates_process_groups_from_these_positional_arguments():
    require_package(C10D)
    parameters = inspect.signature(importlib.import_module(C10D)._new_process_group_helper)
    expected = "group_size group_rank global_ranks_in_group backend store group_name"
    assert list(parameters.parameters)[:7] == [*expected.split(), "backend_options"]


def test_a_backends_options_hold_its_timeout():
    """The tables cannot list this name, as our own modules have it too."""
    assert torch_from("2.16")._C._distributed_c10d.Backend.Options("name")._timeout


def test_torch_words_its_warning_about_global_hooks_as_we_filter_it():
    torch_from("2.13")  # 2.7 has no such warning.
    warning = "Using `torch.compile(module)` when there are global"
    assert warning in source_of("torch._dynamo.eval_frame")


def test_paddle_names_the_statistics_of_batch_norm():
    require_package("paddle")
    layer = importlib.import_module("paddle").nn.BatchNorm1D(2)
    assert paddle_private.is_batch_norm_statistic(layer._mean)
    assert paddle_private.is_batch_norm_statistic(layer._variance)


def test_numpy_marks_the_array_interface_of_a_scalar():
    numpy = pytest.importorskip("numpy", reason="numpy is not installed")
    interface = numpy.float32(1).__array_interface__
    is_read_only = interface["data"][1]  # As in NumPy 2.6, which needs no mark.
    assert is_read_only or numpy_private.is_copy_of_scalar(interface)
    assert not numpy_private.is_copy_of_scalar(numpy.ones(()).__array_interface__)


def test_pytest_has_what_its_plugin_uses(request):
    assert request.config._tmp_path_factory
    assert request.session._setupstate


# The scan of our own source.


def is_private(name):
    return name == "__torch_dispatch__" or bool(re.fullmatch(r"_+[A-Za-z]\w*(?<!__)", name))


def defined_names(tree):
    """Functions, classes and variables, and the attributes that are assigned on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr


def accessed_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|has|set)attr", ast.unparse(node.func)
        ):
            yield str(getattr(node.args[1], "value", ""))


def is_undocumented(name):
    return name in UNDOCUMENTED_MODULES or is_private(name.rpartition(".")[2])


def framework_modules(tree):
    """The frameworks' modules, and their private names, that are imported or looked up."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module)
            names += filter(is_undocumented, (f"{node.module}.{each.name}" for each in node.names))
        elif isinstance(node, ast.Attribute):
            dotted = re.sub(r"^dist\.", "torch.distributed.", ast.unparse(node))
            names += [dotted] if dotted in UNDOCUMENTED_MODULES else []
        elif isinstance(node, ast.Call | ast.Subscript):
            is_call = isinstance(node, ast.Call)
            lookup, keys = (node.func, node.args) if is_call else (node.value, [node.slice])
            if re.search(r"(import_module|modules|modules\.get)$", ast.unparse(lookup)):
                names += [key.value for key in keys if isinstance(key, ast.Constant)]
    return {name for name in names if re.match(r"(torch|paddle|numpy|jax|cupy|mpi4py)\b", name)}


def checked_names():
    tables = [*ATTRIBUTES, *ATTRIBUTES.values(), *MENTIONS.values(), *map(" ".join, FRAMES)]
    names = set(re.findall(r"\w+", " ".join([*tables, *LATER_ATTRIBUTES.values()])))
    return names - {"_device", "_state"}  # They are modules, whose use `framework_modules` finds.


@pytest.fixture(scope="module")
def trees():
    paths = [*PACKAGE.rglob("*.py"), *PACKAGE.glob("*.pyi")]
    return {path: ast.parse(path.read_text("utf-8")) for path in paths}


@pytest.fixture(scope="module")
def our_names(trees):
    """The private names of our Python modules, and those of the extension."""
    names = {name for tree in trees.values() for name in defined_names(tree)}
    names |= {path.stem for path in PACKAGE.iterdir()}
    for path in PACKAGE.parent.glob("csrc/python/**/*.c"):
        names.update(re.findall(r'"(_\w+)"', path.read_text("utf-8")))
    return names - checked_names()


def private_uses(tree, our_names):
    accessed = set(accessed_names(tree))
    foreign = set(filter(is_private, accessed)) - our_names - STANDARD_LIBRARY
    overridden = set(filter(is_private, defined_names(tree))) & checked_names()
    modules = framework_modules(tree) - DOCUMENTED_MODULES
    return foreign | overridden | modules | (accessed & FRAME_INSPECTION)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("tensor._some_counter", "_some_counter"),
        ("module._parameters", "_parameters"),
        ("getattr(module, '_orig_mod', None)", "_orig_mod"),
        ("from torch.utils.weak import WeakIdRef", "torch.utils.weak"),
        ("from torch import _foreach_add", "torch._foreach_add"),
        ("sys.modules.get('paddle.base')", "paddle.base"),
        ("paddle.base.core.TCPStore", "paddle.base"),
        ("torch.utils.weak.WeakIdRef(tensor)", "torch.utils.weak"),
        ("from torch.distributed import distributed_c10d", C10D),
        ("frame.f_locals", "f_locals"),
        ("def _start_coalescing(self): ...", "_start_coalescing"),
    ],
)
def test_the_scan_finds_a_private_use(code, expected, our_names):
    assert expected in private_uses(ast.parse(code), our_names)


def test_only_the_adapters_use_private_interfaces(trees, our_names):
    found = {
        str(path.relative_to(PACKAGE)): sorted(uses)
        for path, tree in trees.items()
        if path not in ADAPTERS
        and (
            uses := private_uses(tree, our_names) - (PYTEST if "_testing" in path.parts else set())
        )
    }
    assert not found, "\n".join(f"{path} uses {uses}" for path, uses in found.items())


def test_no_private_name_of_ours_hides_a_use_of_torchs(trees, our_names):
    """The scan lets our own names pass. One that torch has too may be read only on `self`."""
    torch = pytest.importorskip("torch", reason="torch is not installed")
    in_both = set(filter(is_private, our_names)) & {*dir(torch.Tensor), *dir(torch.nn.Module())}
    found = [
        f"{path.relative_to(PACKAGE)}: {ast.unparse(node)}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in in_both and path not in ADAPTERS
        if ast.unparse(node.value) != "self"
    ]
    assert found == []


@pytest.mark.parametrize("path", ADAPTERS, ids=lambda path: path.stem)
def test_the_tables_list_every_private_name_of_an_adapter(path, trees, our_names):
    tree = trees[path]
    strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    names = {*accessed_names(tree), *(each for each in strings if isinstance(each, str))}
    unlisted = set(filter(is_private, names)) - our_names - checked_names() - FRAME_INSPECTION
    assert unlisted <= {"__ref", "_mean", "_variance"}  # These have tests of their own, above.
    assert framework_modules(tree) <= {*DOCUMENTED_MODULES, *ATTRIBUTES}
