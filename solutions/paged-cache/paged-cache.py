# %% [markdown]
# # Lab: build a paged KV cache
#
# A server for a language model keeps a KV cache for every request that it is answering. It cannot know how
# long an answer will be. The simple solution reserves room for the longest possible sequence for each
# request, in one contiguous piece. But most requests are short, so most of that memory stays empty, and the
# server has to turn users away while its GPU holds very little.
#
# Operating systems had the same problem with programs, and solved it with pages. PagedAttention, the method
# of the server vLLM, borrows their solution. It cuts the memory into small **blocks** of equal size, and
# gives a sequence one more block whenever it has filled the last. Since any free block will do, the memory
# never fragments. As a second gain, requests that begin with the same tokens can share blocks. In this lab
# you build such a cache in four steps.
#
# ![A contiguous cache reserves the longest length for each sequence, and much of it is unused. A paged cache
# gives each sequence a table of blocks in one pool. Two sequences share the two blocks of their common
# beginning.](drawing.png)
#
# This lab goes with the chapter **Generation** and takes about 90 minutes. Write each answer in place of
# `raise NotImplementedError()`, run its cell, and then run the check below it. An answer may use your earlier
# answers. Grading runs the same checks with other block sizes, larger pools and other requests.
#
# **One rule holds for all questions.** The keys and values stay on the GPU: in one check, at most 1 MiB may
# be copied to the host. Your bookkeeping can live in ordinary Python lists and dicts.

# %%
import willitfit

willitfit.setup()

# %%
import itertools
import math
import os
import random
from collections import Counter, deque
from contextlib import contextmanager
from typing import NamedTuple

import torch

from willitfit import Lab, MiB, assert_peak, checks, format_bytes, measure
from willitfit.checks.work import watch_work

lab = Lab(
    "paged-cache",
    chapter="Generation",
    points={"BlockAllocator": 2, "write_and_read": 2, "PagedCache": 3, "SharingCache": 3},
)


class OutOfBlocks(Exception):
    """Raise this when a block is needed and none is free."""


# %% [markdown]
# ## Hand out blocks
#
# We begin with the bookkeeping, which needs no tensor. The blocks have the numbers 0 to `count - 1`, and an
# allocator knows which of them are free. Later, several sequences will use the same block, and it must stay
# in use until the last of them has finished. So the allocator keeps a **reference count** for each block: the
# number of its users. Python decides in the same way when to free a tensor.
#
# Write the class `BlockAllocator(count)`. At first all blocks are free.
#
# - `allocate()` returns the number of any free block, as an `int`. That block now has one user. If no block
#   is free, it raises `OutOfBlocks` and changes nothing.
# - `share(block)` adds a user to a block that is in use.
# - `release(block)` removes one user from a block that is in use. A block with no user left is free again.
# - `free_count()` returns the number of free blocks.
#
# For example, with 3 blocks, `b = allocate()` leaves 2 free. After `share(b)` and one `release(b)` there are
# still 2, because `b` has one user left. After a second `release(b)` there are 3.
#
# <details><summary>Hint 1</summary>
#
# Two collections are enough. One answers "which block can I hand out?", and the other answers "how many users
# has this block?"
# </details>
# <details><summary>Hint 2</summary>
#
# Follow one block through its life: allocated, shared, released twice, and allocated again. What must its
# count be at each point, and at which single point does it become free?
# </details>


# %% answer="BlockAllocator"
class BlockAllocator:
    def __init__(self, count):
        ### BEGIN SOLUTION
        self.free, self.users = list(range(count)), [0] * count
        ### END SOLUTION

    def allocate(self):
        ### BEGIN SOLUTION
        if not self.free:
            raise OutOfBlocks
        block = self.free.pop()
        self.users[block] = 1
        return block
        ### END SOLUTION

    def share(self, block):
        ### BEGIN SOLUTION
        self.users[block] += 1
        ### END SOLUTION

    def release(self, block):
        ### BEGIN SOLUTION
        self.users[block] -= 1
        if not self.users[block]:
            self.free.append(block)
        ### END SOLUTION

    def free_count(self):
        ### BEGIN SOLUTION
        return len(self.free)
        ### END SOLUTION


# %% test="BlockAllocator"
@lab.check("BlockAllocator", read="PagedAttention")
def check(count, seed):
    chance, owned = random.Random(seed), []  # a block is listed once for each of its users
    allocator, other = BlockAllocator(count), BlockAllocator(count + 1)
    for step in range(20 * count + 20):
        filling = step // (5 * count) % 2 == 0
        action = chance.choices(["allocate", "share", "release"], [6, 2, 1] if filling else [1, 1, 8])[0]
        cause = ""
        if action == "allocate" and len(set(owned)) == count:
            try:
                checks.assert_raises(OutOfBlocks, allocator.allocate, "allocate() with no free block")
            except (LookupError, ValueError) as error:
                cause = "test whether a block is free before you take one, and raise OutOfBlocks if none is"
                checks.require(False, f"allocate() with no free block raised {error!r}", cause=cause)
        elif action == "allocate" or not owned:
            action, block = "allocate", checks.as_count(allocator.allocate(), "the result of allocate()")
            checks.require(block < count, f"allocate() gave block {block}, but the last one is {count - 1}")
            checks.require(block not in owned, f"allocate() gave block {block}, which is still in use")
            owned.append(block)
        elif action == "share":
            allocator.share(block := chance.choice(owned))
            owned.append(block)
        else:
            allocator.release(block := owned.pop(chance.randrange(len(owned))))
            cause = "the block still has a user" if block in owned else "that was the block's last user"
        found, due = checks.as_count(allocator.free_count(), "free_count()"), count - len(set(owned))
        checks.require(found == due, f"after {action}(), free_count() is {found} and not {due}", cause=cause)
    cause = "make the lists in __init__, so that each allocator has its own"
    checks.require(other.free_count() == count + 1, "using one allocator changed another", cause=cause)


check(count=3, seed=1)
check(count=10, seed=2)
### BEGIN HIDDEN TESTS
check(count=1, seed=3)
check(count=25, seed=4)
### END HIDDEN TESTS

# %% [markdown]
# ## Find a token in the pool
#
# All blocks live in one tensor, the **pool**, which has the shape `(blocks, block_size, width)`. A token
# takes one row of `width` numbers. In a real model that row holds the token's keys and values for all layers
# and heads, but the cache does not need to know that.
#
# A sequence's blocks may lie anywhere in the pool, and in any order. Its **block table** is a list of their
# numbers, in the order of the sequence. For example, with a block size of 16 and the table `[7, 2, 9]`, the
# tokens 0 to 15 are in block 7, and the tokens 16 to 31 are in block 2. Token 37 is therefore `pool[9, 5]`.
# To write 6 tokens from position 13 on, you fill the last 3 rows of block 7 and the first 3 rows of block 2.
#
# Write two functions. In both, the table has enough blocks, and perhaps more than are needed.
#
# - `write_rows(pool, table, start, rows)` stores `rows`, of the shape `(count, width)`, as the tokens from
#   position `start` on. It changes the pool in place, and changes no other row of it.
# - `read_rows(pool, table, length)` returns the first `length` tokens, in the shape `(length, width)`.
#
# `count` and `length` are 1 or more. A pool fills most of a GPU, so you cannot afford a copy of it. Each call
# may peak at **4 times the size of the blocks in the table**. (A real server does not even copy those. Its
# attention kernel follows the table and reads the blocks where they lie.)
#
# <details><summary>Hint 1</summary>
#
# Two numbers locate a token: which entry of the table, and which row of that block. How do both follow from
# its position and the block size? You can work them out for all tokens at once, or loop over the blocks.
# </details>
# <details><summary>Hint 2</summary>
#
# Indexing with a list, as in `pool[table]`, makes a copy. That is fine for reading, but what happens to
# values that you then write into it? An assignment reaches the pool only if it indexes the pool itself, or a
# view.
# </details>


# %% answer="write_and_read"
def write_rows(pool, table, start, rows):
    ### BEGIN SOLUTION
    positions, block_size = torch.arange(start, start + len(rows)), pool.shape[1]
    pool[torch.tensor(table)[positions // block_size], positions % block_size] = rows
    ### END SOLUTION


def read_rows(pool, table, length):
    ### BEGIN SOLUTION
    return pool[table].flatten(0, 1)[:length]
    ### END SOLUTION


# %% test="write_and_read"
@lab.check("write_and_read", read="PagedAttention")
def check(blocks, block_size, width, table, start, count):
    pool, rows = (
        torch.randn(blocks, block_size, width, device="cuda"),
        torch.randn(count, width, device="cuda"),
    )
    budget_bytes, cause = 4 * pool[0].nbytes * len(table), "touch only the blocks that are in the table"
    places = list(itertools.product(table, range(block_size)))

    def after_writing(places):
        result = before.clone()
        for place, row in zip(places, rows.cpu(), strict=False):
            result[place] = row
        return result

    before, given = pool.cpu(), rows.clone()
    with measure() as run, watch_work():
        write_rows(pool, list(table), start, given)
    assert_peak(run, budget_bytes, cause=cause)
    mistakes = {
        "the pool has not changed: the rows went into a copy of its blocks": before,
        "the rows begin at the top of a block, and not at `start`": (
            lambda: after_writing(places[start - start % block_size :])
        ),
    }
    in_pool_order = list(itertools.product(range(table[start // block_size], blocks), range(block_size)))
    mistakes["the rows run on into the pool's next block, and not into the table's next block"] = (
        lambda: after_writing(in_pool_order[start % block_size :])
    )
    expected = after_writing(places[start:])
    checks.assert_close("the pool after write_rows()", pool, expected, mistakes=mistakes)

    length = start + count
    with checks.unchanged(pool, what="in read_rows(), the pool"), measure() as run, watch_work():
        answer = read_rows(pool, list(table), length)
    assert_peak(run, budget_bytes, cause=cause)
    whole = torch.stack([expected[place] for place in places])
    mistakes = {"the rows after the last token are returned too": whole}
    checks.assert_close("the result of read_rows()", answer, whole[:length], mistakes=mistakes)


check(blocks=40, block_size=16, width=256, table=[7, 2, 9], start=13, count=6)
check(blocks=40, block_size=16, width=256, table=[31, 0, 12, 5], start=5, count=59)
check(blocks=40, block_size=4, width=512, table=[3, 39], start=4, count=1)
### BEGIN HIDDEN TESTS
check(blocks=150, block_size=7, width=384, table=[149, 8, 77, 3, 120, 41, 0, 66, 9], start=20, count=33)
check(blocks=60, block_size=32, width=128, table=[58], start=0, count=32)
### END HIDDEN TESTS

# %% [markdown]
# ## Serve a stream of requests
#
# Here is the server that will use your cache. It runs up to `at_once` requests together. When a request
# arrives, the server reads its prompt in pieces. After that, each running request gets one new token in each
# round. When a request has finished, the next one takes its place. Ignore `sharing` until question 4.
#
# `model(tokens, first, end)` stands in for a transformer, and gives the rows of the tokens from `first` up to
# `end`. As in a real transformer, a token's row depends on that token *and on all the tokens before it*.


# %%
class Request(NamedTuple):
    name: str
    prompt: list  # token numbers
    reply: list  # what the model will write; the cache is not told


def serve(cache, model, requests, at_once, sharing):
    """Yields each request's tokens and what the cache holds for it: after its prompt, and at its end."""
    waiting, running = deque(requests), {}
    while waiting or running:
        while waiting and len(running) < at_once:
            name, prompt, reply = waiting.popleft()
            known = start_request(cache, name, prompt) if sharing else 0
            for first in range(known, len(prompt), 50):
                cache.append(name, model(prompt, first, min(first + 50, len(prompt))))
            yield prompt, cache.read(name)
            running[name] = list(prompt), deque(reply)
        for name, (tokens, reply) in list(running.items()):
            tokens.append(reply.popleft())
            cache.append(name, model(tokens, len(tokens) - 1, len(tokens)))
            if not reply:
                yield tokens, cache.read(name)
                cache.free(name)
                del running[name]


def start_request(cache, name, prompt):
    known = checks.as_count(cache.start(name, list(prompt)), "the result of start()")
    checks.require(known <= len(prompt), f"start() returned {known} for a prompt of {len(prompt)} tokens")
    return known


# %% fold="helpers for the checks"
class StandInModel:
    def __init__(self, width):
        self.rows = torch.randn(2039, width, device="cuda")

    def numbers(self, tokens):
        return [
            mixed % 2039 for mixed in itertools.accumulate(tokens, lambda a, b: (a * 48271 + b) % 999_983)
        ]

    def __call__(self, tokens, first, end):
        return self.rows[self.numbers(tokens[:end])[first:]]


def some_tokens(chance, count):
    return [chance.randrange(1, 50_000) for _ in range(count)]


def make_requests(count, sharing, seed):
    chance, requests = random.Random(seed), []
    beginnings = [some_tokens(chance, length) for length in (230, 150, 70)]
    beginnings.append(beginnings[0][:100] + some_tokens(chance, 90))
    for number in range(count):
        if sharing:
            prompt = chance.choice(beginnings) + some_tokens(chance, chance.randint(0, 60))
        else:
            prompt = some_tokens(
                chance, chance.randint(230, 290) if number % 5 == 0 else chance.randint(1, 130)
            )
        requests.append(Request(f"request {number}", prompt, some_tokens(chance, chance.randint(1, 9))))
    return requests


class Planner:
    """Takes the place of a cache, to find the size of the pool that the question promises."""

    def __init__(self, block_size):
        self.block_size, self.lengths, self.shareable, self.most_blocks = block_size, Counter(), {}, 0

    def start(self, name, prompt):
        ends = range(self.block_size, len(prompt) + 1, self.block_size)
        self.shareable[name] = {hash(str(prompt[:end])) for end in ends}
        return 0

    def append(self, name, rows):
        self.lengths[name] += len(rows)
        blocks = sum(math.ceil(length / self.block_size) + 2 for length in self.lengths.values())
        repeats = sum(map(len, self.shareable.values())) - len(set().union(*self.shareable.values()))
        self.most_blocks = max(self.most_blocks, blocks - repeats)

    def read(self, name):
        return None

    def free(self, name):
        del self.lengths[name]
        self.shareable.pop(name, None)


@contextmanager
def enough_blocks(when, cause):
    try:
        yield
    except OutOfBlocks:
        checks.require(False, f"the cache ran out of blocks {when}", cause=cause)


def require_rows(found, length, width, cause=""):
    usable = torch.is_tensor(found) and found.is_cuda and found.dtype == torch.float32
    checks.require(usable, "read() should return a float32 tensor on the GPU")
    message = f"read() gave the shape {tuple(found.shape)} for a sequence of {length} tokens of width {width}"
    checks.require(found.shape == (length, width), message, cause=cause)


class Story:
    """A few calls on a small cache, which show one kind of mistake each."""

    def __init__(self, kind, model, blocks, block_size, sharing):
        self.pool = torch.zeros(blocks, block_size, model.rows.shape[1], device="cuda")
        self.cache, self.model, self.sharing, self.tokens = kind(self.pool), model, sharing, {}

    def add(self, name, prompt):
        known = start_request(self.cache, name, prompt) if self.sharing else 0
        self.tokens[name] = prompt[:known]
        self.grow(name, prompt[known:])
        return known

    def grow(self, name, more):
        tokens = self.tokens[name] = self.tokens[name] + more
        if more:
            self.cache.append(name, self.model(tokens, len(tokens) - len(more), len(tokens)))

    def expect(self, name, when, cause):
        found, due = self.cache.read(name), self.model(self.tokens[name], 0, len(self.tokens[name]))
        require_rows(found, *due.shape, cause="only the tokens that the sequence has, and no unused rows")
        checks.require(torch.equal(found, due), f"read() gave wrong rows {when}", cause=cause)

    def fill(self, cause):
        """With no sequence left, a single one must be able to use the whole pool, and no more."""
        blocks, block_size, _ = self.pool.shape
        with enough_blocks("although all earlier sequences had been freed", cause):
            self.add("long", some_tokens(random.Random(0), blocks * block_size - 1))
        self.expect("long", "for a sequence that fills the pool", "")
        stored = set(self.pool[..., 0].flatten().tolist()) >= set(self.cache.read("long")[:, 0].tolist())
        checks.require(
            stored, "the rows are not in the pool", cause="store them in the tensor that you are given"
        )
        checks.assert_raises(OutOfBlocks, lambda: self.grow("long", [1, 2]), "appending to a full pool")


def check_growing(kind, model, block_size, sharing):
    story, chance = Story(kind, model, 8, block_size, sharing), random.Random(1)
    with enough_blocks("with two short sequences", "take a new block only when the last one is full"):
        story.add("a", some_tokens(chance, block_size - 1))
        story.add("b", some_tokens(chance, block_size))
        for count in (1, 1, 1, block_size):
            story.grow("a", some_tokens(chance, count))
            story.grow("b", some_tokens(chance, count))
    for name in "ab":
        story.expect(name, "after several appends", "an append has to go on where the last one ended")
        story.cache.free(name)
    story.fill("free() does not give all of a sequence's blocks back")

    story = Story(kind, model, 8, block_size, sharing)
    story.add("a", some_tokens(chance, 2))
    story.cache.free("a")
    story.add("a", some_tokens(chance, 1))
    cause = "free() has to forget both the sequence's table and its length"
    fault = "a freed name did not start again as an empty sequence"
    checks.require(len(story.cache.read("a")) == 1, fault, cause=cause)
    story.expect("a", "for a name that was freed and used again", cause)


def check_prefixes(kind, model, block_size, seed):
    """Requests come and go at random. Their prompts are made of only two blocks, so that many agree."""
    chance, running = random.Random(seed), {}
    story = Story(kind, model, 48, block_size, sharing=True)
    parts = [some_tokens(chance, block_size) for _ in range(2)]
    for name in map(str, range(70)):
        if len(running) == 6:
            for finished in chance.sample(sorted(running), 3):
                story.cache.free(finished)
                del running[finished]
        picks = chance.choices([0, 1], k=chance.randint(1, 5))
        common = max((len(os.path.commonprefix([picks, other])) for other in running.values()), default=0)
        with enough_blocks("with at most six short sequences", "blocks are not given back"):
            known = story.add(name, [token for pick in picks for token in parts[pick]] + parts[0][:1])
        running[name], due = picks, common * block_size
        cause = (
            "look for the longest prefix that any running sequence has"
            if known < due
            else "share a block only if all the tokens up to its end agree with a running sequence's prompt"
        )
        checks.require(known == due, f"start() returned {known} where {due} tokens agree", cause=cause)
        story.expect(name, "for a shared prefix", "a block is found by a prefix whose rows it does not hold")


def check_stream(kind, model, block_size, count, at_once, sharing, seed):
    requests, planner = make_requests(count, sharing, seed), Planner(block_size)
    list(serve(planner, lambda tokens, first, end: range(first, end), requests, at_once, sharing))
    width, longest = model.rows.shape[1], max(len(each.prompt + each.reply) for each in requests)
    pool = torch.zeros(planner.most_blocks, block_size, width, device="cuda")
    probe, found, numbers = torch.randn(width, device="cuda"), [], []
    cause = "a sequence holds more blocks than it needs" + (", or blocks are not shared" if sharing else "")
    with measure() as run, watch_work(), enough_blocks("in the stream of requests", cause):
        for tokens, rows in serve(kind(pool), model, requests, at_once, sharing):
            require_rows(rows, len(tokens), width)
            found.append(rows @ probe)  # one number for each row, so that the check itself holds little
            numbers += model.numbers(tokens)
            del rows
    assert_peak(run, 5 * longest * width * 4, cause="rows are kept outside the pool, or the pool is copied")
    checks.assert_close(
        "the rows that were read", torch.cat(found), (model.rows @ probe)[numbers], tolerance=1e-4
    )
    contiguous = format_bytes(at_once * longest * width * 4)
    print(f"Served {count} requests from {format_bytes(pool.nbytes)}. A contiguous cache needs {contiguous}.")


# %% [markdown]
# Write the class `PagedCache(pool)`, which keeps any number of sequences in the pool that it is given.
#
# - `append(name, rows)` adds one or more rows to the end of the sequence `name`. A new name starts a new
#   sequence. If it needs a block and none is free, it raises `OutOfBlocks`; the check does not use that cache
#   again.
# - `read(name)` returns all rows of the sequence, in the shape `(length, width)`.
# - `free(name)` forgets the sequence, and makes its blocks free. The name may then be used again.
#
# A sequence takes its blocks as it grows. For example, with a block size of 16, a prompt of 30 tokens takes 2
# blocks. The next two tokens fit into the second block, and only token number 33 takes a third. In this way a
# sequence wastes less than one block, however long it might have become.
#
# The check's pool has the blocks that the running sequences need, and only 2 spare blocks for each of them.
# So you may take a block a little early, but you cannot reserve what a contiguous cache does. Outside the
# pool, the peak may be at most **5 times the size of the longest sequence's rows**, which leaves room for
# `read`.
#
# <details><summary>Hint 1</summary>
#
# Questions 1 and 2 do most of the work. What is left is to remember two things for each name. One is its
# block table. Why is the table alone not enough to know where the next row goes?
# </details>
# <details><summary>Hint 2</summary>
#
# One `append` may need no new block, or several. Work out how many blocks the sequence needs at its new
# length, and compare that with the number that it has.
# </details>


# %% answer="PagedCache"
class PagedCache:
    def __init__(self, pool):
        ### BEGIN SOLUTION
        self.pool, self.block_size = pool, pool.shape[1]
        self.unused, self.tables, self.lengths = list(range(len(pool))), {}, Counter()
        ### END SOLUTION

    def append(self, name, rows):
        ### BEGIN SOLUTION
        table, start = self.tables.setdefault(name, []), self.lengths[name]
        while len(table) * self.block_size < start + len(rows):
            if not self.unused:
                raise OutOfBlocks
            table.append(self.unused.pop())
        positions = torch.arange(start, start + len(rows))
        self.pool[torch.tensor(table)[positions // self.block_size], positions % self.block_size] = rows
        self.lengths[name] += len(rows)
        ### END SOLUTION

    def read(self, name):
        ### BEGIN SOLUTION
        return self.pool[self.tables[name]].flatten(0, 1)[: self.lengths[name]]
        ### END SOLUTION

    def free(self, name):
        ### BEGIN SOLUTION
        self.unused += self.tables.pop(name)
        del self.lengths[name]
        ### END SOLUTION


# %% test="PagedCache"
@lab.check("PagedCache", read="PagedAttention")
def check(block_size, width, requests, at_once, seed):
    model = StandInModel(width)
    check_growing(PagedCache, model, block_size, sharing=False)
    check_stream(PagedCache, model, block_size, requests, at_once, sharing=False, seed=seed)


check(block_size=16, width=512, requests=36, at_once=24, seed=1)
### BEGIN HIDDEN TESTS
check(block_size=12, width=640, requests=40, at_once=26, seed=7)
### END HIDDEN TESTS

# %% [markdown]
# ## Share common prefixes
#
# In a chat service, most prompts begin with the same long instructions. A token's row depends only on the
# tokens up to it, so two prompts with the same beginning, or **prefix**, have the same rows for it. If we
# store those rows once, we save the memory, and the server does not even have to compute them again.
#
# Write `SharingCache(pool)`. It has the methods of `PagedCache`, and one more.
#
# - `start(name, prompt)` starts a sequence whose prompt is this list of tokens. It puts into the sequence the
#   blocks that it can share, and returns the number of **tokens** in them.
#
# The server calls `start` first for every request. Before it does anything else, it then appends the rows of
# the rest of that prompt, if there is any rest. Three rules say what to share.
#
# 1. Share a block if the prompt of a running sequence agrees with the new prompt **from the very first token
#    to the end of that block**. The same tokens after a different beginning have different rows.
# 2. Share only blocks that both prompts fill completely. A sequence will write its own tokens into the rest
#    of a partly filled block. If the new prompt ends exactly at the end of a block, you may share that last
#    block or not, as you like.
# 3. A shared block stays in use until the last of its sequences has been freed. After that, it must be
#    available for other rows.
#
# For example, take a block size of 4, and suppose that A is running with the prompt `1 2 3 4 | 5 6 7 8 | 9`.
#
# | New prompt | `start` returns | Why |
# |---|---|---|
# | `1 2 3 4 5 6 7 8 9 10` | 8 | The first two blocks agree. The third is not full. |
# | `1 2 3 4 5 6 0 0` | 4 | The second block differs. |
# | `0 0 0 0 5 6 7 8` | 0 | The second block has the same tokens, but what comes before it differs. |
#
# The check's pool now has room for each shared block only once, again with 2 spare blocks for each running
# sequence. The limit outside the pool is the same as before.
#
# <details><summary>Hint 1</summary>
#
# You need to find a block from the tokens that determine its rows. A dict can do that, and a tuple can be its
# key. By rule 1, which tokens belong in the key?
# </details>
# <details><summary>Hint 2</summary>
#
# A new prompt's own blocks have to be entered too, so that later prompts can find them. They may not exist
# yet when `start` runs. You can either take them early, or remember the prompt and enter them in `append`.
# </details>
# <details><summary>Hint 3</summary>
#
# Think about the moment when a block loses its last user. Soon it will hold other rows. What happens if your
# dict still leads to it?
# </details>


# %% answer="SharingCache"
class SharingCache:
    def __init__(self, pool):
        ### BEGIN SOLUTION
        self.pool, self.block_size = pool, pool.shape[1]
        self.unused, self.users = list(range(len(pool))), Counter()
        self.tables, self.lengths = {}, {}
        self.block_of, self.prefix_of = {}, {}
        ### END SOLUTION

    def start(self, name, prompt):
        ### BEGIN SOLUTION
        table, known = self.tables.setdefault(name, []), 0
        for end in range(self.block_size, len(prompt) + 1, self.block_size):
            prefix = tuple(prompt[:end])
            if prefix in self.block_of:
                table.append(self.block_of[prefix])
                self.users[table[-1]] += 1
                known = end
            else:  # the server fills this block before another request can ask for it
                table.append(self.take_block())
                self.block_of[prefix], self.prefix_of[table[-1]] = table[-1], prefix
        self.lengths[name] = known
        return known

    def take_block(self):
        if not self.unused:
            raise OutOfBlocks
        self.users[self.unused[-1]] = 1
        return self.unused.pop()
        ### END SOLUTION

    def append(self, name, rows):
        ### BEGIN SOLUTION
        table, start = self.tables[name], self.lengths[name]
        while len(table) * self.block_size < start + len(rows):
            table.append(self.take_block())
        positions = torch.arange(start, start + len(rows))
        self.pool[torch.tensor(table)[positions // self.block_size], positions % self.block_size] = rows
        self.lengths[name] += len(rows)
        ### END SOLUTION

    def read(self, name):
        ### BEGIN SOLUTION
        return self.pool[self.tables[name]].flatten(0, 1)[: self.lengths[name]]
        ### END SOLUTION

    def free(self, name):
        ### BEGIN SOLUTION
        del self.lengths[name]
        for block in self.tables.pop(name):
            self.users[block] -= 1
            if not self.users[block]:
                self.unused.append(block)
                self.block_of.pop(self.prefix_of.pop(block, None), None)
        ### END SOLUTION


# %% test="SharingCache"
@lab.check("SharingCache", read="PagedAttention")
def check(block_size, width, requests, at_once, seed):
    model, chance = StandInModel(width), random.Random(seed)
    w, x, y, z, tail = (some_tokens(chance, count) for count in [block_size] * 4 + [2])

    story = Story(SharingCache, model, 16, block_size, sharing=True)
    story.add("a", w + x + tail)
    known = story.add("b", w + x + y + tail)
    cause = (
        "return the number of tokens, not of blocks"
        if known == 2
        else "the earlier prompt's blocks are not found"
    )
    checks.require(
        known >= 2 * block_size, f"start() returned {known} where 2 full blocks agree", cause=cause
    )
    story.expect(
        "b", "for a sequence that shares two blocks", "its own rows have to go after the shared ones"
    )
    story.add("c", w + x + tail)
    story.grow("a", z[:1])
    story.grow("c", y[:1])
    for name in "ac":
        story.expect(name, "after two equal prompts got different replies", "a partly filled block is shared")
    story.add("d", z + y + tail)
    story.add("e", z + x + tail)
    for name in "de":
        cause = "a block is found by its own tokens alone, but the tokens before it matter too"
        story.expect(name, "where the same tokens follow different beginnings", cause)

    story = Story(SharingCache, model, 8, block_size, sharing=True)
    story.add("a", w + x + tail)
    story.add("b", w + x + tail[:1])
    story.cache.free("a")
    with enough_blocks(
        "with two short sequences", "free() does not give back the blocks that were not shared"
    ):
        story.add("c", some_tokens(chance, 5 * block_size - 1))
    story.expect(
        "b", "after the other user of its blocks was freed", "a block is freed while it still has a user"
    )
    story.cache.free("b")
    story.cache.free("c")
    with enough_blocks("although all earlier sequences had been freed", "a shared block is never given back"):
        story.add("d", some_tokens(chance, 8 * block_size - 1))
    story.cache.free("d")
    story.add("e", w + x + tail)
    story.expect(
        "e", "for a prefix whose blocks had been reused", "a freed block can still be found by its prefix"
    )

    story = Story(SharingCache, model, 16, block_size, sharing=True)
    story.add("a", w + x + tail)
    for name, finished in ["ba", "cb"]:
        known = story.add(name, w + x + tail)
        cause = "free() forgets a prefix although a running sequence still has it"
        fault = f"start() returned {known} where 2 full blocks agree"
        checks.require(known == 2 * block_size, fault, cause=cause)
        story.cache.free(finished)

    check_growing(SharingCache, model, block_size, sharing=True)
    check_prefixes(SharingCache, model, block_size, seed)
    check_stream(SharingCache, model, block_size, requests, at_once, sharing=True, seed=seed)


check(block_size=16, width=512, requests=36, at_once=24, seed=1)
### BEGIN HIDDEN TESTS
check(block_size=12, width=640, requests=40, at_once=26, seed=7)
### END HIDDEN TESTS

# %% [markdown]
# ## In your own words
#
# Your server uses blocks of 16 tokens. One colleague proposes blocks of 1 token, and another proposes blocks
# of 1,024. In three or four sentences, say what each proposal would gain and what it would lose. Think about
# both the unused rows and the sharing.
#
# Rubric:
# - what very large blocks do to the waste and to the sharing
# - what very small blocks gain, and what they cost

# %% [markdown] written="block_size" points=2
# Each sequence leaves about half of its last block unused, so with 1,024 tokens a short request wastes most
# of its memory, nearly as in a contiguous cache. Only full blocks are shared, so a common prefix of fewer
# than 1,024 tokens would not be shared at all; the gain is short tables and long contiguous reads (first
# item). Blocks of 1 token waste nothing and share every common token, but each token then needs an entry in a
# table and a reference count, and attention has to gather its rows from scattered places, which is slower
# (second item).

# %%
lab.score()
