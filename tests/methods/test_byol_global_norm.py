"""BYOL's BatchNorm over all ranks, against plain BatchNorm on the whole batch. The ranks run this file as a script."""

import copy
import itertools

import torch
import torch.distributed as dist
from torch import nn

BATCH = 7  # three ranks get 3, 2 and 2


def as_rows(images):
    """Dense and channels last, as in training. In other layouts torch's CPU kernel rounds a bias's gradient to bf16."""
    rows = images.flatten(0, 1)
    return rows.clone(memory_format=torch.channels_last if rows.ndim == 4 else torch.contiguous_format)


def compare(shape, affine, precision, offset):
    """Two training passes and one in eval mode. `shape` is that of what one image gives to the norm."""
    import common
    import train_byol as byol

    torch.manual_seed(0)
    kind = nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d
    plain = kind(shape[1], eps=1e-3, momentum=0.3, affine=affine)
    for weight in plain.parameters():
        nn.init.normal_(weight)
    ours = nn.Sequential(copy.deepcopy(plain))
    byol.synchronize_norms(ours, BATCH)
    close = {"rtol": 1e-4, "atol": 1e-5 * (1 + offset)}
    rounded = {"rtol": 0.02, "atol": 0.02} if precision == "bf16" else close  # what is stored in that precision
    for training in (True, True, False):
        whole = torch.randn(BATCH, *shape) + torch.randn(BATCH, *[1] * len(shape)) + offset
        whole = whole.to(common.DTYPES[precision])
        gradient = torch.randn_like(whole)
        found = []
        for norm, part in ((plain, torch.clone), (ours, common.shard)):
            norm.train(training).zero_grad()
            x = as_rows(part(whole)).requires_grad_()
            with common.autocast(precision, x.device):
                y = norm(x)
            y.backward(as_rows(part(gradient)))
            found.append([y.view(-1, *shape), x.grad.view(-1, *shape)])
        torch.testing.assert_close(found[1], [common.shard(each) for each in found[0]], **rounded)
        for weight, expected in zip(ours.parameters(), plain.parameters(), strict=True):
            dist.all_reduce(weight.grad)
            torch.testing.assert_close(weight.grad, expected.grad, **close)
        for name in ("running_mean", "running_var"):
            torch.testing.assert_close(getattr(ours[0], name), getattr(plain, name), **close)
    assert ours[0].state_dict().keys() == plain.state_dict().keys()


def compare_all():
    import common

    shapes = [(1, 5), (1, 5, 3, 4), (2, 5), (3, 5, 2, 2)]  # in the last two, an image gives several rows
    with common.processes():
        for shape, affine in itertools.product(shapes, (True, False)):
            for precision, offset in (("fp32", 0), ("bf16", 0), ("fp32", 1000)):  # a large mean can drown the variance
                compare(shape, affine, precision, offset)


def test_three_unequal_ranks_normalise_as_one_batch(tmp_path):
    from support.launch import ROOT, succeed

    succeed(__file__, "", tmp_path, processes=3, prelude=f"import sys; sys.path.append({str(ROOT)!r})")


if __name__ == "__main__":
    compare_all()
