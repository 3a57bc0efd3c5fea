"""Libraries that look for CUDA by themselves, under `remotedev run`."""

from ..cuda.null.build import environment
from ..cuda_mode.test_as_cuda import run_as_cuda
from ..support import free_port


def test_trainer_finds_the_gpu(tmp_path):
    code = """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        config = GPT2Config(vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2)
        rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
        arguments = TrainingArguments("out", max_steps=9, learning_rate=0.02, fp16=True)
        trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, eval_dataset=rows)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        assert trainer.model.device.type == "cuda" and trainer.accelerator.scaler.is_enabled()
        assert trainer.evaluate()["eval_loss"] < 0.8 * before
    """
    run_as_cuda(tmp_path, code, cwd=tmp_path)


def test_compiled_libraries_run_on_the_worker_or_say_why_not(tmp_path):
    code = """
        import torchvision
        boxes, scores = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2.1]]), torch.tensor([0.1, 0.9])
        assert torchvision.ops.nms(boxes.cuda(), scores.cuda(), 0.5).tolist() == [1]

        import importlib.util
        assert importlib.util.find_spec("triton") is None
        with pytest.raises(ModuleNotFoundError, match="TRITON_INTERPRET=1"):
            import triton
    """
    run_as_cuda(tmp_path, code)


def test_a_spec_with_no_device_means_every_gpu_and_the_answers_are_theirs(tmp_path):
    code = """
        import remotedev
        def facts():
            cuda = torch.cuda
            names = cuda.get_device_name(1), cuda.get_device_capability(1), cuda.device_count()
            return names, torch.version.cuda, torch.backends.cudnn.version(), cuda.mem_get_info()[1]
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        dev = remotedev.RemoteDevice("cuda:1")
        assert facts() == dev.run(facts) and torch.cuda.device_count() == 2
        assert dev.run(os.getenv, "CUBLAS_WORKSPACE_CONFIG") == ":4096:8"
    """
    flags = [word for pair in environment().items() for word in ("--env", "=".join(pair))]
    run_as_cuda(tmp_path, code, "local", *flags)


TRAINING = """
    import copy
    torch.manual_seed(0)
    x, local = torch.randn(8, 4), torch.nn.Linear(4, 1)
    net, loader = copy.deepcopy(local), torch.utils.data.DataLoader(x, 4)
    local(x).square().mean().backward()
    expected = local.weight - 0.1 * local.weight.grad
"""


def test_lightnings_ddp(tmp_path):
    code = """
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch, _):
            assert batch.device == torch.device("cuda", self.global_rank)
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model = Model()
    model.net = net
    lightning.Trainer(accelerator="gpu", devices=2, strategy="ddp", max_epochs=1).fit(model, loader)
    torch.testing.assert_close(net.weight.cpu(), expected)
    """
    run_as_cuda(tmp_path, TRAINING + code, "a/cpu,b/cpu", cwd=tmp_path)


def test_accelerate_on_two_devices(tmp_path):
    code = """
    import accelerate
    accelerator, optimizer = accelerate.Accelerator(), torch.optim.SGD(net.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(net, optimizer, loader)
    for batch in loader:
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
    assert accelerator.gather(batch).shape == (8, 4) and batch.is_cuda
    torch.testing.assert_close(net.weight.cpu(), expected)
    accelerator.end_training()
    """
    launch = f"-m accelerate.commands.launch --multi_gpu --main_process_port {free_port()}"
    run_as_cuda(tmp_path, TRAINING + code, "a/cpu,b/cpu", *launch.split())
