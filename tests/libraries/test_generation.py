"""`generate` queues steps ahead of its stop, and must leave no trace of them."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, DynamicCache

from remotedev.session.session import Session

from ..support import assert_same, counting

SMALL = {"vocab_size": 200, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2} | SMALL
MODERN = LAYERS | {"intermediate_size": 16, "num_key_value_heads": 1, "initializer_range": 0.5}
CONFIGS = {
    "llama": transformers.LlamaConfig(**MODERN),
    "sliding": transformers.MistralConfig(sliding_window=14, **MODERN),
    "growing rope": transformers.LlamaConfig(
        max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 2.0}, **MODERN
    ),
    "short": transformers.GPT2Config(max_position_embeddings=14, initializer_range=0.5, **LAYERS),
    "t5": transformers.T5Config(
        d_ff=16, d_kv=8, num_decoder_layers=1, decoder_start_token_id=0, **LAYERS
    ),
}
PROMPTS = {"input_ids": torch.tensor([[5, 6, 7, 8]])}
MASKED = PROMPTS | {"attention_mask": torch.ones(1, 4, dtype=torch.long)}
PADDED = {"input_ids": torch.tensor([[5, 6, 7, 8], [0, 0, 9, 3]])}
PADDED["attention_mask"] = (PADDED["input_ids"] > 0).long()


@pytest.fixture(autouse=True)
def far_ahead(monkeypatch):
    """As on a link so slow that no answer comes before it is waited for."""
    monkeypatch.setattr(Session, "round_trip", 0.04)
    monkeypatch.setattr(Session, "has_replied", lambda *_: False)
    monkeypatch.setattr("remotedev.session.advice._has_warned", True)


def made(name):
    torch.manual_seed(0)
    kind = AutoModelForSeq2SeqLM if name == "t5" else AutoModelForCausalLM
    return kind.from_config(CONFIGS[name]).eval()


class Streamer:
    def __init__(self, on_put=lambda _: None):
        self.got, self.on_put = [], on_put

    def put(self, tokens):
        self.got.append(tokens.tolist())
        self.on_put(len(self.got))

    def end(self):
        self.got.append("end")


def generate(model, prompts=PROMPTS, **options):
    torch.manual_seed(1)
    inputs = {name: value.to(model.device) for name, value in prompts.items()}
    return model.generate(**inputs, **{"max_new_tokens": 16, "do_sample": True} | options)


def stops_after(model, count, prompts=PROMPTS, **options):
    """Tokens that end each sequence by then."""
    written = generate(model, prompts, **options | {"max_new_tokens": count})
    return written[:, -1].tolist()


def state_of(cache, device):
    cache = getattr(cache, "self_attention_cache", cache)
    assert all(layer.keys.is_contiguous() or layer.is_sliding for layer in cache.layers)
    layers = [(layer.keys, layer.values, int(layer.get_seq_length())) for layer in cache.layers]
    return layers, torch.rand(3, device=device)


def assert_plain(dev, model, run):
    assert_same(run(copy.deepcopy(model).to(dev)), run(model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "prompts", "count", "options"),
    [
        ("llama", PADDED, 5, {"top_p": 0.9, "repetition_penalty": 1.3}),
        ("llama", PROMPTS, 1, {}),
        ("llama", PROMPTS, 15, {"do_sample": False}),
        ("sliding", PROMPTS, 6, {}),
        ("sliding", PROMPTS, 12, {}),
        ("short", PROMPTS, 10, {}),
        ("llama", PROMPTS, 4, {"pad_token_id": 200}),
        ("llama", PROMPTS, 3, {"suppress_tokens": list(range(6, 200)), "no_repeat_ngram_size": 1}),
        ("t5", PADDED, 5, {}),
        ("t5", MASKED, 5, {}),
        ("growing rope", PROMPTS, 6, {}),
        ("llama", PROMPTS, 5, {"cache_implementation": "static", "disable_compile": True}),
    ],
)
def test_everything_is_as_after_a_plain_run(dev, name, prompts, count, options):
    model = made(name)
    options = options | {"eos_token_id": stops_after(model, count, prompts, **options)}

    def run(model):
        asked = {"return_dict_in_generate": True, "output_scores": True, "streamer": Streamer()}
        result = generate(model, prompts, **options, **asked)
        assert result.sequences.is_contiguous()
        assert asked["streamer"].got.pop() == "end"
        state = state_of(result.cache, model.device)
        return result.sequences, result.scores, asked["streamer"].got, state

    assert_plain(dev, model, run)


@pytest.mark.parametrize(
    ("name", "prompts"), [("llama", PROMPTS), ("llama", PADDED), ("t5", MASKED), ("t5", PADDED)]
)
def test_it_waits_a_few_times_and_streams_as_it_goes(dev, name, prompts):
    model, queued = made(name).to(dev), []
    generate(model, prompts, max_new_tokens=2, eos_token_id=200)
    streamer = Streamer(lambda _: queued.append(dev.stats()["ops"]))
    with counting(dev) as grown:
        generate(model, prompts, max_new_tokens=48, eos_token_id=200, streamer=streamer).cpu()
    assert grown["round_trips"] < 12
    assert len(streamer.got) == 50
    assert len(set(queued)) > 6


def test_a_streamer_that_cancels_leaves_the_cache_at_its_token(dev):
    def cancel(count):
        if count == 5:
            raise InterruptedError

    def run(model):
        with pytest.raises(InterruptedError):
            generate(model, cache=(cache := DynamicCache()), streamer=Streamer(cancel))
        return state_of(cache, model.device)

    assert_plain(dev, made("llama"), run)


def test_a_streamer_that_edits_a_criterion(dev):
    def run(model):
        limit = transformers.MaxLengthCriteria(100)
        streamer = Streamer(lambda count: count == 4 and setattr(limit, "max_length", 0))
        return generate(model, streamer=streamer, stopping_criteria=[limit])

    assert_plain(dev, made("llama"), run)


@pytest.mark.parametrize("way", ["hook", "processor", "criterion", "streamer"])
def test_the_programs_own_code_sees_no_extra_step(dev, way):
    model = made("llama")
    stops = stops_after(model, 4)

    def run(model):
        seen, options = [], {}
        if way == "hook":
            model.lm_head.register_forward_hook(lambda *_: seen.append(1))
        elif way == "processor":
            options["logits_processor"] = [lambda _, scores: seen.append(1) or scores]
        elif way == "criterion":
            options["stopping_criteria"] = [lambda ids, _: seen.append(1) or ids[:, 0] < 0]
        else:
            options["streamer"] = Streamer(lambda _: model.lm_head.weight.data.mul_(-1))
        return generate(model, eos_token_id=stops, **options), seen

    assert_plain(dev, model, run)
