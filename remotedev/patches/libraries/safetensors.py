"""safetensors, whose Rust refuses a device that it does not know."""

from typing import Any

import torch

from ...native.base import is_remote
from ...transfer import hub_files, weight_cache


class _Moving:
    """A file or a slice of one, read on the CPU, whose tensors come out on the device."""

    def __init__(self, source: Any, device: torch.device) -> None:
        self._source, self._device = source, device

    def __enter__(self) -> "_Moving":
        self._source.__enter__()
        return self

    def __exit__(self, *details: Any) -> Any:
        return self._source.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        return weight_cache.during(weight_cache.Load(), lambda: tensor.to(self._device))

    def __getitem__(self, key: Any) -> Any:
        return self._moved(self._source[key])

    def get_tensor(self, name: str) -> Any:
        return self._moved(self._source.get_tensor(name))

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._source.get_slice(name), self._device)


def accept_remote_devices(original: Any) -> Any:
    class Opening(type):
        def __call__(
            cls, filename: Any, framework: str, device: Any = "cpu", **options: Any
        ) -> Any:
            hub_files.note_opened(filename)
            if not is_remote(device):
                return original(filename, framework, device, **options)
            return _Moving(original(filename, framework, "cpu", **options), torch.device(device))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, (original, _Moving))

    return Opening("safe_open", (), {"__doc__": original.__doc__, "__module__": "safetensors"})
