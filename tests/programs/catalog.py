"""The programs. Each is a file of `scripts/`, which takes a GPU if it finds one."""

from typing import NamedTuple


class Program(NamedTuple):
    name: str  # Its script is scripts/with_NAME.py.
    library: str
    package: str  # As pip names it.
    does: str
    step: str
    in_slice: bool = False
    tolerance: float = 1e-4  # Relative to the largest value of each tensor.


PROGRAMS = [
    Program(
        "accelerate",
        "Accelerate",
        "accelerate",
        "Trains with accumulated gradients, and saves and loads its state",
        "A batch",
    ),
    Program(
        "bitsandbytes",
        "bitsandbytes",
        "bitsandbytes",
        "Trains through a 4-bit layer",
        "A batch",
    ),
    Program(
        "diffusers",
        "diffusers",
        "diffusers",
        "Trains a U-Net, and samples from its pipeline",
        "A denoising step",
    ),
    Program("fastai", "fastai", "fastai", "`fit_one_cycle` and `get_preds` on a table", "A batch"),
    Program(
        "keras",
        "Keras",
        "keras",
        "`fit`, `evaluate` and `predict` with the torch backend",
        "A batch",
    ),
    Program(
        "lightning",
        "Lightning",
        "lightning",
        "`fit` with validation, and `predict` from the checkpoint",
        "A batch",
    ),
    Program(
        "peft",
        "PEFT",
        "peft",
        "Trains, saves, loads and merges a LoRA, with bitsandbytes installed",
        "A batch",
        in_slice=True,
    ),
    Program(
        "geometric",
        "PyTorch Geometric",
        "torch-geometric",
        "Trains GCN, GAT and SAGE layers on batches of graphs",
        "A batch",
        in_slice=True,
    ),
    Program(
        "baselines",
        "Stable-Baselines3",
        "stable-baselines3",
        "Trains PPO on CartPole, and saves and loads it",
        "An action",
        in_slice=True,
    ),
    Program(
        "timm",
        "timm",
        "timm",
        "Trains a ResNet with mixup and an average of its weights",
        "A batch",
    ),
    Program(
        "torchao",
        "torchao",
        "torchao",
        "Quantizes a model to int8, and runs it",
        "A batch",
        in_slice=True,
    ),
    Program(
        "torchmetrics",
        "torchmetrics",
        "torchmetrics",
        "Accuracy, F1, AUROC, a confusion matrix, Spearman and SSIM",
        "An update of all six",
        in_slice=True,
    ),
    Program(
        "transformers",
        "Transformers",
        "transformers",
        "`Trainer` trains and evaluates a Llama, which then generates",
        "A batch",
    ),
    Program(
        "ultralytics",
        "Ultralytics",
        "ultralytics-opencv-headless",
        "Trains, validates and predicts with YOLO",
        "A batch",
    ),
    Program(
        "whisper",
        "Whisper",
        "openai-whisper",
        "Detects the language, decodes in half precision, and transcribes with word times",
        "A token",
    ),
]
