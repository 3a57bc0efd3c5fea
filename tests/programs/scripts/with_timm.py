import numpy as np
import record
import timm
import torch
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3

np.random.seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = timm.create_model("test_resnet", num_classes=5, drop_path_rate=0.1).to(device)
transformer = timm.create_model("test_vit", img_size=64).to(device).eval()
average, optimizer = ModelEmaV3(model), create_optimizer_v2(model, lr=0.01)
mixup, criterion = Mixup(num_classes=5), SoftTargetCrossEntropy()

losses = []
for images, labels in zip(torch.randn(5, 4, 3, 64, 64), torch.randint(5, (5, 4)), strict=True):
    record.step(model)
    images, labels = mixup(images.to(device), labels.to(device))
    loss = criterion(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    average.update(model)
    losses.append(loss.detach())

with torch.inference_mode():
    record.results(losses=losses, averaged=average(images), transformer=transformer(images))
