"""Says when extra steps of Transformers' `generate` can be undone without a trace.

It allows only what it knows. Code of the program's own could count the steps, or keep state.
"""

import inspect
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...protocol.internals import has_global_module_hooks, module_hooks

_KNOWN_CODE = "torch.nn.", "transformers.", "peft.", "bitsandbytes."
_KNOWN_ATTENTION = None, "eager", "sdpa", "flash_attention_2", "flash_attention_3"
_STATELESS = set(
    """EosTokenCriteria MaxLengthCriteria StopStringCriteria EncoderNoRepeatNGramLogitsProcessor
    EncoderRepetitionPenaltyLogitsProcessor EpsilonLogitsWarper EtaLogitsWarper
    ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor
    LogitNormalization MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor MinPLogitsWarper
    NoBadWordsLogitsProcessor NoRepeatNGramLogitsProcessor RepetitionPenaltyLogitsProcessor
    SequenceBiasLogitsProcessor SuppressTokensAtBeginLogitsProcessor SuppressTokensLogitsProcessor
    TemperatureLogitsWarper TopKLogitsWarper TopPLogitsWarper TypicalLogitsWarper""".split()
)
_CROPPABLE = {"DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer"}
_LENGTHS = "max_position_embeddings", "max_target_positions", "max_seq_len"
_RESERVED_POSITIONS = 2  # Some models count from their padding token.


def _is_one_of(value: object, names: set[str]) -> bool:
    return type(value).__module__.startswith("transformers.") and type(value).__name__ in names


def _code_of(module: nn.Module) -> Iterator[Any]:
    yield from (type(module), module.forward)
    for hooks in module_hooks(module)[:2]:
        yield from hooks.values()


def _is_stateless(module: nn.Module) -> bool:
    own, config = vars(module), vars(module).get("config")
    rope = str(own.get("rope_type"))  # Some kinds change their frequencies as the text grows.
    return (
        all(
            str(getattr(code, "__module__", "")).startswith(_KNOWN_CODE)
            for code in _code_of(module)
        )
        and "forward" not in own
        and not (module.training and list(module.buffers(recurse=False)))
        and not getattr(module, "_is_stateful", False)
        and not ("dynamic" in rope or "longrope" in rope)
        and getattr(config, "_attn_implementation", None) in _KNOWN_ATTENTION
    )


def growing_part(cache: Any) -> Any:
    return cache.self_attention_cache if _is_one_of(cache, {"EncoderDecoderCache"}) else cache


def can_undo(model: nn.Module, cache: Any, steps: list[Any]) -> bool:
    """`steps` are the logits processors and the stopping criteria."""
    return (
        _is_one_of(cache, _CROPPABLE)
        and not cache.offloading
        and all(_is_one_of(layer, _CROPPABLE) for layer in cache.layers)
        and all(_is_one_of(step, _STATELESS) for step in steps)
        and not has_global_module_hooks()
        and all(map(_is_stateless, model.modules()))
    )


def was_given_steps() -> bool:
    """Whether the program gave `generate` processors or criteria, which its streamer might edit.

    Transformers has merged them with its own by now, so only that call's frame can tell.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "generate":
        frame = frame.f_back
    return not frame or any(map(frame.f_locals.get, ("logits_processor", "stopping_criteria")))


def can_embed(model: Any, token: int) -> bool:
    """An extra step feeds the model its padding token, which a plain run might never do."""
    size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    return isinstance(size, int) and 0 <= token < size


def steps_left(model: Any, cache: Any, last_position: int, *, is_returned: bool) -> float:
    """How many more can be run and undone. A position beyond its table would be an error."""
    config, length = model.config.get_text_config(decoder=True), cache.get_seq_length()
    used = max(length, last_position + 1) + _RESERVED_POSITIONS
    limits = (getattr(config, name, None) for name in _LENGTHS)
    left = [limit - used for limit in limits if isinstance(limit, int)]
    if is_returned:  # What has slid out of a window is gone.
        left += [layer.sliding_window - 1 - length for layer in cache.layers if layer.is_sliding]
    return min(left, default=math.inf)
