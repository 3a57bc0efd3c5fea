"""Other libraries' data sets, on the worker."""

# ruff: noqa: F811

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch.utils.data import DataLoader
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from transformers import BatchEncoding, default_data_collator

from ..storing import storing  # noqa: F401
from ..support import assert_same

pytestmark = [pytest.mark.remote_mode, pytest.mark.filterwarnings("error:a DataLoader of")]


def first_of_the_same(dev, loader):
    results = []
    for batches in dev.iterate(loader), loader:
        torch.manual_seed(0)
        results.append([*batches, *batches])
    assert_same(*([dict(b) if hasattr(b, "keys") else b for b in each] for each in results))
    return results[0][0]


@pytest.mark.parametrize("processes", [0, 2])
def test_an_image_folder(storing, tmp_path, processes):
    for number, pixels in enumerate(np.random.default_rng(0).bytes(192) for _ in range(6)):
        (folder := tmp_path / f"class {number % 2}").mkdir(exist_ok=True)
        Image.frombytes("RGB", (8, 8), pixels).rotate(number * 30).save(folder / f"{number}.jpg")
    steps = [transforms.RandomResizedCrop(4), transforms.ColorJitter(0.5), transforms.ToTensor()]
    images = ImageFolder(tmp_path, transforms.Compose([*steps, v2.RandomHorizontalFlip()]))
    storing.push(tmp_path)
    x, y = first_of_the_same(storing, DataLoader(images, 4, shuffle=True, num_workers=processes))
    assert x.device == y.device == storing


def test_pillows_settings_come_along(storing, tmp_path, monkeypatch):
    (path := tmp_path / "class" / "cut.jpg").parent.mkdir()
    Image.frombytes("RGB", (40, 40), np.random.default_rng(0).bytes(4800)).save(path)
    path.write_bytes(path.read_bytes()[:-200])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    storing.push(tmp_path)
    first_of_the_same(storing, DataLoader(ImageFolder(tmp_path, transforms.ToTensor())))


def test_a_hugging_face_stream_and_tables_with_no_copy(storing, tmp_path):
    datasets.Dataset.from_dict({"label": list(range(8))}).save_to_disk(tmp_path)
    loaded = datasets.load_from_disk(tmp_path).with_format("torch")
    with pytest.warns(RuntimeWarning, match="Arrow files"):
        iter(storing.iterate(DataLoader(loaded)))
    storing.push(tmp_path)
    first_of_the_same(storing, DataLoader(loaded.to_iterable_dataset(2), 4, num_workers=1))


def test_boxes_keep_their_format(storing):
    boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYWH", canvas_size=(4, 4))
    [[got]] = storing.iterate(DataLoader([boxes], collate_fn=list, num_workers=1))
    assert (type(got), got.format, got.canvas_size) == (type(boxes), boxes.format, (4, 4))
    assert (got.device, got.tolist()) == (storing, boxes.tolist())


@pytest.mark.parametrize("processes", [0, 1])
def test_a_hugging_face_data_set_on_disk(storing, tmp_path, processes):
    rows = {"input_ids": [[n, n + 1] for n in range(10)], "label": list(range(10))}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path)
    storing.push(tmp_path)
    # These write more files into the folder.
    loaded = datasets.load_from_disk(tmp_path).map(lambda row: {"twice": 2 * row["label"]})
    loaded = loaded.shuffle(0).with_format("torch")

    def collate(rows):
        return BatchEncoding(default_data_collator(rows))

    loader = DataLoader(loaded, 4, shuffle=True, collate_fn=collate, num_workers=processes)
    assert first_of_the_same(storing, loader).to(storing).twice.device == storing
