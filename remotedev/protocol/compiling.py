"""The private names of torch's compiler that the worker uses."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

from .graphs import Effects
from .internals import memory_of, private


def marked_static(tensor: torch.Tensor, dims: Sequence[int], *, address: bool) -> torch.Tensor:
    """An alias for which the compiler takes these dimensions, or the address, as constant."""
    alias = tensor.detach()
    vars(alias)["_dynamo_static_indices"] = set(dims)
    if address:
        vars(alias)["_dynamo_static_input_type"] = "unguarded"
    return alias


def inductor_compile() -> Callable[..., Any]:
    """For a graph of ATen's ops. Importing it also defines the ops that its decompositions use."""
    private("torch._inductor.inductor_prims.fma")
    return private("torch._inductor.compile")  # type: ignore[no-any-return]


def triton_table() -> Any:
    return private("torch._higher_order_ops.triton_kernel_wrap.kernel_side_table")


def _known(name: str, settings: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The client's torch may have settings that this one lacks."""
    return {key: value for key, value in settings[name].items() if key in private(name)._config}


def compile_whole(
    graph: torch.fx.GraphModule,
    examples: list[Any],
    positions: list[Any],
    options: dict[str, Any],
    settings: dict[str, dict[str, Any]],
) -> tuple[Callable[..., Any], Effects | None]:
    """Inside a backend of Dynamo's. `positions` gives the number to report for each example.

    There are no effects if the graph needs more of autograd than a node with new outputs.
    """
    module, halves = private("torch._inductor.compile_fx"), []
    partition = module.partition_fn

    def watched(*args: Any, **kwargs: Any) -> Any:
        forward, backward = found = partition(*args, **kwargs)
        given = [node.meta.get("val") for node in forward.graph.find_nodes(op="placeholder")]
        kept = [
            getattr(node, "meta", {}).get("val") for node in forward.graph.output_node().args[0]
        ]
        gradients = [each is not None for each in backward.graph.output_node().args[0]]
        values = (node.meta.get("val") for node in backward.graph.output_node().all_input_nodes)
        if any(getattr(value, "is_sparse", False) for value in values):
            raise NotImplementedError("a gradient is sparse")
        halves.append((list(map(_memory, given)), set(map(_memory, kept)) - {None}, gradients))
        return found

    inductor = private("torch._TorchCompileInductorWrapper")(None, options, None)
    inductor.config = _known("torch._inductor.config", settings) | inductor.config
    # That cache's key would be the same for every graph, since it cannot see into the one node.
    tracing = _known("torch._functorch.config", settings) | {"enable_autograd_cache": False}
    with private("torch._functorch.config").patch(tracing):
        with mock.patch.object(module, "partition_fn", watched):
            compiled = inductor(graph, examples)
    facts = private("torch._guards.TracingContext").get().fw_metadata
    if not facts or facts.tokens or len(facts.input_info) != len(positions) or not _is_plain(facts):
        return compiled, None
    given, kept, gradients = halves[-1] if halves else ([], set(), [])
    inputs = list(zip(positions, facts.input_info, strict=True))
    is_on = facts.grad_enabled_mutation
    return compiled, Effects(
        written=[n for n, x in inputs if x.mutates_data],
        versioned=[n for n, x in inputs if x.mutates_data and not x.mutations_hidden_from_autograd],
        leaves=[n for n, has_one in zip(positions, gradients, strict=False) if has_one],
        saved=[n for n, memory in zip(positions, given, strict=False) if memory in kept],
        tracked=[output.requires_grad for output in facts.output_info],
        grad_enabled=torch.is_grad_enabled() if is_on is None else is_on,
    )


def _memory(value: Any) -> int | None:
    return memory_of(value) if torch.is_tensor(value) else None


def _is_plain(facts: Any) -> bool:
    def is_followed(x: Any) -> bool:
        is_hidden = x.mutations_hidden_from_autograd or x.mutations_under_no_grad_or_inference_mode
        return bool(x.mutates_data and x.requires_grad and not is_hidden)

    kinds = {output.output_type.name for output in facts.output_info}
    return kinds <= {"non_alias", "unsafe_view_alias"} and not any(
        x.mutates_metadata or x.mutation_inductor_storage_resize or is_followed(x)
        for x in facts.input_info
    )
