import record
import torch
from torchmetrics import AUROC, Accuracy, ConfusionMatrix, F1Score, MetricCollection
from torchmetrics.image import StructuralSimilarityIndexMeasure
from torchmetrics.regression import SpearmanCorrCoef

device = "cuda" if torch.cuda.is_available() else "cpu"
kinds = Accuracy, F1Score, AUROC, ConfusionMatrix
metrics = MetricCollection([kind("multiclass", num_classes=4) for kind in kinds]).to(device)
ranks, similarity = SpearmanCorrCoef().to(device), StructuralSimilarityIndexMeasure().to(device)

for _ in range(6):
    record.step(similarity.total)
    logits, labels = torch.randn(16, 4).to(device), torch.randint(4, (16,)).to(device)
    images = torch.rand(2, 3, 16, 16).to(device)
    metrics.update(logits, labels)
    ranks.update(logits[:, 0], logits.sum(1))
    similarity.update(images, images.square())
record.results(metrics=metrics.compute(), ranks=ranks.compute(), similarity=similarity.compute())
