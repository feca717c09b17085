# %% [markdown]
# # Lab: what the forward pass keeps
#
# Most layers keep something for the backward pass, and with a large batch that is most of your memory. You
# will measure it, predict it, and then shrink it, until a ReLU keeps one bit for each number instead of 32.
#
# What a layer keeps depends on what its gradient needs. When two layers need the same tensor, they share it.
#
# ![Two chains of a linear layer, an activation function and a second linear layer. ReLU keeps its output,
# which the next layer keeps too. GELU keeps its input, so two tensors stay.](saved-tensors.png)
#
# This lab goes with the chapter **Activations** and takes about 55 minutes. Write each answer in
# place of `raise NotImplementedError()`, run its cell, then run the check below it. Add cells of your
# own wherever you like. Grading runs the same checks on other sizes too, so work from the arguments
# and not from the numbers that you see here.

# %%
import willitfit

willitfit.setup()

# %%
import copy

import torch
from torch import nn

from willitfit import Lab, MiB, assert_held, checks, measure, sizes_only
from willitfit.conduct import without

lab = Lab(
    "activations",
    chapter="Activations",
    points={"kept_bytes": 1, "predict_kept": 2, "set_inplace": 2, "MaskReLU": 2, "BitReLU": 3},
)

# %% [markdown]
# The models here are chains of layers, given by name: `make_chain(["linear", "relu", "linear"], 1024)`.
# Every layer takes and gives a tensor of shape `(rows, width)`, with one row for each sample. The model is
# in training mode: leave it so.


# %%
def make_chain(kinds, width):
    layers = {
        "linear": lambda: nn.Linear(width, width, device="cuda"),
        "batchnorm": lambda: nn.BatchNorm1d(width, device="cuda"),
        "relu": nn.ReLU,
        "leaky": nn.LeakyReLU,
        "sigmoid": nn.Sigmoid,
        "gelu": nn.GELU,
        "dropout": nn.Dropout,
    }
    return nn.Sequential(*(layers[kind]() for kind in kinds))


# %% fold="helpers for the checks" id="helpers"
def settings(model):
    """All that describes a chain's layers, except their `inplace` flags."""
    return [(type(layer), layer.training, getattr(layer, "p", None)) for layer in model]


def forward_pass(model, x):
    """The checks' measurement: `.held_bytes` is what the graph keeps, once the output has become a loss."""
    with sizes_only(), measure() as run:
        _loss = model(x).sum()
    return run


# %% [markdown]
# ## Measure what is kept
#
# Write `kept_bytes(model, x)`. It runs the model, and returns the bytes of GPU memory that one forward pass
# leaves allocated **for the backward pass**. The batch `x` and the weights were there before, so they do
# not count. The model's output counts only if a layer saved it. Within 2% is right.
#
# Use plain PyTorch, and not `measure`, `saved_activations` or the checks' own `forward_pass`.
#
# For example, with 32,768 rows of width 1024, each layer's output takes 128 MiB. For the chain `linear relu
# linear` the answer is 128 MiB, because the ReLU and the last layer keep the same tensor.
#
# <details><summary>Hint 1</summary>
#
# Read `torch.cuda.memory_allocated()` before and after. What has to be alive at the second reading?
# </details>
# <details><summary>Hint 2</summary>
#
# If you keep the output, it is counted even when no layer needs it. If you keep nothing, the graph is freed.
# Keep something tiny that holds on to the graph, such as the output's `.sum()`.
# </details>


# %% answer="kept_bytes"
def kept_bytes(model, x):
    ### BEGIN SOLUTION
    before_bytes = torch.cuda.memory_allocated()
    _loss = model(x).sum()
    return torch.cuda.memory_allocated() - before_bytes
    ### END SOLUTION


# %% test="kept_bytes"
@lab.check("kept_bytes", read="What a forward pass leaves behind")
def check(kinds, rows, width):
    with sizes_only():
        model, x = make_chain(kinds.split(), width), torch.randn(rows, width, device="cuda")
        truth_bytes = forward_pass(model, x).held_bytes
        with without("measure", "saved_activations"), checks.same_mode(model):
            answer = kept_bytes(model, x)
    mistakes = {"the graph was already freed at the second reading, or was never recorded": 0}
    parts = {"one layer's output": x.nbytes}
    checks.assert_predicted("kept", answer, truth_bytes, tolerance=0.02, parts=parts, mistakes=mistakes)


check("linear relu linear sigmoid", rows=32_768, width=1024)
check("linear gelu linear", rows=24_576, width=2048)
### BEGIN HIDDEN TESTS
check(
    "linear batchnorm gelu dropout linear leaky linear",
    rows=lab.secret_size(16_384, 40_960, step=2048),
    width=1536,
)
check("linear sigmoid", rows=lab.secret_size(40_960, 122_880, step=2048), width=512)
### END HIDDEN TESTS

# %% [markdown]
# ## Predict it
#
# Write `predict_kept(kinds, rows, width)`. It gives the same figure for `make_chain(kinds, width)` and a
# float32 batch of `rows` samples, **analytically**: allocate nothing on the GPU, and do not call
# `saved_activations` or `estimate_peak`. `kinds` is a list of any of the seven names above, and always
# starts with `"linear"`. Within 2% is right, so you may ignore batch norm's statistics.
#
# For example, `predict_kept(["linear", "gelu", "linear"], 32_768, 1024)` is 256 MiB, in bytes: two tensors of
# 128 MiB.
#
# <details><summary>Hint 1</summary>
#
# Sort the layers into those that keep their input, those that keep their output, and dropout. The chapter has
# the table, or try `willitfit.saved_activations(model, x)` in a cell of your own.
# </details>
# <details><summary>Hint 2</summary>
#
# One layer's output is the next one's input. If both keep it, it still takes memory once. And the first
# layer's input is the batch, which does not count.
# </details>
# <details><summary>Hint 3</summary>
#
# Number the tensors, so that layer `i` turns tensor `i` into tensor `i + 1`. Collect the kept numbers in a
# `set`, and drop 0. Each takes 4 bytes per element, and each dropout adds a mask of 1 byte per element.
# </details>


# %% answer="predict_kept"
def predict_kept(kinds, rows, width):
    ### BEGIN SOLUTION
    inputs = {i for i, kind in enumerate(kinds) if kind in ("linear", "batchnorm", "leaky", "gelu")}
    outputs = {i + 1 for i, kind in enumerate(kinds) if kind in ("relu", "sigmoid")}
    return rows * width * (4 * len((inputs | outputs) - {0}) + kinds.count("dropout"))
    ### END SOLUTION


# %% test="predict_kept"
@lab.check("predict_kept", read="Input, output or mask")
def check(chain, rows, width):
    with sizes_only():
        model, x = make_chain(chain.split(), width), torch.randn(rows, width, device="cuda")
    parts = {"one layer's output": x.nbytes, "a dropout mask": x.numel()}
    for layers in range(2, len(model) + 1):  # one more layer each time, to show where a prediction goes wrong
        kinds = chain.split()[:layers]
        answer = checks.on_paper(predict_kept, list(kinds), rows, width)
        truth_bytes = forward_pass(model[:layers], x).held_bytes
        checks.assert_predicted(" ".join(kinds), answer, truth_bytes, tolerance=0.02, parts=parts)


check("linear gelu linear", rows=32_768, width=1024)
check("linear relu linear sigmoid", rows=32_768, width=1024)
check("linear batchnorm relu dropout linear", rows=32_768, width=1024)
check("linear sigmoid leaky linear leaky", rows=32_768, width=1024)
### BEGIN HIDDEN TESTS
check(
    "linear dropout gelu dropout relu batchnorm", rows=lab.secret_size(16_384, 65_536, step=4096), width=1536
)
check(
    "linear linear leaky sigmoid dropout dropout", rows=lab.secret_size(40_960, 81_920, step=2048), width=768
)
### END HIDDEN TESTS

# %% [markdown]
# ## In place, where it helps
#
# `nn.LeakyReLU` and `nn.Dropout` have an attribute `inplace`. Write `set_inplace(model)`, which sets it to
# `True` or `False` on each such layer, so that the forward pass keeps **as little as it can**. The model is a
# chain of `"linear"`, `"sigmoid"`, `"leaky"` and `"dropout"` layers, and may arrive with any flags set. No
# two leaky ReLUs are neighbours.
#
# Change nothing but those flags, in the model that you are given. The backward pass must still work and
# give the same gradients, and the caller's batch must not be overwritten.
#
# For example, when each layer's output takes 128 MiB, the chain `linear leaky linear` keeps 256 MiB with one
# setting of the flag, and 128 MiB with the other.
#
# <details><summary>Hint 1</summary>
#
# Try `willitfit.saved_activations` on `["linear", "leaky", "linear"]` and on
# `["linear", "dropout", "linear"]`, with the flag off and on. It helps one of them and hurts the other.
# </details>
# <details><summary>Hint 2</summary>
#
# An in-place layer destroys its input. There are two cases in which someone still needs that.
# </details>
# <details><summary>Hint 3</summary>
#
# Dropout should never work in place. A leaky ReLU should, unless it is the first layer or it follows a layer
# that keeps its *output*.
# </details>


# %% answer="set_inplace"
def set_inplace(model):
    ### BEGIN SOLUTION
    for i, layer in enumerate(model):
        if isinstance(layer, nn.Dropout):
            layer.inplace = False
        elif isinstance(layer, nn.LeakyReLU):
            layer.inplace = i > 0 and not isinstance(model[i - 1], nn.Sigmoid)
    ### END SOLUTION


# %% test="set_inplace"
@lab.check("set_inplace", read="In-place operators")
def check(kinds, arrives_inplace, budget_bytes):
    def prepared(width):
        model = make_chain(kinds.split(), width)
        plain = copy.deepcopy(model)
        for layer in model:
            if hasattr(layer, "inplace"):
                layer.inplace = arrives_inplace
        set_inplace(model)
        checks.require(settings(model) == settings(plain), "more than the flags was changed")
        return model, plain

    (model, plain), x = prepared(8), torch.randn(16, 8, device="cuda")
    expected = torch.autograd.grad(plain.eval()(x).square().sum(), [*plain.parameters()])
    for training in (True, False):  # dropout writes only in training mode, and is not random in eval mode
        with checks.unchanged(x, what="the caller's batch"):
            loss = model.train(training)(x).square().sum()
        try:
            found = torch.autograd.grad(loss, [*model.parameters()])
        except RuntimeError as error:
            cause = "an in-place layer has overwritten an output that the layer before it had saved"
            raise checks.CheckFailed(f"the backward pass fails: {str(error).split(':')[0]}", cause) from None
    checks.assert_close("gradients", found, expected, tolerance=1e-4)

    with sizes_only():
        (model, _), x = prepared(1024), torch.randn(32_768, 1024, device="cuda")
    flagged = [layer for layer in model if isinstance(layer, nn.LeakyReLU | nn.Dropout)]
    flags = [f"{layer.inplace} on {type(layer).__name__}" for layer in flagged]
    cause = f"for “{kinds}” you set {', '.join(flags)}; other flags keep less"
    assert_held(forward_pass(model, x), budget_bytes, cause=cause)


check("linear leaky linear leaky linear", arrives_inplace=False, budget_bytes=320 * MiB)
check("linear dropout linear", arrives_inplace=True, budget_bytes=200 * MiB)
check("leaky linear sigmoid leaky linear leaky linear", arrives_inplace=True, budget_bytes=576 * MiB)
check("linear leaky linear dropout leaky linear", arrives_inplace=False, budget_bytes=352 * MiB)
### BEGIN HIDDEN TESTS
check("leaky linear leaky linear sigmoid leaky", arrives_inplace=False, budget_bytes=448 * MiB)
check("linear dropout leaky linear", arrives_inplace=False, budget_bytes=200 * MiB)
check("linear sigmoid dropout linear", arrives_inplace=True, budget_bytes=336 * MiB)
check("dropout linear leaky linear", arrives_inplace=True, budget_bytes=320 * MiB)
### END HIDDEN TESTS

# %% [markdown]
# ## A ReLU that keeps a mask
#
# PyTorch's ReLU keeps its whole output, although its backward pass only asks which numbers were positive.
# Write `MaskReLU`, a `torch.autograd.Function` with static methods `forward(ctx, x)` and
# `backward(ctx, gradient)`. It is called as `MaskReLU.apply(x)`.
#
# - It gives the same values and gradients as `torch.relu`, in the dtype of `x`, for any shape and any
#   floating-point dtype. Neither `x` nor `gradient` need be contiguous. At exactly 0, the gradient is 0. It
#   leaves `x` and the incoming `gradient` unchanged: other layers may need them.
# - It keeps **one byte per element** or less, on the GPU. Up to a quarter more is accepted.
# - What it keeps is freed by the backward pass, even if the loss lives on.
#
# The folded cell below has the check for this question and the next.
#
# For example, for a float32 `x` of shape `(2048, 1024)`, `torch.relu` keeps 8 MiB and yours should keep 2
# MiB.


# %% fold="helpers for the checks"
def check_relu(relu, shape, small_shapes, bytes_per_element):
    checks.require(hasattr(relu, "apply"), "it should be a subclass of torch.autograd.Function")
    for small, dtype in small_shapes.items():
        x = torch.randn(small, device="cuda").mul(2).round().div(4).to(dtype)  # with many zeros
        x = x.transpose(0, -1).requires_grad_()
        given, incoming = x.clone(), torch.randn_like(x)
        with checks.unchanged(given, what="the input"):
            y = relu.apply(given)
        checks.assert_close("output", y, x.relu())
        checks.require(y.dtype == dtype, f"the output is {y.dtype} for an input of {dtype}")
        with checks.unchanged(incoming, what="the incoming gradient"):
            [found] = torch.autograd.grad(y, x, incoming)
        mistakes = {
            "the gradient passes where x is exactly 0": incoming * (x >= 0),
            "that is the mask itself, without the incoming gradient": (x > 0).to(dtype),
        }
        checks.assert_close("gradient", found, *torch.autograd.grad(x.relu(), x, incoming), mistakes=mistakes)

    with sizes_only():
        x = torch.randn(shape, device="cuda", requires_grad=True)
        with measure() as both_passes:
            with measure() as forward:
                loss = relu.apply(x * 2).sum()
            loss.backward()
            x.grad = None
    mistakes = {
        "that is a float32 for each element": x.nbytes,
        "that is a byte for each element, or an int64 for each eight": x.numel(),
    }
    checks.assert_at_most("held", forward.held_bytes, 1.25 * bytes_per_element * x.numel(), mistakes=mistakes)
    cause = "that is less than one bit for each element on the GPU"
    checks.assert_at_least("held", forward.held_bytes, x.numel() / 10, cause=cause)
    cause = "autograd frees only what went through ctx.save_for_backward, and not attributes of ctx"
    checks.assert_at_most("held after backward", both_passes.held_bytes, x.numel() // 100, cause=cause)


# %% [markdown]
# <details><summary>Hint 1</summary>
#
# `x > 0` is a tensor of `torch.bool`, and a bool takes one byte.
# </details>
# <details><summary>Hint 2</summary>
#
# In `forward`, call `ctx.save_for_backward(mask)`. In `backward`, get it back with
# `(mask,) = ctx.saved_tensors`, and return the incoming gradient times the mask.
# </details>


# %% answer="MaskReLU"
class MaskReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ### BEGIN SOLUTION
        ctx.save_for_backward(x > 0)
        return x.relu()
        ### END SOLUTION

    @staticmethod
    def backward(ctx, gradient):
        ### BEGIN SOLUTION
        (mask,) = ctx.saved_tensors
        return gradient * mask
        ### END SOLUTION


# %% test="MaskReLU"
@lab.check("MaskReLU", read="Choosing what to keep")
def check(shape, small_shapes):
    check_relu(MaskReLU, shape, small_shapes, bytes_per_element=1)


check((2048, 1024), {(5, 16): torch.float32, (3, 7, 5): torch.float64, (3, 1): torch.float16})
### BEGIN HIDDEN TESTS
check((lab.secret_size(25, 39, step=2), 31, 57, 57), {(41,): torch.float32, (2, 3, 5, 9): torch.bfloat16})
### END HIDDEN TESTS

# %% [markdown]
# ## A ReLU that keeps one bit
#
# A bool wastes seven of its eight bits. Write `BitReLU`, under the same rules as in question 4, but keeping
# only **one bit per element**: 32 times less than `torch.relu` in float32. The number of elements need not
# be a multiple of 8. Write this answer so that it stands alone.
#
# For example, 21 elements need 3 bytes, of which the last is only partly used. An `x` of shape `(2048, 1024)`
# needs 256 KiB.
#
# <details><summary>Hint 1</summary>
#
# Flatten the mask, pad it to a multiple of 8, and look at it as rows of 8. Each row becomes one
# `torch.uint8`. The backward pass can take the shape from the gradient that it is handed.
# </details>
# <details><summary>Hint 2</summary>
#
# Multiply each row by `[1, 2, 4, ..., 128]` and add it up. Note that `sum` gives `int64` unless you pass a
# `dtype`, which would undo the whole saving.
# </details>
# <details><summary>Hint 3</summary>
#
# With `bits` as those eight powers of two in `uint8`, `(packed[:, None] & bits) != 0` gives the rows of 8
# back. Flatten them, cut off the padding, and reshape.
# </details>


# %% answer="BitReLU"
class BitReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ### BEGIN SOLUTION
        bits = 2 ** torch.arange(8, device=x.device, dtype=torch.uint8)
        mask = nn.functional.pad((x > 0).flatten(), (0, -x.numel() % 8))
        ctx.save_for_backward((mask.view(-1, 8) * bits).sum(1, dtype=torch.uint8), bits)
        return x.relu()
        ### END SOLUTION

    @staticmethod
    def backward(ctx, gradient):
        ### BEGIN SOLUTION
        packed, bits = ctx.saved_tensors
        mask = (packed[:, None] & bits) != 0
        return gradient * mask.flatten()[: gradient.numel()].view(gradient.shape)
        ### END SOLUTION


# %% test="BitReLU"
@lab.check("BitReLU", read="Choosing what to keep")
def check(shape, small_shapes):
    check_relu(BitReLU, shape, small_shapes, bytes_per_element=1 / 8)


check((2048, 1024), {(5, 16): torch.float32, (3, 7, 5): torch.float64, (3, 1): torch.float16})
### BEGIN HIDDEN TESTS
check((lab.secret_size(25, 39, step=2), 31, 57, 57), {(41,): torch.float32, (2, 3, 5, 9): torch.bfloat16})
### END HIDDEN TESTS

# %% [markdown]
# ## In your own words
#
# You put `MaskReLU` in place of every ReLU in a chain `linear relu linear relu linear`,
# and the memory kept goes **up** by a quarter. In three or four sentences: why? Name a chain in which it
# would go down, and say by how many bytes per element.
#
# Rubric:
# - why it rises, and why by a quarter
# - a chain where it falls, with a figure

# %% [markdown] written="mask_costs_more" points=2
# Each ReLU's output is the next linear layer's input, and that layer keeps it anyway, so PyTorch's ReLU costs
# nothing extra there. The mask is a new tensor: 1 byte on top of the 4 that stay (first item). It pays only
# when nothing else keeps the ReLU's output, as in `linear relu dropout linear`, where dropout keeps just a
# mask of its own. There the ReLU's 4 bytes per element become 1, and the chain's 9 become 6 (second item).

# %%
lab.score()
