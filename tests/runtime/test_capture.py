"""A captured step replays as the same step runs eagerly, by CUDA's rules."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from remotedev import RemoteError

from ..support import assert_same, bad_lookup, counting, tied_net


@pytest.fixture
def capture(dev):
    def run(step):
        graph = torch.remote.Graph()
        with torch.remote.device(dev), torch.remote.graph(graph):
            result = step()
        return graph, result

    return run


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gru = nn.GRU(6, 6)

    def forward(self, x):
        return self.gru(x)[0]


@pytest.mark.parametrize("make", [tied_net, Recurrent])
def test_replayed_training_is_eager_training(dev, capture, make):
    results = []
    for is_captured in False, True:
        model, data = make().to(dev), torch.randn(8, 2, 9, 6).to(dev)
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        x, y = data[0].clone()

        def step():
            optimizer.zero_grad()  # noqa: B023
            loss = F.mse_loss(model(x), y)  # noqa: B023
            loss.backward()
            optimizer.step()  # noqa: B023
            return loss.detach()

        step()
        graph, loss = capture(step) if is_captured else (None, None)
        losses = []
        for batch in data:
            x.copy_(batch[0])
            y.copy_(batch[1])
            with counting(dev) as grown:
                loss = (graph.replay() or loss) if graph else step()
            assert not graph or (grown["ops"], grown["round_trips"]) == (1, 0)
            losses.append(loss.clone())
        results.append((losses, dict(model.state_dict())))
    assert_same(*results, rtol=0, atol=0)


def test_results_stay_in_place_and_inputs_outlive_their_names(dev, capture):
    count, step = torch.zeros(4, device=dev), torch.ones(4, device=dev)
    generator = torch.Generator(dev)
    first, doubled = capture(lambda: count.add_(step) * 2)
    second, (view, noise) = capture(
        lambda: (doubled[1:] + 1, torch.rand(2, device=dev, generator=generator))
    )
    assert count.tolist() == [0] * 4
    step = generator = None
    draws = set()
    for number in (1, 2, 3):
        first.replay()
        second.replay()
        assert view.tolist() == [2 * number + 1] * 3
        draws.add(tuple(noise.tolist()))
    assert len(draws) == 3
    before = torch.remote.memory_allocated(dev)
    first.reset()
    assert torch.remote.memory_allocated(dev) < before
    with pytest.raises(RemoteError, match="no finished capture"):
        first.replay()


MISTAKES = {
    "a read": lambda x, other: x.sum().item(),
    "a shape that depends on values": lambda x, other: x.nonzero(),
    "an upload": lambda x, other: x.copy_(torch.ones(2)),
    "a wait": lambda x, other: torch.remote.synchronize(x.device),
    "a copy between workers": lambda x, other: x.to(other),
    "another worker": lambda x, other: torch.ones(1, device=other),
    "an optimizer that counts here": lambda x, other: torch.optim.Adam([x]).step(),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_cannot_be_replayed_raises(dev, other, capture, name):
    x = torch.ones(2, device=dev)
    with pytest.raises(RuntimeError, match="capture"):
        capture(lambda: MISTAKES[name](x, other))
    assert not torch.remote.is_current_stream_capturing()
    assert (x + 1).tolist() == [2, 2]


def test_an_error_in_or_before_a_replay_is_late_and_costs_no_weight(dev, capture):
    ids, weight = torch.tensor([0]).to(dev), torch.ones(2, 1, device=dev)
    graph, _ = capture(lambda: weight.add_(F.embedding(ids, weight)))
    for spoil in lambda: bad_lookup(dev), lambda: ids.fill_(5):
        spoil()
        graph.replay()
        graph.replay()
        with pytest.raises(IndexError):
            dev.synchronize()
        assert weight.tolist() == [[1], [1]]
    ids.zero_()
    graph.replay()
    assert weight.tolist() == [[2], [2]]


@pytest.mark.parametrize("fault", ["in it", "before it"])
def test_a_replay_that_does_not_run_leaves_no_earlier_result(dev, capture, fault):
    ids, table = torch.tensor([1]).to(dev), torch.arange(3.0).to(dev)
    graph, result = capture(lambda: table[ids])
    graph.replay()
    ids.fill_(9) if fault == "in it" else bad_lookup(dev)
    graph.replay()
    for use in dev.synchronize, result.item:
        with pytest.raises(IndexError):
            use()
    ids.fill_(2)
    graph.replay()
    assert result.item() == 2


def test_checkpointing_draws_the_same_mask_twice_in_each_replay(dev, capture):
    x = torch.ones(64, device=dev, requires_grad=True)

    def step():
        y = checkpoint(lambda t: F.dropout(t, 0.5) * t, x, use_reentrant=False)
        return y, *torch.autograd.grad(y.sum(), x)

    graph, (y, gradient) = capture(step)
    results = []
    for _ in range(2):
        graph.replay()
        assert_same(gradient, 2 * y)
        results.append(y.tolist())
    assert results[0] != results[1]
