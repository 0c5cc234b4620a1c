import pytest
import torch

from vabs_fast import ops

CUSTOM = torch.ops.vabs_fast


def inputs(device, count=2):
    generator = torch.Generator().manual_seed(count)
    image = torch.randint(256, (40, 60, 3), dtype=torch.uint8, generator=generator)
    boxes = torch.tensor([[n, 1, 30 + n, 33] for n in range(count)])
    orders = torch.stack([torch.randperm(6, generator=generator) for _ in range(count)])
    hidden, head = torch.randn(8, 16, generator=generator), torch.randn(50, 16, generator=generator)
    return [x.to(device) for x in (image, boxes, orders, hidden, head)]


def test_opcheck(device):
    image, boxes, orders, hidden, head = inputs(device)
    ids, values = torch.tensor([3, 4], device=device), hidden[:, 0].contiguous()
    for op, arguments in [
        (CUSTOM.crop_resize, (image, boxes, [8, 12], "lanczos")),
        (CUSTOM.crop_patches, (image, boxes, [8, 16], 4, [0.5] * 3, [0.2] * 3, 2, "bicubic", torch.bfloat16)),
        (CUSTOM.rearrange, (image, orders, [2, 3])),
        (CUSTOM.positive_logprob, (hidden, ids, head, ids + 2, False)),
        (CUSTOM.positive_logprob, (hidden.half(), ids, None, None, True)),
        (CUSTOM.fuse_scores, (values, -values, [5, 3], None, 0.5, 2.0, 0.5, 0.0, True, None)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def everything(image, boxes, orders, hidden, head):
    evidence = ops.positive_logprob(hidden, [5, 6], weight=head, negative=[7, 8])
    return (
        ops.crop_resize(image, boxes, (8, 12)),
        ops.crop_patches(image, boxes, (8, 16), patch=4, mean=(0.5,) * 3, std=(0.2,) * 3),
        ops.rearrange(image, orders, (2, 3)),
        evidence,
        *ops.fuse_scores(evidence[:4], evidence[4:], [3, 1]),
    )


def test_a_full_graph_runs_each_op_at_any_batch_size(device):
    compiled = torch.compile(everything, fullgraph=True)
    for count in (2, 3):
        torch.testing.assert_close(compiled(*inputs(device, count)), everything(*inputs(device, count)))


@pytest.mark.parametrize("learning", [False, True])
def test_only_calls_that_need_no_gradient_are_opaque(learning):
    def scores(hidden, head):
        evidence = ops.positive_logprob(hidden, [5, 6], weight=head)
        return ops.fuse_scores(evidence[:4], evidence[4:], [4]).score

    graphs, (*_, hidden, head) = [], inputs("cpu")
    compiled = torch.compile(
        scores, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    outputs = [function(hidden.requires_grad_(learning), head) for function in (compiled, scores)]
    assert ("vabs_fast" in graphs[0]) != learning
    torch.testing.assert_close(*(torch.autograd.grad(x[0], hidden) if learning else x for x in outputs))
