"""Models that need only torch, and their training steps."""

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 128


class ResidualBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.GroupNorm(4, width),
        )

    def forward(self, x):
        return F.silu(x + self.layers(x))


class DecoderBlock(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.RMSNorm(width), dropout
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        # Heads of 64 suit every fused attention kernel.
        q, k, v = self.project(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, width, depth, dropout):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, width), nn.Linear(width, CLASSES)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.05)
        self.blocks = nn.Sequential(*(DecoderBlock(width, dropout) for _ in range(depth)))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens))).flatten(0, 1)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(width, width, 2), nn.GRU(width, width, bidirectional=True)
        self.head = nn.Linear(2 * width, CLASSES)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0].mean(0))


# Each gives a model, its inputs and their labels. Large sizes keep a GPU busy, for timing.


def convnet(is_large=False):
    width, depth, batch, size = (128, 8, 64, 128) if is_large else (16, 1, 8, 16)
    model = nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        nn.MaxPool2d(2),
        *(ResidualBlock(width) for _ in range(depth)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, CLASSES),
    ).to(memory_format=torch.channels_last)
    images = torch.randn(batch, size, size, 3).permute(0, 3, 1, 2)
    return model, images, torch.randint(CLASSES, (batch,))


def transformer(is_large=False, dropout=0.1):
    width, depth, batch, length = (768, 6, 8, 1024) if is_large else (128, 1, 2, 64)
    tokens = torch.randint(CLASSES, (batch, length))
    return Decoder(width, depth, dropout), tokens, tokens.roll(-1, 1).flatten()


def recurrent(is_large=False):
    width, batch, length = (512, 64, 100) if is_large else (16, 4, 6)
    return Recurrent(width), torch.randn(length, batch, width), torch.randint(CLASSES, (batch,))


def mlp(is_large=False):
    """Always small, so that its time is the host's."""
    layers = nn.Linear(64, 384), nn.GELU(), nn.Dropout(0.1), nn.Linear(384, CLASSES)
    return nn.Sequential(*layers), torch.randn(32, 64), torch.randint(CLASSES, (32,))


MODELS = {make.__name__: make for make in (convnet, transformer, recurrent, mlp)}


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


class Trainer:
    def __init__(self, side, model, inputs, labels, dtype=torch.float32, **adam):
        self.side, self.dtype = side, dtype
        self.model = self.forward = model.to(side.device)
        self.inputs, self.labels = inputs.to(side.device), labels.to(side.device)
        self.initial_weights = flat(model.parameters())
        # With the usual epsilon, Adam takes a full step on a gradient that is only noise.
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3, **adam)
        # The usual first scale overflows, and near that edge noise decides whether a step counts.
        self.scaler = torch.amp.GradScaler(side.type, 128.0, enabled=dtype is torch.float16)
        torch.manual_seed(1)  # On a native CPU, making the model drew from the device's generator.

    def backward(self, inputs, labels):
        self.optimizer.zero_grad()
        with torch.autocast(self.side.type, self.dtype, enabled=self.dtype is not torch.float32):
            outputs = self.forward(inputs)
            loss = F.cross_entropy(outputs, labels)
        self.scaler.scale(loss).backward()
        self.outputs_dtype = outputs.dtype
        return loss.detach()

    def update(self):
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def step(self):
        loss = self.backward(self.inputs, self.labels)
        self.update()
        return loss

    def results(self, losses):
        """A wrong update would be lost in the norm of the weights, so this gives their change."""
        return {
            "losses": torch.stack(losses),
            "dtype of the outputs": self.outputs_dtype,
            "gradients": flat(weight.grad for weight in self.model.parameters()),
            "change of the weights": flat(self.model.parameters()) - self.initial_weights,
            "buffers": list(self.model.buffers()),
            "scale": self.scaler.get_scale(),
        }
