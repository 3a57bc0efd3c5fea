"""Lightning, under either of its package names."""

import functools
import importlib
import warnings
from typing import Any

import torch

from ...runtime.device_module import devices, memory
from ...tensors import targets
from ...tensors.targets import TYPE
from ..patch import around
from .models import device_of


@functools.cache
def _classes(package: str) -> tuple[Any, Any]:
    """Its accelerator and strategy for a remote device."""
    accelerator: Any = importlib.import_module(f"{package}.accelerators").Accelerator
    single: Any = importlib.import_module(f"{package}.strategies").SingleDeviceStrategy

    class RemoteAccelerator(accelerator):  # type: ignore[misc]
        name = staticmethod(lambda: TYPE.name)
        is_available = staticmethod(lambda: bool(targets.open_sessions()))
        auto_device_count = staticmethod(lambda: 1)
        setup_device = staticmethod(devices.set_device)
        get_device_stats = staticmethod(memory.memory_stats)
        parse_devices = staticmethod(_parse_devices)

        @staticmethod
        def get_parallel_devices(indices: list[int]) -> list[torch.device]:
            return [targets.resolve(index).local for index in indices]

        def teardown(self) -> None:
            """The worker keeps its memory for the next run."""

    class RemoteStrategy(single):  # type: ignore[misc]
        def teardown(self) -> None:
            """The model stays where it is, or the next Trainer would take it for a local one."""
            self.precision_plugin.teardown()
            self.checkpoint_io.teardown()

    return RemoteAccelerator, RemoteStrategy


def _parse_devices(chosen: Any) -> list[int]:
    if isinstance(chosen, (list, tuple)) and len(chosen) == 1:
        return [targets.resolve(chosen[0]).index]
    if chosen not in (1, "1", "auto"):
        raise ValueError(f"Lightning trains on one remote device, not {chosen!r}. Pass [dev].")
    return [targets.resolve().index]


def _package_of(value: Any, inner: str) -> str:
    modules = (kind.__module__ for kind in type(value).__mro__)
    return next(
        name.partition(inner)[0] for name in modules if "lightning" in name and inner in name
    )


@around
def start_connector(original: Any, connector: Any, *args: Any, **kwargs: Any) -> None:
    package = _package_of(connector, ".trainer.")
    registry = importlib.import_module(f"{package}.accelerators").AcceleratorRegistry
    if TYPE.name not in registry:
        registry.register(TYPE.name, _classes(package)[0], description="A remotedev device")
    original(connector, *args, **kwargs)
    connector.was_told_where = kwargs.get("accelerator", "auto") not in ("auto", "gpu")


@around
def run_trainer(original: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    package = _package_of(trainer, ".trainer.trainer")
    accelerator, strategy = _classes(package)
    connector, device = vars(trainer)["_accelerator_connector"], device_of(model)
    if isinstance(trainer.accelerator, accelerator) and not isinstance(trainer.strategy, strategy):
        device = vars(connector)["_parallel_devices"][0]
    elif device and not isinstance(trainer.strategy, strategy):
        is_single = type(trainer.strategy) is strategy.__base__
        if getattr(connector, "was_told_where", False) or not is_single:
            _warn_of_move(
                device, trainer.strategy.root_device, "Leave out accelerator= and strategy="
            )
            device = None
    elif device == trainer.strategy.root_device:
        device = None
    if device:
        precision = _precision_there(package, trainer.precision_plugin)
        connector.accelerator = accelerator()
        connector.strategy = strategy(
            device, connector.accelerator, trainer.strategy.checkpoint_io, precision
        )
        connector.strategy.connect(model)
    return original(trainer, model, *args, **kwargs)


def _precision_there(package: str, plugin: Any) -> Any:
    mixed = importlib.import_module(f"{package}.plugins").MixedPrecision
    if type(plugin) is not mixed or plugin.device == TYPE.name:
        return plugin
    scaler = torch.amp.GradScaler(TYPE.name) if plugin.precision == "16-mixed" else None
    return mixed(plugin.precision, TYPE.name, scaler)


@around
def move_for_fabric(original: Any, fabric: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if (device := device_of(model)) and fabric.device.type != TYPE.name:
        _warn_of_move(device, fabric.device, "Pass move_to_device=False to its setup methods")
    return original(fabric, model, *args, **kwargs)


def _warn_of_move(source: torch.device, destination: torch.device, remedy: str) -> None:
    warnings.warn(
        f"Lightning is moving the model from {source} to this machine's {destination}, and will "
        f"run it here. {remedy} to keep it on the remote device.",
        stacklevel=2,
    )
