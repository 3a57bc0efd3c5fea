"""Hugging Face transformers."""

import importlib
from typing import Any

from ...runtime.device_module import devices
from ...tensors import targets
from ...tensors.targets import TYPE
from ..patch import around
from . import random_state
from .models import device_of


@around
def kernelize(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    placed = (kwargs.get("device_map") or {}).values()
    is_remote = any(str(device).startswith(TYPE.name) for device in placed) or device_of(model)
    return None if is_remote else original(model, *args, **kwargs)


@around
def supports_bf16(original: Any) -> bool:
    return bool(original()) or (targets.resolve().is_open and devices.is_bf16_supported())


@around
def start_trainer(
    original: Any, trainer: Any, model: Any = None, args: Any = None, *more: Any, **kwargs: Any
) -> None:
    """It trains where the model is. Left alone, it takes this machine, and Accelerate a worker."""
    args = args or importlib.import_module("transformers").TrainingArguments("tmp_trainer")
    if device := device_of(model):
        if args.use_cpu:
            raise ValueError(
                f"the model is on {device}, but TrainingArguments has use_cpu=True. "
                "Leave that out to train on the device, or call model.cpu()."
            )
        args.device  # noqa: B018 - it is worked out at its first use, and kept
        vars(args).update(_setup_devices=device, _n_gpu=1)
        devices.set_device(device)
    state = getattr(args, "distributed_state", None)
    if state and TYPE.name in (args.device.type, state.device.type):
        state.device = args.device
    original(trainer, model, args, *more, **kwargs)


@around
def start_pipeline(original: Any, pipeline: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    is_unplaced = kwargs.get("device") is None and not getattr(model, "hf_device_map", None)
    if is_unplaced and (device := device_of(model)):
        kwargs["device"] = device
    original(pipeline, model, *args, **kwargs)


@around
def save_rng_state(original: Any, trainer: Any, folder: str) -> None:
    original(trainer, folder)
    if trainer.args.device.type == TYPE.name:
        random_state.save(folder, trainer.args.device)


@around
def load_rng_state(original: Any, trainer: Any, folder: str | None) -> None:
    original(trainer, folder)
    if folder and trainer.args.device.type == TYPE.name:
        random_state.load(folder, trainer.args.device)
