import sys
import warnings

import pytest
import torch
import torchvision
from torchvision import ops

import remotedev

from .. import slow_link
from ..support import assert_agrees

BOXES = torch.tensor([[0, 0, 4, 4], [1, 0, 4, 4], [4, 4, 7, 7.0]])


@pytest.mark.parametrize("mixed", [False, True])
def test_detection_ops(dev, mixed):
    def program(device):
        image, boxes = torch.randn(1, 2, 8, 8).to(device).requires_grad_(), BOXES.to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            low = image.bfloat16() if mixed else image
            pooled = ops.roi_align(low, [boxes], 2)
            kept = [ops.nms(boxes, low.flatten()[:3], limit) for limit in (0.5, 0.9)]
        return pooled, kept, torch.autograd.grad(pooled.sum(), image)

    assert_agrees(program, dev)


def test_a_fake_kernels_warning_is_not_shown(dev):
    """That of `nms` calls something deprecated."""
    boxes, scores = torch.ones(17, 4, device=dev), torch.ones(17, device=dev)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ops.nms(boxes, scores, 0.5)
        warnings.warn("the program's own", stacklevel=1)
    assert [str(each.message) for each in caught] == ["the program's own"]


def test_a_detection_model_trains_and_predicts(dev):
    def program(device):
        model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
            weights_backbone=None,
            num_classes=3,
            min_size=64,
            max_size=64,
            rpn_post_nms_top_n_train=20,
        ).to(device)
        images = list(torch.rand(2, 3, 64, 64).to(device))
        target = {"boxes": BOXES.to(device) * 8, "labels": torch.tensor([1, 2, 1]).to(device)}
        torch.manual_seed(1)
        losses = model(images, [target] * 2)
        sum(losses.values()).backward()
        with torch.no_grad():
            return losses, model.rpn.head.cls_logits.bias.grad, model.eval()(images)

    assert_agrees(program, dev, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet"])
def test_timm(dev, name):
    import timm

    def program(device):
        model, x = timm.create_model(name).to(device), torch.randn(2, 3, 160, 160).to(device)
        (out := model(x)).square().mean().backward()
        return out, next(model.parameters()).grad

    assert_agrees(program, dev, rtol=1e-3, atol=1e-4)


def test_ultralytics_drops_no_detection_on_a_slow_link():
    from ultralytics.utils import nms

    def program(device):
        predictions = torch.rand(12, 6, 20) * torch.tensor([99, 99, 9, 9, 1, 1.0]).view(6, 1)
        return nms.non_max_suppression(predictions.to(device))

    with remotedev.connect("slow", slow_link.launcher(100, 20), python=sys.executable, threads=1):
        assert_agrees(program, remotedev.RemoteDevice("slow"))
