"""Libraries whose defaults launch Triton kernels, unchanged in CUDA mode."""

import json
import re

import pytest
import transformers

from ..cuda_mode.test_as_cuda import RUN, run_as_cuda
from ..support import ROOT, run_command, run_script

TRAINERS = """
    import json, datasets, tokenizers, torch, transformers, triton, trl

    def model():
        torch.manual_seed(0)
        sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, vocab_size=32)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1")
    rows = [{"prompt": f"{n} 2", "chosen": f" {n + 1} 3", "rejected": " 4"} for n in range(5, 9)]
    texts = [{"text": row["prompt"] + row["chosen"]} for row in rows]
    options = dict(max_steps=3, learning_rate=0.01, bf16=False, report_to="none", logging_steps=1)
    losses = []
    for kind, data, more in ("SFT", texts, {}), ("DPO", rows, {"ref_model": model()}):
        trainer = getattr(trl, f"{kind}Trainer")(
            model(),
            args=getattr(trl, f"{kind}Config")("out", save_strategy="no", **options),
            train_dataset=datasets.Dataset.from_list(data),
            processing_class=tokenizer,
            **more,
        )
        trainer.train()
        losses += [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    kernels = triton.runtime.jit._triton_jit_function_registry.values()
    print(json.dumps([losses, any("_remote_definition" in vars(k) for k in kernels)]))
"""


def test_trls_trainers_give_the_local_losses(tmp_path):
    ours = run_as_cuda(tmp_path, TRAINERS, "local/cpu", "--env", "TRITON_INTERPRET=1", cwd=tmp_path)
    (losses, launched), (expected, _) = (
        json.loads(done.stdout.splitlines()[-1])
        for done in (ours, run_script(TRAINERS, cwd=tmp_path))
    )
    assert (len(losses), launched) == (6, True)
    assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.sliced
@pytest.mark.parametrize("has_triton", [True, False])
def test_a_llama_that_liger_has_patched_launches_its_kernels(has_triton):
    code = f"""
        from tests.support import uninstall_triton
        {has_triton} or uninstall_triton()
        from tests.cuda.conftest import null_worker
        from tests.cuda.observing import count, recording
        null_worker("null")
        remotedev.as_cuda("null/cuda:0")
        import transformers, triton
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        assert triton.runtime.driver.active.get_current_target().arch == 80
        apply_liger_kernel_to_llama()
        sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, vocab_size=128)
        config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
        model = transformers.LlamaForCausalLM(config)
        tokens = torch.ones(2, 8, dtype=torch.long).cuda()
        with recording(RemoteDevice("cuda:0")) as lines:
            model.cuda()(tokens, labels=tokens).loss.backward()
        for name in "_rms_norm_backward", "_swiglu_backward", "_triton_rope", "liger_cross_entropy":
            assert count(lines, "kernel " + name), name
    """
    run_script(code, cwd=ROOT)


def test_a_paged_optimizer_steps_as_a_plain_one(tmp_path):
    code = """
        from bitsandbytes import optim
        weights = [torch.ones(400, 400, device="cuda", requires_grad=True) for _ in range(2)]
        for weight, kind in zip(weights, [optim.PagedAdamW8bit, optim.AdamW8bit]):
            weight.square().sum().backward()
            kind([weight]).step()
        assert weights[0].equal(weights[1]) and weights[0].max() < 1
    """
    run_as_cuda(tmp_path, code)


def test_the_lora_example_trains_and_saves_an_adapter(tmp_path):
    """The worker cannot run Triton, so TRL takes its plain path."""
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.save_pretrained(tmp_path / "tiny")
    done = run_command([*RUN, "local/cpu", ROOT / "examples/lora.py", "tiny"], cwd=tmp_path)
    losses = list(map(float, re.findall(r"'loss': '?([\d.]+)", done.stdout)))
    assert losses[-1] < losses[0]
    assert "The south tower is kept by" in done.stdout
    assert (tmp_path / "lora-adapter/adapter_model.safetensors").exists()
