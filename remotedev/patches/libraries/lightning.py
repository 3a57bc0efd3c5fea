"""Lightning's Trainer and Fabric, under either of their package names."""

import functools
import importlib
import inspect
import os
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


def _register(package: str, registry_name: str) -> None:
    registry = getattr(importlib.import_module(f"{package}.accelerators"), registry_name)
    if TYPE.name not in registry:
        registry.register(TYPE.name, _classes(package)[0], description="A remotedev device")


@around
def start_connector(original: Any, connector: Any, *args: Any, **kwargs: Any) -> None:
    _register(_package_of(connector, ".trainer."), "AcceleratorRegistry")
    connector.was_told_where = kwargs.get("accelerator", "auto") not in ("auto", "gpu")
    original(connector, *args, **kwargs)


@around
def choose_precision(original: Any, connector: Any) -> Any:
    """For a CPU it swaps float16 for bfloat16, and warns. The model may yet turn out remote."""
    asked = vars(connector)["_precision_flag"]
    if vars(connector)["_accelerator_flag"] == TYPE.name and _makes_mixed(connector, asked):
        return _mixed(_package_of(connector, ".trainer."), asked)
    if connector.was_told_where or not _makes_mixed(connector, asked):
        return original(connector)
    with warnings.catch_warnings(record=True) as connector.cpu_warnings:
        warnings.simplefilter("always")
        plugin = original(connector)
    plugin.asked_precision = asked
    return plugin


def _makes_mixed(connector: Any, precision: str) -> bool:
    plugins = map(vars(connector).get, ("_precision_plugin_flag", "_precision_instance"))
    return precision in ("16-mixed", "bf16-mixed") and not any(plugins)


def _mixed(package: str, precision: str) -> Any:
    scaler = torch.amp.GradScaler(TYPE.name) if precision == "16-mixed" else None
    return importlib.import_module(f"{package}.plugins").MixedPrecision(
        precision, TYPE.name, scaler
    )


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
            device = None
    elif device == trainer.strategy.root_device:
        device = None
    held_back = vars(connector).pop("cpu_warnings", ())
    if device:
        precision = _precision_there(package, trainer.precision_plugin)
        connector.accelerator = accelerator()
        connector.strategy = strategy(
            device, connector.accelerator, trainer.strategy.checkpoint_io, precision
        )
        connector.strategy.connect(model)
    else:
        for each in held_back:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    return original(trainer, model, *args, **kwargs)


def _precision_there(package: str, plugin: Any) -> Any:
    mixed = importlib.import_module(f"{package}.plugins").MixedPrecision
    if type(plugin) is not mixed or plugin.device == TYPE.name:
        return plugin
    return _mixed(package, getattr(plugin, "asked_precision", plugin.precision))


@around
def start_fabric(original: Any, connector: Any, *args: Any, **kwargs: Any) -> None:
    """Fabric places the model itself, so it takes the current remote device as it would a GPU."""
    package = _package_of(connector, ".connector")
    _register(package, "ACCELERATOR_REGISTRY")
    call = inspect.signature(original).bind(connector, *args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    # Its command line passes these in the environment.
    is_launched = any(f"LT_{name}" in os.environ for name in ("ACCELERATOR", "DEVICES", "STRATEGY"))
    is_single = given["strategy"] == "auto" and given["num_nodes"] == 1 and not is_launched
    is_unplaced = given["accelerator"] in ("auto", "gpu") and given["devices"] in ("auto", 1, "1")
    if is_single and is_unplaced and targets.open_sessions():
        given["accelerator"] = TYPE.name
    if given["accelerator"] == TYPE.name and given["strategy"] == "auto":
        [index] = _parse_devices(given["devices"])
        single = importlib.import_module(f"{package}.strategies").SingleDeviceStrategy
        given["strategy"] = single(targets.resolve(index).local)
    original(*call.args, **call.kwargs)


@around
def choose_fabric_precision(original: Any, connector: Any) -> Any:
    """It would autocast for CUDA, which leaves remote tensors in float32."""
    asked = vars(connector)["_precision_input"]
    if vars(connector)["_accelerator_flag"] == TYPE.name and _makes_mixed(connector, asked):
        return _mixed(_package_of(connector, ".connector"), asked)
    return original(connector)
