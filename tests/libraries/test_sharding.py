"""Libraries that shard a model by themselves, under `remotedev run` and torchrun."""

from ..cuda_mode.test_as_cuda import RUN, script_at
from ..support import free_port, run_command

SCRIPT = """
    import copy, torch
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    local = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=2, **sizes))
    tokens = torch.randint(16, (4, 8))
    arguments = TrainingArguments(
        "out", max_steps=3, per_device_train_batch_size=2, optim="sgd", learning_rate=0.5,
        lr_scheduler_type="constant", max_grad_norm=0.5, fsdp=True, fsdp_config={"version": 2},
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(copy.deepcopy(local), arguments, train_dataset=rows)
    trainer.train()

    optimizer = torch.optim.SGD(local.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        local(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(local.parameters(), 0.5)
        optimizer.step()
    for ours, theirs in zip(trainer.model.parameters(), local.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor().cpu(), theirs, rtol=1e-3, atol=1e-4)
    torch.distributed.destroy_process_group()
    print("agrees", flush=True)
"""


def test_trainer_with_fsdp(tmp_path):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=gpu", f"--master-port={free_port()}"
    command = [*RUN, "--threads=1", "a/cpu,b/cpu", *launcher, script_at(tmp_path, SCRIPT)]
    assert run_command(command, cwd=tmp_path).stdout.count("agrees") == 2
