"""What is timed. Each function sets a program up on a device, and returns one run of it."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn

LANGUAGE_MODEL = "distilbert/distilgpt2"
MLP_STEPS = 100


def adds(device):
    def run():
        x = start
        for _ in range(1000):
            x = x + 1
        return x.sum().item()

    start = torch.zeros(16, device=device)
    return run


def reads(device):
    x = torch.ones(16, device=device)
    return lambda: [x.sum().item() for _ in range(200)][-1]


def masked_attention(device):
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 4, 16, 32).to(device) for _ in range(3))
    mask = torch.ones(16, 16, dtype=torch.bool).tril().to(device)

    def run():
        for _ in range(500):
            result = F.scaled_dot_product_attention(query, key, value, mask)
        return result.sum().item()

    return run


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def mlp_batch(device):
    data = torch.Generator().manual_seed(0)
    return torch.randn(64, 256, generator=data).to(device), torch.randint(
        10, (64,), generator=data
    ).to(device)


class Trainer:
    def __init__(self, model, batch, optimizer=torch.optim.SGD, forward=None):
        self.forward, self.batch = forward or model, batch
        self.optimizer = optimizer(model.parameters(), lr=1e-3)

    def step(self):
        x, y = self.batch
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.forward(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def repeat(step, count, read_every=1):
    def run():
        for number in range(1, count + 1):
            loss = step()
            if number % read_every == 0:
                value = float(loss)
        return value

    return run


def mlp_ops(device, read_every=1):
    return repeat(Trainer(mlp().to(device), mlp_batch(device)).step, MLP_STEPS, read_every)


def mlp_module(device):
    import remotedev

    return repeat(Trainer(remotedev.RemoteModule(mlp(), device), mlp_batch(device)).step, MLP_STEPS)


def mlp_compiled(device, backend="remote"):
    model = mlp().to(device)
    forward = torch.compile(model, backend=backend)
    return repeat(Trainer(model, mlp_batch(device), forward=forward).step, MLP_STEPS)


def replayed(step, device):
    """The step, captured. The first call is the eager one that a capture needs before it."""
    graph, losses = torch.remote.Graph(), []

    def run():
        if losses:
            graph.replay()
            return losses[0]
        loss = step()
        with torch.remote.device(device), torch.remote.graph(graph):
            losses.append(step())
        return loss

    return run


def mlp_replayed(device, read_every=1):
    step = replayed(Trainer(mlp().to(device), mlp_batch(device)).step, device)
    return repeat(step, MLP_STEPS, read_every)


def one_step(trainer):
    return trainer.step().item()


def mlp_whole(device):
    trainer = device.create(lambda on: Trainer(mlp().to(on), mlp_batch(on)), device)
    return repeat(lambda: device.run(one_step, trainer), MLP_STEPS)


def transformer_trainer(device):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(0, 1), nn.Linear(256, 10))
    batch = torch.randn(16, 64, 256).to(device), torch.randint(10, (16 * 64,)).to(device)
    return Trainer(model.to(device), batch, torch.optim.AdamW)


def transformer(device):
    return repeat(transformer_trainer(device).step, 3)


def language_model():
    from transformers import AutoModelForCausalLM

    # The loaded weights are mapped from a file and misaligned, which would slow only a local run.
    return copy.deepcopy(AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL))


def generate(model, device, new_shapes=True):
    # Far enough apart that no length of the cache comes twice either.
    lengths = itertools.count(5, 33) if new_shapes else itertools.repeat(128)

    def run():
        prompt = torch.arange(100, 100 + next(lengths))[None].to(device)
        options = {
            "max_new_tokens": 32,
            "min_new_tokens": 32,
            "do_sample": False,
            "pad_token_id": 0,
        }
        return model.generate(prompt, **options)[0, -32:].tolist()

    return run


def generate_by_ops(device, new_shapes=True):
    return generate(language_model().to(device), device, new_shapes)


def generate_in_one_call(device):
    return generate(device.create(language_model), device)


def wide_mlp(devices):
    import remotedev

    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.Tanh())]
    model = remotedev.DataParallel(nn.Sequential(*layers, nn.Linear(512, 10)), devices)
    batch = torch.randn(8192, 512).to(devices[0]), torch.randint(10, (8192,)).to(devices[0])
    return repeat(Trainer(model, batch).step, 2)


def large_model(name, device, compiled):
    """ResNet-50 or GPT-2 with random weights, in bfloat16 autocast."""
    import transformers

    torch.manual_seed(0)
    if name == "ResNet-50":
        model = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000)
        )
        x, y = torch.randn(64, 3, 224, 224), torch.randint(1000, (64,))
    else:
        config = transformers.GPT2Config(use_cache=False, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
        model = transformers.GPT2LMHeadModel(config)
        x, y = torch.randint(50257, (8, 512)), torch.randint(50257, (8 * 512,))
    device = torch.device(device)

    def forward(x):
        with torch.autocast(device.type, torch.bfloat16):
            return model(x).logits.flatten(0, -2).float()

    batch, forward = (x.to(device), y.to(device)), torch.compile(forward) if compiled else forward
    return repeat(Trainer(model.to(device), batch, forward=forward).step, 10, read_every=10)
