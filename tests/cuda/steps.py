"""Steps of ordinary GPU programs, at real sizes. Each function builds a model and its step."""

import gc

import torch
import torch.nn.functional as F
from torch import nn

from .observing import count, recording, there, work


def training(model, loss_of, dev, optimizer, dtype=None, clip=False):
    kind = torch.device(dev).type
    scaler = torch.amp.GradScaler(kind, enabled=dtype is torch.float16)

    def step():
        optimizer.zero_grad()
        with torch.autocast(kind, dtype=dtype, enabled=dtype is not None):
            loss = loss_of()
        scaler.scale(loss).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    step.optimizer = optimizer
    return step


def blank(make, dev):
    """Some initialisations draw until they like the values, which here would never end."""
    with torch.device("meta"):
        return make().to_empty(device=dev)


def tokens(dev, *shape):
    return torch.randint(1000, shape).to(dev)


def step_resnet50_float16_with_uploads(dev, uploads=True):
    from torchvision.models import resnet50

    with torch.device(dev):
        model = resnet50().to(memory_format=torch.channels_last)
    images = torch.zeros(16, 3, 224, 224).contiguous(memory_format=torch.channels_last).pin_memory()
    labels = torch.zeros(16, dtype=torch.long).pin_memory()
    if not uploads:
        images, labels = images.to(dev), labels.to(dev)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)

    def loss_of():
        return F.cross_entropy(
            model(images.to(dev, non_blocking=True)), labels.to(dev, non_blocking=True)
        )

    return training(model, loss_of, dev, optimizer, torch.float16)


def step_mobilenet_float32(dev):
    from torchvision.models import mobilenet_v3_small

    with torch.device(dev):
        model, images = mobilenet_v3_small(), torch.randn(32, 3, 224, 224)
    labels = tokens(dev, 32)
    return training(
        model,
        lambda: F.cross_entropy(model(images), labels),
        dev,
        torch.optim.AdamW(model.parameters()),
    )


def causal_mask(dev, length):
    """Transformers reads a value on every step, unless it is given a whole mask."""
    return torch.ones(1, 1, length, length, dtype=torch.bool, device=dev).tril()


def step_gpt2_bfloat16(dev, reads=True):
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device(dev):
        model = GPT2LMHeadModel(GPT2Config(n_layer=2, use_cache=False))
    ids, mask = tokens(dev, 8, 1024), None if reads else causal_mask(dev, 1024)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def loss_of():
        return model(ids, attention_mask=mask, labels=ids).loss

    return training(model, loss_of, dev, optimizer, torch.bfloat16, clip=True)


def llama(dev):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 2}
    with torch.device(dev):
        return LlamaForCausalLM(
            LlamaConfig(num_attention_heads=16, num_key_value_heads=4, **sizes)
        ).bfloat16()


def step_llama_checkpointed(dev, reads=True):
    model, ids, mask = llama(dev), tokens(dev, 4, 2048), None if reads else causal_mask(dev, 2048)
    model.gradient_checkpointing_enable()

    def loss_of():
        return model(ids, attention_mask=mask, labels=ids, use_cache=False).loss

    return training(model, loss_of, dev, torch.optim.AdamW(model.parameters()), clip=True)


def step_llama_decoding(dev):
    model, prompt = llama(dev).eval(), tokens(dev, 1, 32)

    @torch.inference_mode()
    def step():
        out = model(prompt)
        for _ in range(4):
            out = model(out.logits[:, -1:].argmax(-1), past_key_values=out.past_key_values)

    return step


def step_encoder_with_padding(dev):
    with torch.device(dev):
        layer = nn.TransformerEncoderLayer(512, 8, activation="gelu", batch_first=True)
        model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        x, padding = torch.randn(32, 250, 512), torch.zeros(32, 250, dtype=torch.bool)
    optimizer = torch.optim.Adam(model.parameters())
    return training(
        model, lambda: model(x, src_key_padding_mask=padding).mean(), dev, optimizer, torch.bfloat16
    )


def step_vit_inference_float16(dev):
    from torchvision.models import vit_b_16

    model = blank(vit_b_16, dev).half().eval()
    images = torch.randn(32, 3, 224, 224, device=dev).half()
    return torch.no_grad()(lambda: model(images))


def step_lstm_language_model(dev):
    model = nn.ModuleList(
        [nn.Embedding(1000, 256), nn.LSTM(256, 512, 2, dropout=0.3), nn.Linear(512, 1000)]
    ).to(dev)
    ids = tokens(dev, 70, 32)

    def loss_of():
        return F.cross_entropy(model[2](model[1](model[0](ids))[0]).flatten(0, 1), ids.flatten())

    return training(model, loss_of, dev, torch.optim.Adam(model.parameters()), clip=True)


def step_recurrent_cells(dev):
    model = nn.ModuleList([nn.LSTMCell(128, 128), nn.GRUCell(128, 128)]).to(dev)
    x = torch.randn(10, 32, 128).to(dev)

    def loss_of():
        state = hidden = None
        for row in x:
            state = model[0](row, state)
            hidden = model[1](state[0], hidden)
        return hidden.sum()

    return training(model, loss_of, dev, torch.optim.RMSprop(model.parameters()))


def step_norms_and_dropout(dev):
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv2d(32, 32, 3, padding=1)),
        nn.GroupNorm(8, 32),
        nn.SiLU(),
        nn.Dropout(0.1),
        nn.InstanceNorm2d(32, affine=True),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.ConvTranspose2d(32, 32, 4, 2, 1),
        nn.BatchNorm2d(32),
        nn.RMSNorm(128),
        nn.LayerNorm(128),
        nn.Softmax(-1),
    ).to(dev)
    x = torch.randn(16, 32, 32, 32).to(dev)
    return training(
        model,
        lambda: model(x).square().mean(),
        dev,
        torch.optim.AdamW(model.parameters()),
        torch.bfloat16,
    )


def step_packed_gru_in_mixed_precision(dev):
    model = nn.GRU(64, 128, 2, bidirectional=True, batch_first=True).to(dev)
    x = torch.randn(4, 20, 64).to(dev)

    def loss_of():
        packed = nn.utils.rnn.pack_padded_sequence(x, [20, 12, 9, 3], batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(model(packed)[0])[0].float().mean()

    return training(model, loss_of, dev, torch.optim.SGD(model.parameters(), 0.1), torch.bfloat16)


def step_convnext_channels_last(dev):
    from torchvision.models import convnext_tiny

    model = blank(convnext_tiny, dev).to(memory_format=torch.channels_last)
    pixels = torch.zeros(8, 224, 224, 3, dtype=torch.uint8).permute(0, 3, 1, 2).pin_memory()
    labels, optimizer = tokens(dev, 8), torch.optim.AdamW(model.parameters())

    def loss_of():
        images = pixels.to(dev, torch.float32, non_blocking=True)
        return F.cross_entropy(model(images), labels, label_smoothing=0.1)

    return training(model, loss_of, dev, optimizer, torch.float16)


def step_swin_with_masks(dev):
    from torchvision.models import swin_t

    model, images = blank(swin_t, dev), torch.randn(4, 3, 224, 224, device=dev)
    return training(
        model,
        lambda: model(images).mean(),
        dev,
        torch.optim.Adam(model.parameters()),
        torch.bfloat16,
    )


def step_t5_with_position_bias(dev):
    from transformers import T5Config, T5ForConditionalGeneration

    with torch.device(dev):
        model = T5ForConditionalGeneration(T5Config(num_layers=2, decoder_start_token_id=0))
    ids, labels = tokens(dev, 4, 77), tokens(dev, 4, 33)
    optimizer = torch.optim.AdamW(model.parameters())
    return training(model, lambda: model(ids, labels=labels).loss, dev, optimizer, torch.bfloat16)


def step_spatial_transformer(dev):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding="same"), nn.GroupNorm(2, 8), nn.PReLU())
    model.to(dev, memory_format=torch.channels_last)
    x = torch.randn(4, 8, 32, 32).to(dev, memory_format=torch.channels_last)
    theta = torch.randn(4, 2, 3).to(dev).requires_grad_()

    def loss_of():
        grid = F.affine_grid(theta, x.shape, align_corners=True)
        return F.interpolate(F.grid_sample(model(x), grid, align_corners=True), 48).mean()

    return training(model, loss_of, dev, torch.optim.SGD([theta, *model.parameters()], 0.1))


STEPS = {name[5:]: make for name, make in list(globals().items()) if name.startswith("step_")}


def measure(name, device):
    """What a warm step asks of the GPU."""
    gc.collect()
    before = there(device, "steps:start_measuring_memory")
    step = STEPS[name](device)
    with recording(device):  # Reads then give zeros, so both runs take the same branches.
        for _ in range(3):
            step()
    there(device, "steps:start_measuring_memory")
    with recording(device) as lines:
        step()
    return {
        "work": work(lines),
        "syncs": count(lines, "sync"),
        "peak": there(device, "steps:peak_memory") - before,
    }


def start_measuring_memory():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return peak_memory()


def peak_memory():
    """As asked for. The size of the block that serves a request depends on what ran before."""
    return torch.cuda.memory_stats()["requested_bytes.all.peak"]
