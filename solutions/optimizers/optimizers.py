# %% [markdown]
# # Lab: four copies of the model, and how to remove them
#
# Training with Adam holds the weights, their gradients and Adam's first and second moments. During each
# step it briefly holds a fifth copy as well. You will calculate the state, then remove the copies one at a
# time, and the trained weights will stay the same.
#
# The last questions build on one idea: a gradient can be used and freed as soon as it exists.
#
# ![In an ordinary step the gradients of four layers all exist at once. When the optimizer steps inside the
# backward pass, each is freed before the next is made.](step-in-backward.png)
#
# This lab goes with the chapter **Optimizer state** and takes about 55 minutes. Write each answer in
# place of `raise NotImplementedError()`, run its cell, then run the check below it. Add cells of your
# own wherever you like. Grading runs the same checks on other sizes too, so work from the arguments
# and not from the numbers that you see here.

# %%
import willitfit

willitfit.setup()

# %%
import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from willitfit import Lab, assert_peak, checks, measure, sizes_only
from willitfit.conduct import watch_batches

lab = Lab(
    "optimizers",
    chapter="Optimizer state",
    points={
        "predict_state_bytes": 2,
        "train_adam": 1,
        "gan_round": 2,
        "train_in_backward": 2,
        "clipped_step": 3,
    },
)

# %% [markdown]
# The models here are wide and the batches small, so nearly all the memory is copies of the weights. Budgets
# are given as multiples of **W**, the bytes of the model's weights. They count *growth*: the weights
# themselves, which exist before your function is called, are not included. Every model arrives without
# gradients at the first call, and all the arithmetic is done on the GPU.


# %%
def make_model(widths, dtype=torch.float32):
    """A `Linear` and a `Tanh` from each width to the next."""
    layers = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):
        layers += [nn.Linear(inputs, outputs, device="cuda", dtype=dtype), nn.Tanh()]
    return nn.Sequential(*layers)


def make_batches(count, width, dtype=torch.float32):
    """A list of `count` pairs (x, y), of 16 samples each."""
    return [tuple(torch.randn(2, 16, width, device="cuda", dtype=dtype)) for _ in range(count)]


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters),
    "momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters),
    "adam": lambda parameters: torch.optim.Adam(parameters),
    "adafactor": lambda parameters: torch.optim.Adafactor(parameters),
}


# %% fold="helpers for the checks" id="helpers"
def check_adam_training(train, depth, width, copies, steps, lr):
    """The check of questions 2 and 4: memory on a large model, then values on a small one."""
    with sizes_only():
        model, batches = make_model([width] * (depth + 1)), make_batches(3, width)
        try:
            with measure() as run, watch_batches(model[0]):
                train(model, batches, lr)
        finally:  # a hook that is left behind would keep this model on the GPU until a restart
            for parameter in model.parameters():
                (parameter._post_accumulate_grad_hooks or {}).clear()
    size_bytes = weight_bytes(model)
    mistakes = {
        "that is 4 W: the gradients, the two moments and a temporary for all parameters": 4 * size_bytes,
        "that is 3 W: the two moments, and all the gradients at once": 3 * size_bytes,
    }
    assert_peak(run, copies * size_bytes, mistakes=mistakes)
    cause = "that is less than Adam's two moments need on the GPU"
    checks.assert_at_least("peak", run.peak_bytes, 1.75 * size_bytes, cause=cause)

    model, batches = make_model([8] * 4), make_batches(steps, 8)
    start = copy.deepcopy(model)
    with checks.still_trainable(model):
        train(model, list(batches), lr)

    def update(algorithm=torch.optim.Adam, zero_grad=True, keep_state=True):
        twin = copy.deepcopy(start)
        optimizer = algorithm(twin.parameters(), lr=lr)
        for x, y in batches:
            F.mse_loss(twin(x), y).backward()
            optimizer.step()
            if zero_grad:
                optimizer.zero_grad()
            if not keep_state:
                optimizer.state.clear()
        return checks.weights_of(twin) - checks.weights_of(start)

    mistakes = {
        "the gradients are not cleared between steps": lambda: update(zero_grad=False),
        "Adam's state starts again at each step": lambda: update(keep_state=False),
        "that is AdamW, which decays the weights": lambda: update(torch.optim.AdamW),
    }
    yours = checks.weights_of(model) - checks.weights_of(start)
    checks.assert_close("the update of the weights", yours, update(), tolerance=5e-4, mistakes=mistakes)
    return model, batches


# %% [markdown]
# ## Calculate the state
#
# Write `predict_state_bytes(model, kind)`. It returns the bytes of GPU memory that the state of
# `OPTIMIZERS[kind](model.parameters())` will take after its first step, within 2%.
#
# Work from the parameters' shapes and dtypes: your function may not allocate GPU memory, or call
# `willitfit.estimate_peak`. Every parameter is a matrix or a vector. Some may be **frozen**
# (`requires_grad` is false), and they need not be float32.
#
# For example, a trainable float32 matrix of 2048 × 4096 takes 32 MiB. For `"adam"` its state takes 64 MiB,
# and for `"adafactor"` only 24 KiB.
#
# <details><summary>Hint 1</summary>
#
# In a cell of your own, take one step on a tiny model and print the shapes in `optimizer.state`. Which
# parameters have an entry?
# </details>
# <details><summary>Hint 2</summary>
#
# Four of the five keep 0, 1 or 2 numbers for each trainable number, in its dtype (`p.element_size()`).
# Adafactor keeps one number for each row and one for each column of a matrix, and one for each element of a
# vector: `sum(p.shape)` covers both.
# </details>


# %% answer="predict_state_bytes"
def predict_state_bytes(model, kind):
    ### BEGIN SOLUTION
    trainable = [p for p in model.parameters() if p.requires_grad]
    if kind == "adafactor":
        return sum(sum(p.shape) * p.element_size() for p in trainable)
    copies = {"sgd": 0, "momentum": 1, "rmsprop": 1, "adam": 2}[kind]
    return copies * sum(p.nbytes for p in trainable)
    ### END SOLUTION


# %% test="predict_state_bytes"
@lab.check("predict_state_bytes", read="What each optimizer keeps")
def check(widths, dtype, frozen):
    def build():
        model = make_model(widths, dtype)
        for name in frozen:
            model.get_parameter(name).requires_grad_(False)
        return model

    for kind, make_optimizer in OPTIMIZERS.items():
        with sizes_only():
            answer, model = checks.on_paper(predict_state_bytes, build(), kind), build()
            model(torch.ones(1, widths[0], device="cuda", dtype=dtype)).sum().backward()
            with measure() as step:
                optimizer = make_optimizer(model.parameters())
                optimizer.step()
        trained_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)
        mistakes = {
            "frozen parameters have no state": step.held_bytes * weight_bytes(model) / trained_bytes,
            f"a number in {dtype} does not take 4 bytes": step.held_bytes * 4 / dtype.itemsize,
        }
        parts = {"the trainable weights": trained_bytes}
        checks.assert_predicted(kind, answer, step.held_bytes, tolerance=0.02, parts=parts, mistakes=mistakes)
        del optimizer


check([2048, 4096, 1024], torch.float32, frozen=[])
check([4096, 1024, 4096, 2048], torch.float16, frozen=["0.weight", "0.bias"])
### BEGIN HIDDEN TESTS
check([1024, 3072, 2048, 512, 4096], torch.float64, frozen=["0.bias", "2.weight", "6.weight", "6.bias"])
check([lab.secret_size(2048, 8192, step=1024) for _ in range(3)], torch.float32, frozen=[])
### END HIDDEN TESTS

# %% [markdown]
# ## Adam without the fifth copy
#
# Write `train_adam(model, batches, lr)`. For each pair `(x, y)` in the list `batches`, in order, it takes one
# Adam step on `F.mse_loss(model(x), y)`, with learning rate `lr` and Adam's other defaults. The state stays
# on the GPU.
#
# The obvious loop grows by 4 W. Your budget is **3.55 W**.
#
# For example, 24 layers of width 2048 make W = 384 MiB. The obvious loop then grows by 1.5 GiB, and yours may
# grow by 1.33 GiB.
#
# <details><summary>Hint 1</summary>
#
# Gradients and state make 3 W. The rest is a temporary inside `optimizer.step()`.
# </details>
# <details><summary>Hint 2</summary>
#
# Adam has three implementations. Look at its arguments `foreach` and `fused`.
# </details>


# %% answer="train_adam"
def train_adam(model, batches, lr):
    ### BEGIN SOLUTION
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, fused=True)
    for x, y in batches:
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    ### END SOLUTION


# %% test="train_adam"
@lab.check("train_adam", read="The spike inside the step")
def check(depth, width, steps, lr):
    check_adam_training(train_adam, depth, width, 3.55, steps, lr)


check(depth=24, width=2048, steps=4, lr=0.04)
### BEGIN HIDDEN TESTS
check(depth=20, width=3072, steps=7, lr=0.015)
### END HIDDEN TESTS

# %% [markdown]
# ## Two networks, one set of gradients
#
# A GAN trains two networks in turns: a generator, and a discriminator that is called `critic` here. Write
# `gan_round(generator, critic, generator_optimizer, critic_optimizer, real, noise)`, which does two things,
# in this order:
#
# 1. one step of `critic_optimizer` on `critic(generator(noise)).mean() - critic(real).mean()`;
# 2. one step of `generator_optimizer` on `-critic(generator(noise)).mean()`, with the updated discriminator.
#
# Each step uses the gradient of its own loss alone. The two networks are the same size, W each, and only one
# set of gradients may be alive at a time: the budget is **1.5 W**, not counting optimizer state. The
# function is called round after round, so leave the optimizers' state alone, and leave both networks
# trainable.
#
# For example, with W = 256 MiB the budget is 384 MiB. That has room for the gradients of one network, but not
# for the 512 MiB that both would take.
#
# <details><summary>Hint 1</summary>
#
# Both losses pass through both networks, so a plain `backward()` fills the `.grad` of both.
# </details>
# <details><summary>Hint 2</summary>
#
# The discriminator's step needs no graph through the generator. The generator's step does need one through
# the discriminator, but not the gradients of the discriminator's *weights*.
# </details>
# <details><summary>Hint 3</summary>
#
# `loss.backward(inputs=list(network.parameters()))` fills only that network's gradients. Call `zero_grad()`
# directly after each step.
# </details>


# %% answer="gan_round"
def gan_round(generator, critic, generator_optimizer, critic_optimizer, real, noise):
    ### BEGIN SOLUTION
    fake = generator(noise)
    (critic(fake.detach()).mean() - critic(real).mean()).backward()
    critic_optimizer.step()
    critic_optimizer.zero_grad()
    (-critic(fake).mean()).backward(inputs=list(generator.parameters()))
    generator_optimizer.step()
    generator_optimizer.zero_grad()
    ### END SOLUTION


# %% test="gan_round"
@lab.check("gan_round", read="Two optimizers in turns")
def check(depth, width, make_optimizer):
    with sizes_only():
        nets, batches = [make_model([width] * (depth + 1)) for _ in range(2)], make_batches(2, width)
        optimizers = [torch.optim.SGD(net.parameters()) for net in nets]
        with measure() as run, watch_batches(nets[0][0]), watch_batches(nets[1][0]):
            for real, noise in batches:
                gan_round(*nets, *optimizers, real, noise)
    size_bytes = weight_bytes(nets[0])
    assert_peak(run, 1.5 * size_bytes, mistakes={"that is two sets of gradients at once": 2 * size_bytes})
    checks.require(run.peak_bytes > nets[0][0].weight.nbytes, "no gradients were computed on the GPU")

    nets = nn.ModuleList(make_model([8] * 3) for _ in range(2))
    generator, critic = twins = copy.deepcopy(nets)
    yours, ours = ([make_optimizer(net.parameters()) for net in pair] for pair in (nets, twins))
    starts = [checks.weights_of(net) for net in nets]
    for number, (real, noise) in enumerate(make_batches(3, 8), 1):
        with checks.still_trainable(nets):
            gan_round(*nets, *yours, real, noise)
        twins.zero_grad()
        (critic(generator(noise)).mean() - critic(real).mean()).backward()
        ours[1].step()
        twins.zero_grad()
        (-critic(generator(noise)).mean()).backward()
        ours[0].step()
        cause = "round 1 was right, so look at what a round leaves in `.grad` and in the optimizers"
        for i, name in [(1, "critic"), (0, "generator")]:
            updates = [checks.weights_of(pair[i]) - starts[i] for pair in (nets, twins)]
            label = f"the update of the {name} after round {number}"
            checks.assert_close(label, *updates, tolerance=1e-3, cause=cause if number > 1 else "")


check(depth=16, width=2048, make_optimizer=partial(torch.optim.SGD, lr=0.5, momentum=0.9))
### BEGIN HIDDEN TESTS
check(depth=12, width=3072, make_optimizer=partial(torch.optim.Adam, lr=0.02, eps=1e-4))
### END HIDDEN TESTS

# %% [markdown]
# ## Adam without the gradients
#
# Write `train_in_backward(model, batches, lr)`. It trains exactly as `train_adam` does, with the state on the
# GPU, but within **2.55 W**. The state alone is 2 W, so the gradients can never all exist at once.
#
# Leave the model as an ordinary model: a later `backward()` must fill `.grad` and change no weight.
#
# For example, with 24 layers and W = 384 MiB, the state takes 768 MiB of your 979 MiB. All the gradients
# would take 384 MiB more, but those of one layer take only 16 MiB.
#
# <details><summary>Hint 1</summary>
#
# Adam updates each parameter from its own gradient and its own state. Nothing has to wait for the end of the
# backward pass.
# </details>
# <details><summary>Hint 2</summary>
#
# Give each parameter an optimizer of its own. `p.register_post_accumulate_grad_hook(f)` calls `f(p)` as soon
# as `p.grad` is ready, and returns a handle with a `remove()` method.
# </details>


# %% answer="train_in_backward"
def train_in_backward(model, batches, lr):
    ### BEGIN SOLUTION
    optimizers = {p: torch.optim.Adam([p], lr=lr) for p in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        parameter.grad = None

    handles = [p.register_post_accumulate_grad_hook(step) for p in model.parameters()]
    try:
        for x, y in batches:
            F.mse_loss(model(x), y).backward()
    finally:
        for handle in handles:
            handle.remove()
    ### END SOLUTION


# %% test="train_in_backward"
@lab.check("train_in_backward", read="Stepping inside the backward pass")
def check(depth, width, steps, lr):
    model, batches = check_adam_training(train_in_backward, depth, width, 2.55, steps, lr)
    before = checks.weights_of(model)
    model.zero_grad()
    model(batches[0][0]).sum().backward()
    cause = "a hook is still on the parameters"
    checks.require(checks.weights_of(model).equal(before), "a later backward() changes weights", cause=cause)
    filled = all(p.grad is not None for p in model.parameters())
    checks.require(filled, "a later backward() leaves no gradients", cause=cause)


check(depth=24, width=2048, steps=4, lr=0.04)
### BEGIN HIDDEN TESTS
check(depth=20, width=3072, steps=7, lr=0.015)
### END HIDDEN TESTS

# %% [markdown]
# ## Clip a gradient that never exists
#
# Write `clipped_step(model, x, y, lr, max_norm)`. It leaves the same weights as this does:
#
# ```python
# F.mse_loss(model(x), y).backward()
# nn.utils.clip_grad_norm_(model.parameters(), max_norm)
# torch.optim.SGD(model.parameters(), lr=lr).step()
# model.zero_grad()
# ```
#
# Clipping multiplies every gradient by `min(1, max_norm / (norm + 1e-6))`, where `norm` is the Euclidean
# length of **all** the gradients taken as one vector. Keep the `1e-6`: the norm can be zero.
#
# Your budget is **0.35 W**. The difficulty is that the gradients do not all fit on the GPU, but no weight can
# be updated until the norm of all of them is known. The function is called step after step on the same model,
# which has no dropout.
#
# On a virtual GPU, you may see a `SkippedValuesWarning` about the norm. It does no harm: the check measures
# memory on a large model whose values are not computed, and checks values on a small one.
#
# For example, suppose that a model has two gradients, of lengths 3 and 4. Then `norm` is 5, and with
# `max_norm=1` both are multiplied by 0.2.
#
# <details><summary>Hint 1</summary>
#
# The norm is a single number. Can you learn it without keeping the gradients that it came from?
# </details>
# <details><summary>Hint 2</summary>
#
# You may spend time. As long as no weight has changed, a second forward and backward pass gives the same
# gradients as the first.
# </details>
# <details><summary>Hint 3</summary>
#
# First pass: a hook notes each gradient's norm and drops the gradient. Second pass: another hook subtracts
# `lr * factor * p.grad` from `p`, under `torch.no_grad()`, and drops it. Remove the hooks after each pass.
# </details>


# %% answer="clipped_step"
def clipped_step(model, x, y, lr, max_norm):
    ### BEGIN SOLUTION
    def backward_with(use):
        def hook(parameter):
            with torch.no_grad():
                use(parameter)
            parameter.grad = None

        handles = [p.register_post_accumulate_grad_hook(hook) for p in model.parameters()]
        F.mse_loss(model(x), y).backward()
        for handle in handles:
            handle.remove()

    norms = []
    backward_with(lambda p: norms.append(p.grad.norm()))
    factor = min(1, max_norm / (torch.stack(norms).norm().item() + 1e-6))
    backward_with(lambda p: p.sub_(p.grad, alpha=lr * factor))
    ### END SOLUTION


# %% test="clipped_step"
@lab.check("clipped_step", read="Stepping inside the backward pass")
def check(depth, width, lr, max_norms):
    model, batches = make_model([8] * 4), make_batches(len(max_norms), 8)
    batches[-1] = (batches[-1][0], None)  # its targets will be a perfect fit, so that the gradient is zero
    for number, ((x, y), max_norm) in enumerate(zip(batches, max_norms, strict=True), 1):
        y = model(x).detach() if y is None else y
        start, twin = checks.weights_of(model), make_model([8] * 4)
        twin.load_state_dict(model.state_dict())
        with watch_batches(model[0]):
            clipped_step(model, x, y, lr, max_norm)
        F.mse_loss(twin(x), y).backward()
        unclipped = -lr * torch.cat([p.grad.cpu().double().flatten() for p in twin.parameters()])
        norm = nn.utils.clip_grad_norm_(twin.parameters(), max_norm).item()
        torch.optim.SGD(twin.parameters(), lr=lr).step()
        mistakes = {
            "the gradient was not clipped": unclipped,
            "a gradient that is shorter than max_norm was scaled up": unclipped * max_norm / (norm + 1e-6),
        }
        label = f"the update of step {number} (norm {norm:.2g}, max_norm {max_norm:g})"
        updates = [checks.weights_of(net) - start for net in (model, twin)]
        checks.assert_close(label, *updates, tolerance=1e-3, mistakes=mistakes)

    # An answer may branch on the norm. Outside sizes_only(), the last bias gets a gradient above zero.
    with sizes_only():
        model = make_model([width] * (depth + 1))
    [(x, y)] = make_batches(1, width)
    with measure() as run, watch_batches(model[0]):
        clipped_step(model, x, y, lr, 1e-4)
        with sizes_only():
            clipped_step(model, x, y, lr, 100.0)
    size_bytes = weight_bytes(model)
    assert_peak(run, 0.35 * size_bytes, mistakes={"that is all the gradients at once": size_bytes})
    checks.require(run.peak_bytes > model[0].weight.nbytes, "no gradients were computed on the GPU")


check(depth=24, width=2048, lr=2.0, max_norms=[0.05, 100.0, 0.02, 1.0])
### BEGIN HIDDEN TESTS
check(depth=28, width=1792, lr=1.3, max_norms=[50.0, 0.03, 0.5])
### END HIDDEN TESTS

# %% [markdown]
# ## In your own words
#
# A colleague's GAN is short of memory. They propose to call `optimizer.state.clear()` on each network's Adam
# as soon as its step is done, "since it is not needed during the other network's turn". In three or four
# sentences: what does that do to the updates, and how else could they get that memory back?
#
# Rubric:
# - what Adam's step becomes
# - a sound alternative, with its cost

# %% [markdown] written="clearing_state" points=2
# Every step becomes Adam's first step. The moments then hold only the current gradient, so each weight moves
# by the full learning rate in the direction of its gradient's sign: there is no momentum, and the steps no
# longer shrink when the gradient is small or noisy (first item). They could move the idle optimizer's state
# to the host and back, which gives the same updates and costs two copies a turn; or use an optimizer with
# less state, such as RMSprop or Adafactor, which has to be tuned again; or free the idle network's gradients,
# which costs nothing but saves less (second item: any one, with its cost).

# %%
lab.score()
