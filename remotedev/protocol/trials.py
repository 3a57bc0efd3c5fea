"""Small models that `remotedev doctor --verify` runs through remotedev and inside the worker."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .tensors import to_bytes

_STEPS = 6
_CLASSES = 10
_BATCH = 32


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(100, 64)
        self.layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        self.head = nn.Linear(64, _CLASSES)

    def forward(self, x: Tensor) -> Any:
        tokens = (x.abs() * 99).long()
        return self.head(self.layer(self.embed(tokens), src_key_padding_mask=tokens > 94).mean(1))


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.gru = nn.LSTM(16, 32, 2, batch_first=True), nn.GRU(32, 32, batch_first=True)
        self.head = nn.Linear(32, _CLASSES)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.gru(self.lstm(x)[0])[0][:, -1])


def _convolutional() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3, padding="same"),
        nn.GroupNorm(4, 16),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, _CLASSES),
    )


def _with_dropout() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, _CLASSES))


# By name: the model, the shape of a sample, and whether it trains in mixed precision.
TRIALS: dict[str, tuple[Callable[[], nn.Module], torch.Size, bool]] = {
    "convolutional, with AMP": (_convolutional, torch.Size([3, 16, 16]), True),
    "attention": (_Attention, torch.Size([24]), False),
    "recurrent": (_Recurrent, torch.Size([12, 16]), False),
    "seeded dropout": (_with_dropout, torch.Size([32]), False),
}


def _even_numbers(shape: torch.Size, salt: int) -> Tensor:
    """Spread over -1 to 1. Two machines' random numbers need not agree, and these do."""
    places = torch.arange(shape.numel()) + 7919 * salt
    return ((places * places % 10007 * 31 + places) % 2001 - 1000).div(1000).view(shape)


def _train_and_evaluate(name: str, device: Any, kind: str) -> Tensor:
    make_model, shape, mixed = TRIALS[name]
    model = make_model()
    with torch.no_grad():
        for salt, parameter in enumerate(model.parameters()):
            parameter.copy_(_even_numbers(parameter.shape, salt) / parameter[0].numel() ** 0.5)
    model.to(device)
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    device_type, low = torch.device(device).type, torch.bfloat16 if kind == "cpu" else torch.float16
    scaler = torch.amp.GradScaler(device_type, 256.0, enabled=mixed)
    results = []
    for step in range(_STEPS):
        inputs = _even_numbers(torch.Size([_BATCH, *shape]), step).to(device)
        labels = (torch.arange(_BATCH) * (step + 3) % _CLASSES).to(device)
        optimizer.zero_grad()
        with torch.autocast(device_type, low, enabled=mixed):
            loss = functional.cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        results.append(loss.detach())
    with torch.no_grad():
        results += model.eval()(inputs), *model.parameters()
        return torch.cat([result.flatten().float() for result in results]).cpu()


def run(name: str, device: Any, kind: str) -> tuple[Tensor, float]:
    """The losses, predictions and weights, and the seconds of a warm run.

    `kind` is the type of the device that really computes.
    """
    _train_and_evaluate(name, device, kind)
    start = time.perf_counter()
    return _train_and_evaluate(name, device, kind), time.perf_counter() - start


def run_for_reply(name: str, device: str) -> tuple[bytearray, float]:
    values, seconds = run(name, device, torch.device(device).type)
    return to_bytes(values), seconds
