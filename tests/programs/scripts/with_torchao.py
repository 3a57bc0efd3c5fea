import record
import torch
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    Int8WeightOnlyConfig,
    quantize_,
)

device = "cuda" if torch.cuda.is_available() else "cpu"
first, second = nn.Sequential(nn.Linear(32, 64), nn.ReLU()), nn.Sequential(nn.Linear(64, 32))
model, batches = nn.Sequential(first, second).to(device).eval(), torch.randn(5, 24, 32)
quantize_(first, Int8WeightOnlyConfig())
quantize_(second, Int8DynamicActivationInt8WeightConfig())

outputs = []
with torch.no_grad():
    for x in batches:
        record.step(model)
        outputs.append(model(x.to(device)))
    torch.save(model.state_dict(), "quantized.pt")
    model.load_state_dict(torch.load("quantized.pt"), assign=True)
    record.results(outputs=outputs, loaded=model(x.to(device)))
