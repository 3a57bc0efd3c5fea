import copy

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, pipeline

from remotedev import RemoteDevice

from ..support import assert_agrees, assert_same, counting
from ..transfer.test_narrow_links import connected

IDS = torch.arange(8).view(2, 4)


def gpt2(dropout=0.1):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 16}
    sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


@pytest.fixture
def saved(tmp_path):
    gpt2().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("way", ["to", "device_map", "by layer"])
def test_a_pretrained_model_trains(dev, saved, way):
    def program(device):
        maps = {"device_map": device, "by layer": {"transformer": device, "lm_head": device}}
        model = GPT2LMHeadModel.from_pretrained(saved, device_map=maps.get(way))
        model = (model.to(device) if way == "to" else model).train()
        assert model.device == device
        torch.manual_seed(1)
        (loss := model(IDS.to(device), labels=IDS.to(device)).loss).backward()
        return loss, model.lm_head.weight.grad

    assert_agrees(program, dev)


def trained(model, folder, resume=None, **options):
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(16).view(4, 4)]
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2} | options
    trainer = Trainer(
        model, TrainingArguments(folder, learning_rate=0.01, **options), None, rows, rows
    )
    trainer.train(resume)
    return trainer.evaluate()["eval_loss"], dict(model.state_dict())


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.remote_mode  # Given two CUDA devices, it uses both and doubles the batch.
def test_trainer_trains_and_resumes_as_on_the_cpu(dev, tmp_path, bf16):
    options = {"bf16": bf16, "optim": "adamw_torch"}
    # On the CPU, shuffling and dropout share a random stream.
    expected = trained(gpt2(0.0), tmp_path / "local", use_cpu=True, **options)
    assert_same(
        trained(gpt2(0.0).to(dev), tmp_path / "plain", **options), expected, rtol=1e-3, atol=1e-3
    )
    whole = trained(model := gpt2().to(dev), tmp_path, **options)
    assert model.device == dev
    resumed = trained(gpt2().to(dev), tmp_path, str(tmp_path / "checkpoint-2"), **options)
    assert_same(resumed, whole, rtol=0, atol=0)


@pytest.mark.remote_mode
def test_trainer_leaves_a_local_model_alone(dev, other, tmp_path):
    with counting(dev) as here, counting(other) as there:
        trained(model := gpt2(), tmp_path)
    assert (model.device.type, here["ops"], there["ops"]) == ("cpu", 0, 0)


@pytest.mark.remote_mode
def test_trainer_does_not_quietly_move_a_model_back(dev, tmp_path):
    with pytest.raises(ValueError, match="use_cpu=True"):
        trained(gpt2().to(dev), tmp_path, use_cpu=True)


@pytest.mark.parametrize("way", ["device", "model"])
def test_pipeline(dev, way):
    from transformers import AutoTokenizer

    def generate(device):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1)).eval()
        placed = (
            {"model": model, "device": device} if way == "device" else {"model": model.to(device)}
        )
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        writer = pipeline("text-generation", tokenizer=tokenizer, **placed)
        assert model.device == device
        return writer("The sea", max_new_tokens=3, do_sample=False)

    assert generate(dev) == generate(torch.device("cpu"))


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_accelerate_saves_and_loads_its_state(dev, tmp_path, precision):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def step():
        optimizer.zero_grad()
        accelerator.backward(loss := model(IDS.to(dev), labels=IDS.to(dev)).loss)
        optimizer.step()
        return loss.item()

    AcceleratorState._reset_state(reset_partial_state=True)
    with torch.remote.device(dev):
        accelerator, model = Accelerator(mixed_precision=precision), gpt2()
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        step()
        accelerator.save_state(tmp_path)
        first = step(), step()
        accelerator.load_state(tmp_path)
        assert (step(), step(), model.device) == (*first, dev)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.remote_mode  # It reads any adapter onto a CUDA device, if there is one.
def test_peft(dev, other, tmp_path):
    import peft

    def program(device):
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.get_peft_model(gpt2().to(device).eval(), config)
        model(IDS.to(device), labels=IDS.to(device)).loss.backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        model.save_pretrained(tmp_path)
        with counting(other) as grown:
            loaded = peft.PeftModel.from_pretrained(gpt2().to(device), tmp_path)
        assert (loaded.device, grown["ops"]) == (device, 0)
        return loaded.merge_and_unload()(IDS.to(device)).logits

    assert_agrees(program, dev)


def test_safetensors(dev, tmp_path):
    save_file({"w": (values := torch.arange(6.0).view(3, 2)).to(dev)}, tmp_path / "file")
    with safe_open(tmp_path / "file", framework="pt", device=dev) as file:
        loaded = [
            file.get_tensor("w"),
            file.get_slice("w")[1:],
            load_file(tmp_path / "file", str(dev))["w"],
        ]
        assert (file.keys(), file.get_slice("w").get_shape()) == (["w"], [3, 2])
    assert {x.device for x in loaded} == {dev}
    assert_same(loaded, [values, values[1:], values])
    assert load_file(tmp_path / "file")["w"].is_cpu


def test_saving_a_model_does_not_wait_for_each_tensor(dev, tmp_path):
    model = gpt2().to(dev)
    with counting(dev) as grown:
        model.save_pretrained(tmp_path)
    assert grown["round_trips"] == 1
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), gpt2().state_dict())


def test_diffusers(dev):
    import diffusers

    def program(device):
        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
        unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
        painter = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to(device)
        assert painter.device == device
        generator = torch.Generator(device).manual_seed(0)
        return torch.tensor(
            painter(generator=generator, num_inference_steps=2, output_type="np")[0]
        )

    assert_agrees(program, dev, rtol=1e-3, atol=1e-3)


def test_sentence_transformers(dev):
    from sentence_transformers import SentenceTransformer

    local = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["A lighthouse.", "The sea is calm tonight."]
    built = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=dev)
    for model in built, copy.deepcopy(local).to(dev):
        encoded = model.encode(texts, convert_to_tensor=True)
        assert encoded.device == dev
        assert_same(encoded, torch.tensor(local.encode(texts)), rtol=1e-4, atol=1e-4)


def test_from_pretrained_goes_through_the_workers_cache(tmp_path):
    local = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2))
    local.save_pretrained(tmp_path / "model")
    for most in 1.1, 0.05:
        with connected(cache=tmp_path / "cache"), counting(dev := RemoteDevice("narrow")) as grown:
            model = transformers.GPT2Model.from_pretrained(tmp_path / "model", device_map=dev)
            assert_same(model.wte.weight, local.wte.weight, rtol=0, atol=0)
        assert grown["bytes_sent"] < most * 4 * local.num_parameters()
        assert grown["round_trips"] < 15
