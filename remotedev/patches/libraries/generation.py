"""Transformers' `generate`, which would wait after each token to learn whether to stop.

We queue the next steps while that answer is on its way, and undo those that came after the stop.
"""

import math
import threading
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ...native.base import is_remote
from ...session import waits
from ...tensors.storage import owner_of, session_of
from ...transfer.downloads import Arriving
from ...wire.messages import KeepRandom
from ..patch import around
from . import generation_limits as limits

# Enough steps are queued to fill a round trip at this pace. More would only be wasted at the end.
_STEP_SECONDS = 0.008
_MOST_STEPS_AHEAD = 32


class _Step:
    def __init__(self, finished: Tensor, tokens: Tensor | None) -> None:
        target = owner_of(finished)
        self._session, self._device = target.session, str(target.device)
        self._random_state = self._session.new_handle(self)
        self._session.submit(KeepRandom(self._device, self._random_state, restores=False))
        self._ops_of_others = self._session.ops_of_others()
        self.tokens = None if tokens is None else Arriving(tokens)
        self.finished = Arriving(finished)

    def restore_random_state(self) -> None:
        # Another thread's draws must not come again. Their order was a race anyway.
        if self._session.ops_of_others() == self._ops_of_others:
            self._session.submit(KeepRandom(self._device, self._random_state, restores=True))


class _Lookahead:
    """One call of the decoding loop."""

    def __init__(self, model: Any, config: Any, max_length: int, inputs: dict[str, Any]) -> None:
        self._model, self._config, self._max_length = model, config, max_length
        self._inputs = inputs
        self._cache = limits.growing_part(inputs["cache"])
        self._is_cache_returned = bool(
            config.return_dict_in_generate or getattr(inputs["cache"], "_is_user_defined", False)
        )
        self._cached_before = self._cache.get_seq_length()
        self._local_random_state = torch.get_rng_state()
        self._due: deque[_Step] = deque()
        self._finished: Tensor | None = None
        self._depth = 0
        self._last_length = 0.0  # The longest sequence that a step which is undone may make.
        self.undone = 0
        self.mask = inputs.get("attention_mask")  # An encoder's, where the model has one.
        self.has_padding: bool | None = None  # None while that is unknown.
        self.is_seq2seq = bool(model.config.is_encoder_decoder)

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        """As a logits processor. Sampling from the NaNs of an extra step would be an error."""
        return scores if self._finished is None else scores.masked_fill(self._finished, 0)

    def should_stop(self, streamer: Any, unfinished: Tensor, tokens: Tensor, length: int) -> bool:
        is_first, self._finished = self._finished is None, unfinished.max() == 0
        self._due.append(_Step(self._finished, None if streamer is None else tokens))
        if is_first:
            return self._first_step(streamer, length)
        owner_of(unfinished).session.flush()
        depth = self._depth if length < self._last_length else 0
        while len(self._due) > depth or (
            len(self._due) > 1 and self._due[0].finished.has_arrived()
        ):
            if self._take_oldest(streamer):
                return True
        return length >= self._max_length

    def _first_step(self, streamer: Any, length: int) -> bool:
        """It is waited for. Its reply, and what it did here, say how far we may run ahead."""
        model, mask = self._model, self.mask
        positions = self._inputs.get("decoder_position_ids" if self.is_seq2seq else "position_ids")
        wanted = {
            "pad": self._config._pad_token_tensor,
            "position": None if positions is None else positions.max(),
            "padding": (mask == 0).any() if torch.is_tensor(mask) and mask.dim() == 2 else None,
        }
        assert self._finished is not None
        device, session = self._finished.device, owner_of(self._finished).session
        asked = {name: Arriving(x.to(device)) for name, x in wanted.items() if x is not None}
        is_plain = torch.equal(self._local_random_state, torch.get_rng_state())
        ops = session.ops(session.thread())
        if self._take_oldest(streamer):
            return True
        is_plain &= ops == session.ops(session.thread())  # The streamer may use the device.
        facts = {name: int(each.result(counted=False).max()) for name, each in asked.items()}
        is_plain &= self._cache.get_seq_length() > self._cached_before  # The model did use it.
        if is_plain and limits.can_embed(model, facts.get("pad", 0)):
            left = limits.steps_left(
                model, self._cache, facts.get("position", 0), is_returned=self._is_cache_returned
            )
            self._last_length = min(length + left, self._max_length)
            self._depth = min(1 + math.ceil(session.round_trip / _STEP_SECONDS), _MOST_STEPS_AHEAD)
            self.has_padding = bool(facts["padding"]) if "padding" in facts else None
        return False

    def _take_oldest(self, streamer: Any) -> bool:
        step = self._due.popleft()
        if self._due and not step.finished.has_arrived():
            # The worker has more to do meanwhile, so this is no round trip.
            with waits.waiting("backpressure"):
                step.finished.result(counted=False)
        is_last = bool(step.finished.result(counted=not self._due))
        if step.tokens:
            tokens = step.tokens.result(counted=False)
            try:
                streamer.put(tokens)
            except BaseException:  # Programs cancel a generation in this way.
                self._go_back_to(step)
                raise
        if is_last:
            self._go_back_to(step)
        return is_last

    def _go_back_to(self, step: _Step) -> None:
        self.undone = len(self._due)
        if self.undone:
            step.restore_random_state()
            for layer in self._cache.layers if self._is_cache_returned else ():
                if layer.is_initialized:
                    layer.crop(-self.undone)
                    layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()


class _ThreadState(threading.local):
    current: _Lookahead | None = None


_thread = _ThreadState()


def _lookahead_for(
    model: Any, input_ids: Tensor, processors: Any, criteria: Any, config: Any, inputs: Any
) -> _Lookahead | None:
    if (
        not session_of(input_ids)
        or inputs.get("synced_gpus")
        or config.is_assistant
        or criteria.max_length is None
        or (inputs.get("streamer") is not None and limits.was_given_steps())
        or any(parameter.device != input_ids.device for parameter in model.parameters())
        or not limits.can_undo(
            model, limits.growing_part(inputs.get("cache")), [*processors, *criteria]
        )
    ):
        return None
    return _Lookahead(model, config, criteria.max_length, inputs)


@around
def sample(original: Any, model: Any, /, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    names = "logits_processor", "stopping_criteria", "generation_config"
    processors, criteria, config = map(kwargs.get, names)
    outer, ahead = _thread.current, None
    if not args and "cache" in kwargs:
        ahead = _lookahead_for(model, input_ids, processors, criteria, config, kwargs)
    if ahead and kwargs["generation_config"].do_sample:
        given = kwargs["logits_processor"]
        kwargs["logits_processor"] = type(given)([*given, ahead])
    try:
        _thread.current = ahead
        result = original(model, input_ids, *args, **kwargs)
    finally:
        _thread.current = outer
    if ahead and ahead.undone:  # Transformers has cut them off by slicing.
        if isinstance(result, Tensor):
            return result.contiguous()
        result.sequences = result.sequences.contiguous()
    return result


@around
def prepare_tokens(original: Any, model: Any, config: Any, /, *args: Any, **kwargs: Any) -> None:
    """It checks the special tokens once they are tensors, which is free on the CPU."""
    if not is_remote(device := kwargs.get("device")):
        return original(model, config, *args, **kwargs)  # type: ignore[no-any-return]
    original(model, config, *args, **kwargs | {"device": "cpu"})
    for name, value in list(vars(config).items()):
        if name.endswith("_token_tensor") and value is not None:
            setattr(config, name, value.to(device))


@around
def check_stop(original: Any, check: Any, *args: Any, **kwargs: Any) -> Any:
    if ahead := _thread.current:
        return ahead.should_stop(check.streamer, *args, **kwargs)
    return original(check, *args, **kwargs)


@around
def count_undone(original: Any, check: Any) -> Any:
    return _thread.current.undone if _thread.current else original(check)


@around
def ignore_causal_mask(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It would ask at every step whether there is padding. A prompt's padding never goes away."""
    ahead = None if torch.compiler.is_compiling() else _thread.current
    if ahead and ahead.has_padding and not ahead.is_seq2seq:
        match args:
            case (Tensor() as mask, 1, int(keys), *_) if keys == mask.shape[-1]:
                return False  # It is one new token, which attends to the whole sequence.
    return original(*args, **kwargs)


@around
def bidirectional_mask(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It would ask at every step whether the encoder's input has padding."""
    ahead = None if torch.compiler.is_compiling() else _thread.current
    if ahead and ahead.has_padding is not None and kwargs.get("attention_mask") is ahead.mask:
        if ahead.has_padding:
            kwargs["allow_is_bidirectional_skip"] = False
        elif (keys := kwargs.get("encoder_hidden_states")) is not None:
            if keys.shape[:2] == kwargs["attention_mask"].shape:  # A shorter one gets padding.
                kwargs["attention_mask"] = None
    return original(*args, **kwargs)
