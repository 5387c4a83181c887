"""The second device itself: a test on it means something only if it refuses and counts what CUDA would."""

import pytest
import torch
from support.second_device import count_waits


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(3),
        lambda there: torch.cat([there, torch.ones(3)]),
        lambda there: there.index_select(0, torch.tensor([1])),
        lambda there: torch.ones(3)[there.long()],
        lambda there: there.normal_(generator=torch.Generator()),
        lambda there: there.numpy(),
    ],
)
def test_it_refuses_to_mix_with_the_cpu(mistake, second_device):
    mistake(torch.ones(3))
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake(torch.ones(3, device=second_device))


@pytest.mark.parametrize(
    ("job", "waits"),
    [
        (lambda there: (there * 2).softmax(0)[1:] + torch.tensor(1.0), 0),
        (lambda there: there.copy_(torch.ones(3), non_blocking=True), 0),
        (lambda there: there.to("cpu", non_blocking=True), 0),
        (lambda there: there.copy_(torch.ones(3)), 1),
        (lambda there: there.new_tensor([1, 2]), 1),
        (lambda there: there.tolist(), 1),
        (lambda there: bool(there.sum()), 1),
        (lambda there: there[there > 0], 1),
        (lambda there: there[[0, 2]], 1),
        (lambda there: there.repeat_interleave(there.long()), 1),
    ],
)
def test_it_counts_the_hosts_waits(job, waits, second_device):
    there = torch.ones(3, device=second_device)
    with count_waits() as counted:
        job(there)
    assert counted.total() == waits


def test_a_non_blocking_read_arrives_only_once_the_host_has_waited(second_device):
    there = torch.ones(3, device=second_device)
    here = there.to("cpu", non_blocking=True)
    there += 1
    assert here.isnan().all()
    torch.get_device_module(second_device).synchronize()
    assert here.tolist() == [1, 1, 1]
