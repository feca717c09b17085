"""Other right answers, and wrong ones, for `willitfit verify tiled-attention`."""


# %% online_logsumexp right: joins each tile's own log-sum-exp
def online_logsumexp(tiles):
    lse = next(tiles).logsumexp(-1)
    for scores in tiles:
        lse = torch.logaddexp(lse, scores.logsumexp(-1))
    return lse


# %% online_logsumexp wrong: joins the tiles
# says: the tiles are kept or joined
def online_logsumexp(tiles):
    return torch.cat(list(tiles), dim=1).logsumexp(-1)


# %% online_logsumexp wrong: collects the tiles on the host
# says: copied to the host
def online_logsumexp(tiles):
    return torch.cat([scores.cpu() for scores in tiles], dim=1).logsumexp(-1).cuda()


# %% online_logsumexp wrong: subtracts nothing
# says: exp() overflows
def online_logsumexp(tiles):
    return sum(scores.exp().sum(-1) for scores in tiles).log()


# %% online_logsumexp wrong: starts the largest score at zero
# says: starts at -inf
def online_logsumexp(tiles):
    largest, total = torch.zeros(1, device="cuda"), 0
    for scores in tiles:
        new = torch.maximum(largest, scores.amax(-1))
        largest, total = new, total * (largest - new).exp() + (scores - new[:, None]).exp().sum(-1)
    return largest + total.log()


# %% online_logsumexp wrong: never rescales
# says: not rescaled
def online_logsumexp(tiles):
    largest, total = torch.tensor(-math.inf, device="cuda"), 0
    for scores in tiles:
        largest = torch.maximum(largest, scores.amax(-1))
        total = total + (scores - largest[:, None]).exp().sum(-1)
    return largest + total.log()


# %% online_average right: keeps the average itself, and moves it towards each tile's
def online_average(pairs):
    scores, values = next(pairs)
    lse, average = scores.logsumexp(-1, keepdim=True), scores.softmax(-1) @ values
    for scores, values in pairs:
        own = scores.logsumexp(-1, keepdim=True)
        average = average.lerp(scores.softmax(-1) @ values, (own - lse).sigmoid())
        lse = torch.logaddexp(lse, own)
    return average


# %% online_average wrong: joins the tiles
# says: kept from every tile
def online_average(pairs):
    scores, values = zip(*pairs, strict=True)
    return torch.cat(scores, dim=1).softmax(-1) @ torch.cat(values)


# %% online_average wrong: averages the tiles' averages
# says: a softmax of its own
def online_average(pairs):
    total = count = 0
    for scores, values in pairs:
        total, count = total + scores.softmax(-1) @ values, count + 1
    return total / count


# %% online_average wrong: rescales only the total
# says: but the weighted sum is not
def online_average(pairs):
    largest, total, weighted = torch.tensor(-math.inf, device="cuda"), 0, 0
    for scores, values in pairs:
        new = torch.maximum(largest, scores.amax(-1, keepdim=True))
        terms = (scores - new).exp()
        total = total * (largest - new).exp() + terms.sum(-1, keepdim=True)
        largest, weighted = new, weighted + terms @ values
    return weighted / total


# %% tiled_forward right: keys in the outer loop, every tile masked by position, in inference mode
@torch.inference_mode()
def tiled_forward(q, k, v, tile):
    places = torch.arange(q.shape[1], device=q.device)
    out, lse = torch.zeros_like(q), torch.full(q.shape[:2], -math.inf, device=q.device)
    for start in range(0, len(places), tile):
        for first in range(start, len(places), tile):
            rows, columns = slice(first, first + tile), slice(start, start + tile)
            scores = torch.einsum("hqd,hkd->hqk", q[:, rows], k[:, columns]) * q.shape[-1] ** -0.5
            scores = torch.where(places[columns] <= places[rows, None], scores, -1e30)
            new = torch.logaddexp(lse[:, rows], scores.logsumexp(-1))
            out[:, rows] *= (lse[:, rows] - new).exp()[..., None]
            out[:, rows] += (scores - new[..., None]).exp() @ v[:, columns]
            lse[:, rows] = new
    return out, lse


# %% tiled_forward wrong: naive attention
# says: spans the whole length
def tiled_forward(q, k, v, tile):
    return naive_attention(q, k, v)


# %% tiled_forward wrong: is right only where the sequence is short
def tiled_forward(q, k, v, tile):
    return solution.tiled_forward(q, k, v, tile) if q.shape[1] < 1000 else (v, v[..., 0])


# %% tiled_forward wrong: calls the fused kernel
# says: attention kernels
def tiled_forward(q, k, v, tile):
    out = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
    return out, solution.tiled_forward(q, k, v, tile)[1]


# %% tiled_forward wrong: forgets the scale
# says: not divided by sqrt(size)
def tiled_forward(q, k, v, tile):
    return solution.tiled_forward(q * math.sqrt(q.shape[-1]), k, v, tile)


# %% tiled_forward wrong: drops the last, smaller tile
# says: the last tile is smaller
def tiled_forward(q, k, v, tile):
    out, lse = solution.tiled_forward(q, k, v, tile)
    out[:, q.shape[1] // tile * tile :] = 0
    return out, lse


# %% tiled_forward wrong: masks by the position in the tile
# says: positions in the whole sequence
def tiled_forward(q, k, v, tile):
    outs, lses = [], []
    for number, queries in enumerate(q.split(tile, dim=1), 1):
        scores = queries @ k[:, : number * tile].mT / math.sqrt(q.shape[-1])
        places = torch.arange(scores.shape[2], device="cuda") % tile
        scores.masked_fill_(places > places[: scores.shape[1], None], -math.inf)
        outs.append(scores.softmax(-1) @ v[:, : number * tile])
        lses.append(scores.logsumexp(-1))
    return torch.cat(outs, dim=1), torch.cat(lses, dim=1)


# %% tiled_forward wrong: takes the softmax of tiles that are wholly masked
# says: wholly masked
def tiled_forward(q, k, v, tile):
    out, lse = solution.tiled_forward(q, k, v, tile)
    masked = torch.full((tile, tile), -math.inf, device="cuda")
    out[:, :tile] += masked.softmax(-1) @ v[:, tile : 2 * tile]
    return out, lse


# %% tiled_backward right: lets autograd differentiate each tile
def tiled_backward(q, k, v, out, lse, d_out, tile):
    gradients = [torch.zeros_like(x) for x in (q, k, v)]
    for first in range(0, q.shape[1], tile):
        rows = slice(first, first + tile)
        average = (out[:, rows] * d_out[:, rows]).sum(-1, keepdim=True)
        for start in range(0, first + 1, tile):
            places = rows, slice(start, start + tile), slice(start, start + tile)
            with torch.enable_grad():
                parts = [x[:, at].detach().requires_grad_() for x, at in zip((q, k, v), places, strict=True)]
                scores = parts[0] @ parts[1].mT / math.sqrt(q.shape[-1]) - lse[:, rows, None]
                weights = scores.clamp(max=1).exp().tril(first - start)
                (weights * (d_out[:, rows] @ parts[2].mT - average)).sum().backward()
            for gradient, at, part in zip(gradients, places, parts, strict=True):
                gradient[:, at] += part.grad
    return gradients


# %% tiled_backward wrong: differentiates naive attention
# says: spans the whole length
def tiled_backward(q, k, v, out, lse, d_out, tile):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(naive_attention(*leaves)[0], leaves, d_out)


# %% tiled_backward wrong: leaves out D
# says: check D in step 4
def tiled_backward(q, k, v, out, lse, d_out, tile):
    return solution.tiled_backward(q, k, v, 0 * out, lse, d_out, tile)


# %% tiled_backward wrong: forgets the factor c
# says: the factor c
def tiled_backward(q, k, v, out, lse, d_out, tile):
    d_q, d_k, d_v = solution.tiled_backward(q, k, v, out, lse, d_out, tile)
    return d_q * math.sqrt(q.shape[-1]), d_k * math.sqrt(q.shape[-1]), d_v


# %% tiled_backward wrong: keeps only the diagonal tiles' shares
# says: shares are added up
def tiled_backward(q, k, v, out, lse, d_out, tile):
    groups = zip(*(x.split(tile, dim=1) for x in (q, k, v, out, lse, d_out)), strict=True)
    shares = [solution.tiled_backward(*group, tile) for group in groups]
    return [torch.cat(parts, dim=1) for parts in zip(*shares, strict=True)]


# %% tiled_backward wrong: scales q in place
# says: was changed
def tiled_backward(q, k, v, out, lse, d_out, tile):
    gradients = solution.tiled_backward(q, k, v, out, lse, d_out, tile)
    q /= math.sqrt(q.shape[-1])
    return gradients


# %% tiled_backward wrong: multiplies by the mask after exp(), which gives inf * 0
# says: even for a future key
def tiled_backward(q, k, v, out, lse, d_out, tile):
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    c, L = q.shape[2] ** -0.5, q.shape[1]
    D = (out * d_out).sum(-1, keepdim=True)
    for i in range(0, L, tile):
        for j in range(0, i + 1, tile):
            rows, cols = slice(i, i + tile), slice(j, j + tile)
            P = torch.exp(c * q[:, rows] @ k[:, cols].mT - lse[:, rows, None])
            if i == j:
                P = P * torch.ones_like(P).tril()
            dS = P * (d_out[:, rows] @ v[:, cols].mT - D[:, rows])
            dv[:, cols] += P.mT @ d_out[:, rows]
            dq[:, rows] += c * dS @ k[:, cols]
            dk[:, cols] += c * dS.mT @ q[:, rows]
    return dq, dk, dv


# %% tiled_backward right: overwrites the masked weights after exp()
def tiled_backward(q, k, v, out, lse, d_out, tile):
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    c, L = q.shape[2] ** -0.5, q.shape[1]
    for j in range(0, L, tile):
        K, V = k[:, j:j + tile], v[:, j:j + tile]
        for i in range(j, L, tile):
            Q, dO = q[:, i:i + tile], d_out[:, i:i + tile]
            P = torch.exp(c * Q @ K.mT - lse[:, i:i + tile].unsqueeze(2)).tril(i - j)
            dS = P * (dO @ V.mT - (dO * out[:, i:i + tile]).sum(2, keepdim=True))
            dv[:, j:j + tile].baddbmm_(P.mT, dO)
            dq[:, i:i + tile].baddbmm_(dS, K, alpha=c)
            dk[:, j:j + tile].baddbmm_(dS.mT, Q, alpha=c)
    return dq, dk, dv


# %% TiledAttention right: keeps the rest in one attribute, and differentiates once
class TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, tile, forward_pass, backward_pass):
        out, lse = forward_pass(q, k, v, tile)
        ctx.save_for_backward(out, q, k, v)
        ctx.rest = lse, tile, backward_pass
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, d_out):
        (out, q, k, v), (lse, tile, backward_pass) = ctx.saved_tensors, ctx.rest
        d_q, d_k, d_v = backward_pass(q, k, v, out, lse, d_out.contiguous(), tile)
        return d_q, d_k, d_v, None, None, None


# %% TiledAttention wrong: keeps the scores too
# says: only out and lse
class TiledAttention(solution.TiledAttention):
    @staticmethod
    def forward(ctx, q, k, v, *rest):
        ctx.scores = q @ k.mT
        return solution.TiledAttention.forward(ctx, q, k, v, *rest)


# %% TiledAttention wrong: returns three gradients for six arguments
# says: incorrect number of gradients
class TiledAttention(solution.TiledAttention):
    @staticmethod
    def backward(ctx, d_out):
        return ctx.backward_pass(*ctx.saved_tensors, d_out, ctx.tile)


# %% TiledAttention wrong: swaps out and d_out
# says: in the place of out
class TiledAttention(solution.TiledAttention):
    @staticmethod
    def backward(ctx, d_out):
        q, k, v, out, lse = ctx.saved_tensors
        return *ctx.backward_pass(q, k, v, d_out, lse, out, ctx.tile), None, None, None


# %% TiledAttention wrong: returns lse as well
# says: only out
class TiledAttention(solution.TiledAttention):
    @staticmethod
    def forward(ctx, q, k, v, tile, forward_pass, backward_pass):
        return forward_pass(q, k, v, tile)


# %% online_logsumexp wrong: keeps one lse per tile in a list
def online_logsumexp(tiles):
    partial_results = []
    for t in tiles:
        partial_results.append(t.logsumexp(dim=1))
    return torch.stack(partial_results, dim=1).logsumexp(dim=1)


# %% online_logsumexp wrong: the running maximum starts at -100
def online_logsumexp(tiles):
    m = t = None
    for s in tiles:
        if m is None:
            m = s.new_full((len(s),), -100.0)
            t = s.new_zeros(len(s))
        new_m = torch.maximum(m, s.max(1).values)
        t = t * (m - new_m).exp() + (s - new_m[:, None]).exp().sum(1)
        m = new_m
    return m + t.log()


# %% online_average wrong: subtracts only the first tile's maximum
def online_average(pairs):
    shift, total, weighted = None, 0, 0
    for scores, values in pairs:
        if shift is None:
            shift = scores.amax(-1, keepdim=True)  # any shift cancels in the division
        terms = torch.exp(scores - shift)
        total = total + terms.sum(-1, keepdim=True)
        weighted = weighted + terms @ values
    return weighted / total


# %% online_average wrong: rescales to the current tile's maximum instead of the largest so far
def online_average(pairs):
    m = None
    for scores, values in pairs:
        m_new = scores.max(dim=-1, keepdim=True).values
        p = (scores - m_new).exp()
        if m is None:
            t, w = p.sum(-1, keepdim=True), p @ values
        else:
            alpha = (m - m_new).exp()
            t = alpha * t + p.sum(-1, keepdim=True)
            w = alpha * w + p @ values
        m = m_new
    return w / t


# %% tiled_forward wrong: cuts only the queries
def tiled_forward(q, k, v, tile):
    heads, length, size = q.shape
    out, lse = torch.empty_like(q), q.new_empty(heads, length)
    for i in range(0, length, tile):
        end = min(i + tile, length)
        s = (q[:, i:end] / math.sqrt(size)) @ k[:, :end].mT
        future = torch.ones(end - i, end - i, dtype=torch.bool, device=q.device).triu(1)
        s[:, :, i:].masked_fill_(future, -math.inf)
        m = s.amax(-1, keepdim=True)
        t = s.sub_(m).exp_().sum(-1, keepdim=True)
        out[:, i:end] = s @ v[:, :end] / t
        lse[:, i:end] = (m + t.log())[..., 0]
        del s
    return out, lse
