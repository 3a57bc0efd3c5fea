"""The private names of torch that both ends use. The client's own are in `remotedev.internals`."""

import importlib
import operator
import re
from collections.abc import Callable
from typing import Any

import torch

OLDEST_TORCH = (2, 10)


def torch_version(version: str | None = None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version or torch.__version__)[:2]))


def torch_version_problem() -> str | None:
    if torch_version() >= OLDEST_TORCH:
        return None
    oldest = ".".join(map(str, OLDEST_TORCH))
    return (
        f"remotedev needs torch {oldest} or newer, and found torch {torch.__version__}. "
        f"Upgrade with: pip install 'torch>={oldest}'"
    )


def private(name: str) -> Any:
    """The object at a dotted name, or an error that says which name torch has dropped."""
    parts = name.split(".")
    found = importlib.import_module(parts[0])
    try:
        for depth, part in enumerate(parts[1:], 2):
            if not hasattr(found, part):
                importlib.import_module(".".join(parts[:depth]))
            found = getattr(found, part)
    except (AttributeError, ImportError) as error:
        raise ImportError(
            torch_version_problem()
            or f"remotedev uses {name}, which torch {torch.__version__} lacks. "
            "Upgrade remotedev, or install an older torch."
        ) from error
    return found


aten: Any = torch.ops.aten

all_op_names = private("torch._C._dispatch_get_all_op_names")
describe_op = private("torch._C._dispatch_dump")
DispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode")
set_conj = private("torch._C._set_conj")
set_neg = private("torch._C._set_neg")
pytree_nodes = private("torch.utils._pytree.SUPPORTED_NODES")
tree_leaves = private("torch.utils._pytree.tree_leaves")
tree_map = private("torch.utils._pytree.tree_map")
version_of: Callable[[torch.Tensor], int] = private("torch.Tensor._version").__get__
storage_identity: Callable[[Any], int] = private("torch.UntypedStorage._cdata").__get__
tensor_identity = private("torch._C.TensorBase._cdata").__get__
torch_commit = private("torch.version.git_version")
schema_of = operator.attrgetter("_schema")
unsafe_view = private("torch.ops.aten._unsafe_view.default")

coo_indices = private("torch.Tensor._indices")
coo_values = private("torch.Tensor._values")
nested_from_buffer = private("torch._nested_view_from_buffer")
nested_tables = [
    private("torch.Tensor._nested_tensor_size"),
    private("torch.Tensor._nested_tensor_strides"),
    private("torch.Tensor._nested_tensor_storage_offsets"),
]
sparse_mm_reduce = private("torch.ops.aten._sparse_mm_reduce_impl.default")
fused_attention_choice = private("torch._fused_sdp_choice")

_run_engine = private("torch.autograd.graph._engine_run_backward")

is_profiling = private("torch._C._autograd._profiler_enabled")
enable_recording = private("torch._C._autograd._enable_record_function")
get_precision = private("torch._C._get_fp32_precision_getter")
set_precision = private("torch._C._set_fp32_precision_setter")


def flag(name: str, setter: str | None = None) -> tuple[Any, Any]:
    """The getter and setter of one of torch's global switches."""
    return private(f"torch._C._get_{name}"), private(f"torch._C._set_{setter or name}")


own_parameters = operator.attrgetter("_parameters")
own_buffers = operator.attrgetter("_buffers")
own_children = operator.attrgetter("_modules")
unsaved_buffers = operator.attrgetter("_non_persistent_buffers_set")
state_hooks = operator.attrgetter(
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
module_hooks = operator.attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
gradient_hooks = operator.attrgetter(*GRADIENT_HOOKS)
has_global_module_hooks = private("torch.nn.modules.module._has_any_global_hook")
set_versions = private("torch._C._autograd._unsafe_set_version_counter")
einsum_flags: dict[str, Any] = vars(private("torch.backends.opt_einsum.m"))
STATE_METHODS = ("state_dict", "get_extra_state", "_save_to_state_dict", "_load_from_state_dict")


def native_callable(op: Any) -> Callable[..., Any]:
    """An operator without its Python wrapper."""
    found: Callable[..., Any] = op._op
    return found


def run_backward(roots: list[Any], seeds: list[Any], keep: bool, wanted: list[Any]) -> Any:
    """The gradients of `wanted`. With none, they accumulate. The engine checks the seeds itself."""
    arguments = tuple(roots), tuple(seeds), keep, False, tuple(wanted)
    return _run_engine(*arguments, allow_unreachable=True, accumulate_grad=not wanted)


def makes_sparse_gradient(node: Any) -> bool:
    return bool(getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False))


def memory_of(tensor: torch.Tensor) -> int:
    """The same for all views of one storage."""
    return storage_identity(tensor.untyped_storage())


def owners_of(tensor: Any) -> int:
    """It grows when compiled code keeps the tensor, or a view of it."""
    return int(tensor._use_count() + torch._C._storage_Use_Count(memory_of(tensor)))


def higher_order_op(name: str) -> Any:
    for module in "flex_attention", "triton_kernel_wrap", "wrap":
        importlib.import_module(f"torch._higher_order_ops.{module}")
    return getattr(torch.ops.higher_order, name)


def pack_for_cudnn(weights: list[torch.Tensor], mode: str, *shape: Any) -> None:
    """Point `weights` at copies of themselves in one buffer, laid out as cuDNN wants."""
    if torch.backends.cudnn.is_acceptable(weights[0]):
        code = importlib.import_module("torch.backends.cudnn.rnn").get_cudnn_mode(mode)
        per_layer, input_size, *rest = shape
        private("torch._cudnn_rnn_flatten_weight")(weights, per_layer, input_size, code, *rest)


def gloo_group(store: Any, rank: int, size: int, address: str, to_meet: Any, timeout: Any) -> Any:
    """It listens on `address` alone."""
    kind = torch.distributed.ProcessGroupGloo
    options = kind._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [kind.create_device(hostname=address)], to_meet
    group = kind(store, rank, size, options)
    (getattr(group, "set_timeout", None) or group._set_default_timeout)(timeout)
    return group


def nccl_group(store: Any, rank: int, size: int, timeout: Any) -> Any:
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return torch.distributed.ProcessGroupNCCL(store, rank, size, options)


def collective_options(name: str, op: str, root: int = 0) -> Any:
    kind = name.title().replace("_", "").replace("AllR", "Allr").replace("AllG", "Allg")
    options = getattr(torch._C._distributed_c10d, f"{kind}Options")()
    if hasattr(options, "reduceOp"):
        options.reduceOp = getattr(torch.distributed.ReduceOp, op)
    if hasattr(options, "rootRank"):
        options.rootRank = root
    return options


all_gather = operator.attrgetter("_allgather_base")
reduce_scatter = operator.attrgetter("_reduce_scatter_base")


def validate_sparse(tensor: torch.Tensor) -> None:
    """Raise if an index is out of bounds. Unsorted indices are let through, as torch lets them."""
    if tensor.layout is torch.sparse_coo:
        _validate_coo(coo_indices(tensor), coo_values(tensor), tensor.shape)
        return
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    starts = tensor.crow_indices() if by_row else tensor.ccol_indices()
    plain = tensor.col_indices() if by_row else tensor.row_indices()
    try:
        _validate_compressed(starts, plain, tensor.values(), tensor.shape, tensor.layout)
    except RuntimeError as error:
        if not re.search("sorted and distinct|contiguous|is_pinned", str(error)):
            raise


_validate_coo = private("torch._validate_sparse_coo_tensor_args")
_validate_compressed = private("torch._validate_sparse_compressed_tensor_args")
