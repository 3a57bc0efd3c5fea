import shutil
from pathlib import Path

import matplotlib
import numpy as np
import record
import torch
from PIL import Image
from ultralytics import YOLO, utils

# Its default is at the root of whichever git repository it is installed in.
utils.WEIGHTS_DIR = Path("weights").resolve()
utils.SETTINGS.update(sync=False)

# It would download these two: a font for its plots, and a model on which to try half precision.
shutil.copy(
    Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"),
    utils.USER_CONFIG_DIR / "Arial.ttf",
)
utils.WEIGHTS_DIR.mkdir()
YOLO("yolo26n.yaml").save(utils.WEIGHTS_DIR / "yolo26n.pt")

random = np.random.default_rng(0)
for folder in "images", "labels":
    Path(folder).mkdir()
for index in range(12):
    Image.fromarray(random.integers(256, size=(64, 64, 3), dtype="uint8")).save(
        f"images/{index}.png"
    )
    Path(f"labels/{index}.txt").write_text(f"{index % 2} 0.5 0.5 0.6 0.4\n")
Path("data.yaml").write_text(f"path: {Path.cwd()}\ntrain: images\nval: images\nnames: [a, b]\n")


def train(on_batch, **options):
    torch.manual_seed(0)
    model, losses = YOLO("yolo26n.yaml"), []
    model.add_callback("on_train_batch_start", lambda trainer: on_batch(trainer.model))
    model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.detach()))
    # It has no loader processes on a CPU, and each would augment with a seed of its own.
    model.train(
        data="data.yaml", epochs=1, imgsz=64, batch=4, workers=0, project=Path.cwd(), **options
    )
    return model, losses


default, mixed_losses = train(record.step, plots=False)
assert default.trainer.amp == torch.cuda.is_available()
model, losses = train(lambda _: None, amp=False)
boxes = model.predict("images/0.png", conf=0)[0].boxes
record.results(losses=losses, scores=boxes.conf, rough=mixed_losses[0])
