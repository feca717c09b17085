"""Each use of a value that was not computed is recorded, and those that memory depends on are told apart."""

import gc
import io
import logging
import math
import warnings

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

from willitfit import sizes_only, values_skipped
from willitfit.errors import SkippedValuesWarning
from willitfit.virtual import state

pytestmark = pytest.mark.filterwarnings("ignore::willitfit.errors.SkippedValuesWarning")


def met_by(program):
    counts = {id(dependence): dependence.count for dependence in state.dependences}
    with sizes_only():
        program(torch.randn(64, 8, device="cuda"))
    return [d for d in state.dependences if d.count != counts.get(id(d))]


def big():
    return torch.empty(2**20, device="cuda")


def count_of(x):
    return (x > 0).sum().item()


def size_through_a_variable(x):
    total = x.sum().item()
    rows = int(total) + 1
    x.new_empty(rows, 8)


def size_through_a_return(x):
    x[: count_of(x)]


def size_under_a_branch(x):
    rows = 8
    if x.mean().item() > 0.5:
        rows = 2**20
    x.new_empty(rows)


def early_exit_layer(x):
    for _ in range(4):
        if x.softmax(-1).max() < 0.9:
            break
        x = x * 2


def rare_heavy_path(x):
    if x.sum() > 1:
        big()


def until_converged(x):
    while x.norm().item() > 1e-3:
        x = x / 2


def filter_on_the_host(x):
    keep = x[:, 0].cpu().numpy() > 0.5
    x[torch.from_numpy(keep)]


def right_predictions(x):
    x[x.argmax(1) == torch.arange(64, device="cuda") % 8]


def too_few_tokens_for_all_experts(x):
    (x[:2].requires_grad_().argmax(1) == 3).nonzero()


def without_source(x):
    exec("x.new_empty(int(x.sum()))", {"x": x})


MATTER = {
    "mask": (lambda x: x[x > 0], "shape"),
    "masked_select": (lambda x: x.masked_select(x > 0), "shape"),
    "finite mask": (lambda x: x[x.isfinite()], "shape"),
    "where": (lambda x: torch.where(x > 0), "shape"),
    "unique": (lambda x: x.long().unique(), "shape"),
    "bincount": (lambda x: x[0].long().bincount(), "shape"),
    "repeat_interleave": (lambda x: x.repeat_interleave(x[0].long(), 1), "shape"),
    "nms": (lambda x: torchvision.ops.nms(x[:, :4], x[:, 4], 0.5), "shape"),
    "int": (lambda x: x.new_empty(int(x.sum())), "integer"),
    "slice": (lambda x: x[: (x > 0).sum()], "integer"),
    "size": (lambda x: torch.zeros((x > 0).sum()), "integer"),
    "range": (lambda x: [big() for _ in range(math.ceil(x.max().item()))], "integer"),
    "split": (lambda x: x.new_empty((x > 0).sum(0).tolist()), "integer"),
    "equal": (lambda x: big() if not torch.equal(x, x * 2) else None, "branch"),
    "derivative": (lambda x: x.requires_grad_().cumprod(0).sum().backward(), "branch"),
    "one choice": (lambda x: x[: int(x.argmax())], "integer"),
    "durations": (lambda x: x.repeat_interleave(x.argmax(1) + 1, 0), "shape"),
    "total duration": (lambda x: x.new_empty(x.argmax(1).sum().item()), "integer"),
    "variable": (size_through_a_variable, "integer"),
    "return": (size_through_a_return, "integer"),
    "indirect": (size_under_a_branch, "integer"),
    "early exit": (early_exit_layer, "branch"),
    "heavy path": (rare_heavy_path, "branch"),
    "converged": (until_converged, "branch"),
    "host": (filter_on_the_host, "integer"),
    "labels": (right_predictions, "shape"),
    "few tokens": (too_few_tokens_for_all_experts, "shape"),
    "no source": (without_source, "integer"),
}


@pytest.mark.parametrize("name", MATTER)
def test_memory_depends_on(name):
    program, kind = MATTER[name]
    with pytest.warns(SkippedValuesWarning, match="may be wrong") as caught:
        found = [dependence for dependence in met_by(program) if dependence.matters]
        met_by(program)
    assert found[0].kind == kind
    assert [(warning.filename, warning.lineno) for warning in caught] == [(found[0].file, found[0].line)]
    assert found[0].file == ("<string>" if program is without_source else __file__)


def logs(x):
    loss = x.mean()
    print(loss, f"{loss:.3f}", float(loss), round(loss.item(), 3))
    logging.getLogger().info("%s", x.cpu().numpy().mean())


def evaluate(x):
    correct = 0
    correct += (x.argmax(1) == torch.arange(64, device="cuda")).sum().item()
    return x.mean(), correct


def compute_metrics(predictions):
    return predictions.sum()


def accuracy(x):
    loss, correct = evaluate(x)
    predictions = []
    predictions.extend(x.max(1)[1].cpu().numpy())
    torch.add(loss, 1)
    compute_metrics(x[:2].argmax(1).cpu())
    print(100 * correct / len(x), np.mean(predictions))


def guards(x):
    for loss in (x.mean(), x.sum()):
        if torch.isnan(loss) or not x.isfinite().all():
            big()
        if not math.isfinite(loss.item()):
            raise ValueError(loss)
        if loss > 100:
            print("spike")
            continue
        assert loss < 1e6


def keeps_the_best(x):
    best, waited = math.inf, 0
    for _ in range(5):
        loss = x.mean().item()
        if loss < best:
            best, waited = loss, 0
            torch.save({"x": x, "best": best}, io.BytesIO())
        else:
            waited += 1
        if waited > 2:
            break


def scaled_step(x):
    layer, scaler = nn.Linear(8, 8, device="cuda"), torch.amp.GradScaler()
    optimizer = torch.optim.Adam(layer.parameters())
    loss = layer(x).mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(layer.parameters(), 1, error_if_nonfinite=True)
    scaler.step(optimizer)
    scaler.update()
    torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).step(loss.detach())
    assert optimizer.state


def offloads(x):
    kept = [x.to("cpu")]
    if kept and not kept[0].is_cuda:
        kept[0].to("cuda")
    nn.Linear(8, 8, device="cuda").cpu()


def solves(x):
    print(torch.linalg.inv(x.T @ x))


@pytest.mark.parametrize("program", [logs, accuracy, guards, keeps_the_best, scaled_step, offloads, solves])
def test_memory_does_not_depend_on(program):
    found = met_by(program)
    assert found and [d for d in found if d.matters or d.kind not in ("logged", "guard", "routing")] == []


def test_a_read_keeps_no_tensor_alive():
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        for program in (filter_on_the_host, rare_heavy_path, MATTER["mask"][0]):
            met_by(program)
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_an_integer_warns_even_where_it_is_only_printed():
    with sizes_only(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = torch.randn(4, device="cuda")
        for _ in range(2):
            print(x.sum().item())
            print(int(x.sum()))
            print(x.long().sum().item())
    assert len(caught) == 2 and caught[1].lineno == caught[0].lineno + 1


def by_where(scores):
    return [len(torch.where(scores.topk(2).indices == e)[0]) for e in range(8)]


def by_one_hot(scores):
    return [len(mask.nonzero()) for mask in nn.functional.one_hot(scores.argmax(-1), 8).T if mask.any()]


def by_sorting(scores):
    chosen = scores.sort(descending=True).indices[:, :2].flatten()
    return [len(part) for part in chosen.argsort().split(chosen.bincount(minlength=8).tolist())]


def by_histogram(scores):
    counts = torch.histc(scores.T.max(0).indices.int(), 8, 0, 7)
    return [len(part) for part in scores.split(counts.tolist())]


@pytest.mark.parametrize(
    ("route", "each"), [(by_where, 2), (by_one_hot, 1), (by_sorting, 2), (by_histogram, 1)]
)
def test_every_expert_gets_its_share(route, each):
    loads = []
    found = met_by(lambda x: loads.extend(route(x.repeat(64, 1))))
    assert len(loads) == 8 and sum(loads) == 4096 * each
    assert all(abs(load - 512 * each) < 100 * each for load in loads)
    assert not any(d.matters for d in found) and "random routing" in {d.stand_in for d in found}


def test_routing_is_marked_and_survives_checkpointing():
    with sizes_only():
        x = torch.randn(64, 8, device="cuda", requires_grad=True)
        chosen = x.topk(3).indices
        checkpoint(lambda x: x[x.argmax(1) == 2].sin(), x, use_reentrant=False).sum().backward()
    assert values_skipped(chosen) and all(len(set(row)) == 3 for row in chosen.tolist())


@pytest.mark.parametrize(("end_token", "words"), [(0, 5000), (2, 5000), (4999, 5000), (0, 65)])
def test_a_text_goes_on_to_its_limit(end_token, words):
    tokens = []

    def program(x):
        for _ in range(20):
            token = (x[:1] @ x.new_empty(8, words)).softmax(-1).multinomial(1)
            if token.item() == end_token:
                break
            tokens.append(token)

    assert [(d.kind, d.matters, d.stand_in) for d in met_by(program)] == [
        ("end token", False, "generating to the limit")
    ]
    assert len(tokens) == 20
