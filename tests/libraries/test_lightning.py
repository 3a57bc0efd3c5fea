import importlib
import warnings

import pytest
import torch

from ..support import assert_same, counting, host

pytestmark = [
    pytest.mark.remote_mode,
    pytest.mark.filterwarnings("ignore:.*(num_workers|srun|LeafSpec)"),
]


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def lightning(request):
    return importlib.import_module(request.param)


@pytest.fixture
def fit(lightning, tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.seen = torch.nn.Linear(2, 1), set()

        def training_step(self, batch, _):
            out = self.layer(batch)
            self.seen.add((batch.device, out.dtype))
            self.log("loss", loss := out.float().square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)

    def run(device, epochs=2, resume=None, **options):
        model, data = Model().to(device), torch.utils.data.DataLoader(torch.ones(3, 2))
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        trainer = lightning.Trainer(
            default_root_dir=tmp_path, max_epochs=epochs, **quiet, **options
        )
        earlier = torch.remote.current_device()
        trainer.fit(model, data, ckpt_path=resume)
        torch.remote.set_device(earlier)
        model.checkpoint = trainer.checkpoint_callback.best_model_path
        return model

    return run


def test_a_remote_model_trains_and_resumes_where_it_is(dev, fit):
    model = fit(dev, resume=fit(dev, epochs=1).checkpoint)
    assert (model.seen, model.layer.weight.device) == ({(dev, torch.float32)}, dev)
    assert_same(model.state_dict(), fit("cpu").state_dict())


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.half)]
)
def test_the_accelerator_by_name(dev, fit, precision, dtype):
    assert fit("cpu", accelerator="remote", devices=[dev], precision=precision).seen == {
        (dev, dtype)
    }


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.half)]
)
def test_a_remote_model_gets_the_precision_that_was_asked_for(dev, fit, precision, dtype):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(with fp16|CUDA is not)")
        assert fit(dev, precision=precision).seen == {(dev, dtype)}


def test_a_local_model_still_gets_bfloat16_and_the_warning(dev, fit):
    with pytest.warns(UserWarning, match="bf16-mixed"):
        assert fit("cpu", precision="16-mixed").seen == {(torch.device("cpu"), torch.bfloat16)}


def test_a_local_model_stays_local(dev, other, fit):
    with counting(dev) as here, counting(other) as there:
        assert fit("cpu").seen == {(torch.device("cpu"), torch.float32)}
    assert here["ops"] == there["ops"] == 0


def test_a_move_to_this_machine_is_announced(dev, fit):
    with pytest.warns(UserWarning, match="moving the model from remote"):
        assert fit(dev, accelerator="cpu").seen == {(torch.device("cpu"), torch.float32)}


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
@pytest.mark.parametrize("way", ["current", "by name"])
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16), ("16-mixed", torch.half)],
)
def test_fabric_takes_the_device_and_keeps_the_precision(dev, package, way, precision, dtype):
    named = {"accelerator": "remote", "devices": [dev]} if way == "by name" else {}
    layer, seen = torch.nn.Linear(2, 1), set()
    layer.register_forward_hook(lambda _, __, out: seen.add((out.device, out.dtype)))
    expected = layer.weight.detach() - 0.25
    with torch.remote.device(None if named else dev), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(with fp16|CUDA is not|is moving)")
        earlier = torch.remote.current_device()
        fabric = importlib.import_module(package).Fabric(precision=precision, **named)
        model, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters(), 1.0))
        for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.ones(1, 2))):
            fabric.backward(model(batch).sum() / 4)
            optimizer.step()
        torch.remote.set_device(earlier)
    assert seen == {(dev, dtype)}
    assert_same(layer.weight, expected)


def test_an_optimizers_state_comes_back_in_one_wait(dev):
    from lightning.fabric.utilities.optimizer import _optimizers_to_device

    weights = [torch.ones(2, device=dev, requires_grad=True) for _ in range(3)]
    sum(weights).sum().backward()
    (optimizer := torch.optim.Adam(weights)).step()
    expected = host([*optimizer.state.values()])
    with counting(dev) as grown:
        _optimizers_to_device([optimizer], torch.device("cpu"))
    assert grown["round_trips"] == 1
    torch.testing.assert_close([*optimizer.state.values()], expected)


def test_fabric_announces_a_move(dev):
    from lightning import Fabric

    with pytest.warns(UserWarning, match="lightning is moving the model from remote"):
        Fabric(accelerator="cpu").setup(torch.nn.Linear(1, 1).to(dev))
