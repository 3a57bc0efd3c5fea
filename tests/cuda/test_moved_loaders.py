import pytest
import torch
from torch.utils.data import DataLoader

from ..storing import cache_in
from . import null


@pytest.mark.filterwarnings("error:a DataLoader of")
@pytest.mark.parametrize("pins", [False, True])
def test_batches_reach_the_gpu_with_no_sync(gpu, tmp_path, pins):
    loader = DataLoader(torch.arange(24.0).view(12, 2), 3, num_workers=1, pin_memory=pins)
    with cache_in(tmp_path, gpu):
        torch.ones(1).to(gpu)
        gpu.run(null.start_recording)
        batches = list(gpu.iterate(loader))
        asked = gpu.run(null.stop_recording)
    assert [line for line in asked if line.startswith("copy")]
    assert not [line for line in asked if line.startswith("sync")]
    assert {batch.device.index for batch in batches} == {gpu.index}
    assert torch.equal(torch.cat([batch.cpu() for batch in batches]), loader.dataset)
