import lightning
import record
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))

    def training_step(self, batch, _):
        record.step(self)
        self.log("loss", loss := self.loss(batch), prog_bar=True)
        return loss

    def validation_step(self, batch, _):
        self.log("validation_loss", self.loss(batch))

    def predict_step(self, batch, _):
        return self.net(batch[0])

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


loader = DataLoader(TensorDataset(torch.randn(48, 8), torch.randint(3, (48,))), 8)
trainer = lightning.Trainer(max_epochs=1)
trainer.fit(Classifier(), loader, loader)
metrics = dict(trainer.callback_metrics)
best = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
record.results(metrics=metrics, predictions=trainer.predict(best, loader))
