"""Other right answers, and wrong ones, for `willitfit verify frontier`."""


# %% backward_in_20 right: re-entrant checkpoints, on an input that requires a gradient
def backward_in_20(model, x, y):
    x = x.detach().requires_grad_()
    for block in model[:-1]:
        x = checkpoint(block, x, use_reentrant=True)
    F.mse_loss(model[-1](x), y).backward()


# %% backward_in_20 wrong: the plain pass
def backward_in_20(model, x, y):
    plain_backward(model, x, y)


# %% backward_in_20 wrong: micro-batches
# says: the batch was split
def backward_in_20(model, x, y):
    for rows, targets in zip(x.chunk(6), y.chunk(6), strict=True):
        (F.mse_loss(model(rows), targets, reduction="sum") / y.numel()).backward()


# %% backward_in_20 wrong: offloads what is saved
# says: copied to the host
def backward_in_20(model, x, y):
    with torch.autograd.graph.save_on_cpu():
        plain_backward(model, x, y)


# %% backward_in_20 wrong: re-entrant checkpoints, on an input that requires no gradient
# says: re-entrant checkpoint got no input
def backward_in_20(model, x, y):
    for block in model[:-1]:
        x = checkpoint(block, x, use_reentrant=True)
    F.mse_loss(model[-1](x), y).backward()


# %% backward_in_20 right: wraps the model's blocks in place, which renames their parameters
class Checkpointed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block
    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)
def backward_in_20(model, x, y):
    for i in range(len(model) - 1):
        model[i] = Checkpointed(model[i])
    plain_backward(model, x, y)


# %% backward_in_20 wrong: re-entrant checkpoints round every block, so that the loss has no graph
# says: re-entrant checkpoint got no input
def backward_in_20(model, x, y):
    for block in model:
        x = checkpoint(block, x, use_reentrant=True)
    F.mse_loss(x, y).backward()


# %% backward_in_50 right: selective checkpointing that keeps the hidden layers' products
def backward_in_50(model, x, y):
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    def policy(_context, operator, *args, **_):
        keep = operator == torch.ops.aten.mm.default and args[1].shape[1] > 64
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    for block in model:
        x = checkpoint(block, x, use_reentrant=False, context_fn=contexts)
    F.mse_loss(x, y).backward()


# %% backward_in_50 wrong: checkpoints whole blocks, which earns half
# says: no matrix product needs to run twice
def backward_in_50(model, x, y):
    for block in model[:10]:
        x = checkpoint(block, x, use_reentrant=False)
    F.mse_loss(model[10:](x), y).backward()


# %% backward_in_50 wrong: a closure over the loop's variable
# says: read a loop's variable
def backward_in_50(model, x, y):
    for wide, deep in zip(model[::2], model[1::2], strict=True):
        x = checkpoint(lambda x: deep(wide(x)), x, use_reentrant=False)  # noqa: B023
    F.mse_loss(x, y).backward()


# %% backward_in_50 wrong: saves tensors in 16 bits
# says: comes from rounding
def backward_in_50(model, x, y):
    def pack(tensor):
        return tensor.half() if tensor.numel() > 100_000 else tensor

    for block in model[:4]:
        x = checkpoint(block, x, use_reentrant=False)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.float()):
        plain_backward(model[4:], x, y)


# %% backward_in_50 wrong: leaves out the residual connection
# says: all that Block.forward does
def backward_in_50(model, x, y):
    for block in model:
        h = checkpoint(lambda layer, t: layer(normalize(t)), block.layers[0], x, use_reentrant=False)
        for layer in block.layers[1:]:
            h = checkpoint(lambda layer, t: layer(F.gelu(t)), layer, h, use_reentrant=False)
        x = h
    F.mse_loss(x, y).backward()


# %% backward_in_35 right: a backward pass by hand, which repeats only the wide blocks' first product
@torch.no_grad()
def backward_in_35(model, x, y):
    kept = []
    for block in model:
        hidden = [block.layers[0](normalize(x))]
        if len(block.layers) == 3:
            hidden.append(block.layers[1](F.gelu(hidden[0])))
        kept.append([x, *hidden] if len(hidden) == 2 else [x])
        x = x + block.layers[-1](F.gelu(hidden[-1]))
        del hidden
    gradient = 2 * (x - y) / y.numel()
    for block in reversed(model):
        inputs, flowing = kept.pop(), gradient
        if len(inputs) == 1:
            inputs.append(block.layers[0](normalize(inputs[0])))
        for layer in reversed(block.layers):
            with torch.enable_grad():
                before = inputs.pop().detach().requires_grad_()
                after = F.gelu(before) if inputs else normalize(before)
            layer.weight.grad = flowing.T @ after
            [flowing] = torch.autograd.grad(after, before, flowing @ layer.weight)
        gradient = gradient + flowing


# %% backward_in_35 wrong: checkpoints whole blocks, which earns half
# says: half of the points
def backward_in_35(model, x, y):
    for block in model[:12]:
        x = checkpoint(block, x, use_reentrant=False)
    F.mse_loss(model[12:](x), y).backward()


# %% backward_in_35 wrong: does products to no purpose, and gives zeros
# says: every value is zero
@torch.no_grad()
def backward_in_35(model, x, y):
    for _ in range(3):
        model(x)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)


# %% backward_in_35 wrong: returns the loss, with no backward pass
# says: call backward() itself
def backward_in_35(model, x, y):
    return F.mse_loss(checkpoint(model, x, use_reentrant=False), y)


# %% backward_in_12 right: keeps every fourth input, and walks back by hand
def backward_in_12(model, x, y):
    kept, gradient = {0: x}, None
    for number in reversed(range(16)):
        with torch.no_grad():
            start = max(kept)
            x = kept[start]
            for earlier in range(start, number):
                x = model[earlier](x)
                if earlier % 4 == 3 or earlier >= number // 4 * 4:
                    kept[earlier + 1] = x
        x = kept.pop(number).detach().requires_grad_()
        if gradient is None:
            F.mse_loss(model[number](x), y).backward()
        else:
            model[number](x).backward(gradient)
        gradient = x.grad


# %% backward_in_12 wrong: checkpoints each block once
def backward_in_12(model, x, y):
    for block in model:
        x = checkpoint(block, x, use_reentrant=False)
    F.mse_loss(x, y).backward()


# %% backward_in_12 wrong: checkpoints groups of plain blocks
def backward_in_12(model, x, y):
    for first in range(0, 16, 4):
        x = checkpoint(model[first : first + 4], x, use_reentrant=False)
    F.mse_loss(x, y).backward()


# %% backward_in_12 wrong: stops the gradient after the last blocks
# says: the graph is cut
def backward_in_12(model, x, y):
    with torch.no_grad():
        x = model[:-1](x)
    plain_backward(model[-1], x, y)


# %% backward_in_12 wrong: makes the same model and data on the CPU, from the seed
# says: ran on the CPU
def backward_in_12(model, x, y):
    torch.manual_seed(torch.initial_seed())
    plain_backward(twin := make_model(), *torch.randn(2, 2048, 64))
    for parameter, other in zip(model.parameters(), twin.parameters(), strict=True):
        parameter.grad = other.grad.cuda()


# %% backward_in_12 wrong: adds up the squared errors
# says: the loss has another scale
def backward_in_12(model, x, y):
    def run(blocks, h):
        for b in blocks:
            h = checkpoint(b, h, use_reentrant=False)
        return h
    for i in range(0, 12, 4):
        x = checkpoint(run, model[i:i + 4], x, use_reentrant=False)
    (run(model[12:], x) - y).square().sum().backward()
