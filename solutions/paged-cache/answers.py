"""Other right answers, and wrong ones, for `willitfit verify paged-cache`."""


# %% BlockAllocator right: keeps only the counts, and searches them
class BlockAllocator:
    def __init__(self, count):
        self.users = [0] * count

    def allocate(self):
        if 0 not in self.users:
            raise OutOfBlocks("the pool is full")
        self.share(block := self.users.index(0))
        return block

    def share(self, block):
        self.users[block] += 1

    def release(self, block):
        self.users[block] -= 1

    def free_count(self):
        return self.users.count(0)


# %% BlockAllocator wrong: frees a block at its first release
# says: still has a user
class BlockAllocator(solution.BlockAllocator):
    def share(self, block):
        pass


# %% BlockAllocator wrong: starts a block's count at zero
# says: last user
class BlockAllocator(solution.BlockAllocator):
    def allocate(self):
        self.users[block := super().allocate()] = 0
        return block


# %% BlockAllocator wrong: returns None when it is full
# says: raised no error
class BlockAllocator(solution.BlockAllocator):
    def allocate(self):
        return super().allocate() if self.free else None


# %% BlockAllocator wrong: takes the number of used blocks for the next block
class BlockAllocator(solution.BlockAllocator):
    def allocate(self):
        super().allocate()
        self.users[block := len(self.users) - len(self.free) - 1] = 1
        return block


# %% BlockAllocator wrong: takes a block from an empty list
# says: raise OutOfBlocks if none is
class BlockAllocator:
    def __init__(self, count):
        self.free, self.c = list(range(count)), {}
    def allocate(self):
        b = self.free.pop()
        self.c[b] = 1
        return b
    def share(self, block):
        self.c[block] += 1
    def release(self, block):
        self.c[block] -= 1
        if self.c[block] == 0:
            self.free.append(block)
    def free_count(self):
        return len(self.free)


# %% write_and_read right: one token at a time
def write_rows(pool, table, start, rows):
    for position, row in enumerate(rows, start):
        entry, offset = divmod(position, pool.shape[1])
        pool[table[entry], offset] = row


def read_rows(pool, table, length):
    return torch.stack([pool[table[n // pool.shape[1]]][n % pool.shape[1]] for n in range(length)])


# %% write_and_read right: copies the blocks out and back
def write_rows(pool, table, start, rows):
    blocks = pool[table]
    blocks.view(-1, pool.shape[2])[start : start + len(rows)] = rows
    pool[table] = blocks


def read_rows(pool, table, length):
    return torch.cat([pool[block] for block in table])[:length].clone()


# %% write_and_read wrong: writes into a copy
# says: went into a copy
def write_rows(pool, table, start, rows):
    pool[table].flatten(0, 1)[start : start + len(rows)] = rows


read_rows = solution.read_rows


# %% write_and_read wrong: ignores the offset in the first block
# says: top of a block
def write_rows(pool, table, start, rows):
    solution.write_rows(pool, table, start - start % pool.shape[1], rows)


# %% write_and_read wrong: reads whole blocks
# says: after the last token
def read_rows(pool, table, length):
    return solution.read_rows(pool, table, len(table) * pool.shape[1])


# %% write_and_read wrong: copies the pool
# says: only the blocks that are in the table
def read_rows(pool, table, length):
    return solution.read_rows(pool.clone(), table, length)


# %% write_and_read wrong: takes the blocks to be neighbours in the pool
# says: the table's next block
def write_rows(pool, table, start, rows):
    n = pool.shape[1]
    at = table[start // n] * n + start % n
    pool.view(-1, pool.shape[2])[at:at + len(rows)] = rows
def read_rows(pool, table, length):
    return pool[table].reshape(-1, pool.shape[2])[:length]


# %% PagedCache right: lists the slots of each sequence, and takes the next block as soon as one is full
class PagedCache:
    def __init__(self, pool):
        self.rows, self.size = pool.view(-1, pool.shape[2]), pool.shape[1]
        self.unused, self.slots, self.used = deque(range(0, len(self.rows), self.size)), {}, Counter()

    def append(self, name, rows):
        slots, end = self.slots.setdefault(name, []), self.used[name] + len(rows)
        while len(slots) <= end:
            if not self.unused:
                raise OutOfBlocks()
            first = self.unused.popleft()
            slots += range(first, first + self.size)
        self.rows.index_copy_(0, torch.tensor(slots[self.used[name] : end], device="cuda"), rows)
        self.used[name] = end

    def read(self, name):
        return self.rows[self.slots[name][: self.used[name]]]

    def free(self, name):
        self.unused.extend(self.slots.pop(name)[:: self.size])
        del self.used[name]


# %% PagedCache wrong: keeps a tensor for each sequence
# says: not in the pool
class PagedCache:
    def __init__(self, pool):
        self.parts = {}

    def append(self, name, rows):
        self.parts.setdefault(name, []).append(rows)

    def read(self, name):
        return torch.cat(self.parts[name])

    def free(self, name):
        del self.parts[name]


# %% PagedCache wrong: keeps a second copy outside the pool
# says: outside the pool
class PagedCache(solution.PagedCache):
    def __init__(self, pool):
        super().__init__(pool)
        self.copies = []

    def append(self, name, rows):
        super().append(name, rows)
        self.copies.append(rows)


# %% PagedCache wrong: reserves the longest length for each sequence, where the pool is large
# says: more blocks than it needs
class PagedCache(solution.PagedCache):
    def append(self, name, rows):
        if name not in self.tables and len(self.pool) > 20:
            if len(self.unused) < 19:
                raise OutOfBlocks
            self.tables[name] = [self.unused.pop() for _ in range(19)]
        super().append(name, rows)


# %% PagedCache wrong: takes a block for every append
# says: only when the last one is full
class PagedCache(solution.PagedCache):
    def append(self, name, rows):
        if not self.unused:
            raise OutOfBlocks
        self.tables.setdefault(name, []).append(self.unused.pop())
        super().append(name, rows)


# %% PagedCache wrong: never gives blocks back
# says: free() does not give
class PagedCache(solution.PagedCache):
    def free(self, name):
        del self.tables[name], self.lengths[name]


# %% PagedCache wrong: keeps a freed sequence's length
# says: table and its length
class PagedCache(solution.PagedCache):
    def free(self, name):
        length = self.lengths[name]
        super().free(name)
        self.lengths[name] = length


# %% SharingCache right: compares with the running prompts, and always leaves the last token to the server
class SharingCache:
    def __init__(self, pool):
        self.pool, self.size, self.prompts, self.tables, self.lengths = pool, pool.shape[1], {}, {}, {}

    def start(self, name, prompt):
        best = []
        for other, tokens in self.prompts.items():
            pairs = zip(prompt[:-1], tokens, strict=False)
            common = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            best = max(best, self.tables[other][: common // self.size], key=len)
        self.prompts[name], self.tables[name], self.lengths[name] = prompt, best, len(best) * self.size
        return self.lengths[name]

    def append(self, name, rows):
        while len(rows):
            entry, offset = divmod(self.lengths[name], self.size)
            if not offset:
                unused = set(range(len(self.pool))).difference(*self.tables.values())
                if not unused:
                    raise OutOfBlocks
                self.tables[name].append(min(unused))
            part, rows = rows[: self.size - offset], rows[self.size - offset :]
            self.pool[self.tables[name][entry], offset : offset + len(part)] = part
            self.lengths[name] += len(part)

    def read(self, name):
        return torch.cat([self.pool[block] for block in self.tables[name]])[: self.lengths[name]]

    def free(self, name):
        del self.prompts[name], self.tables[name], self.lengths[name]


# %% SharingCache wrong: shares nothing
# says: blocks are not found
class SharingCache(solution.SharingCache):
    def start(self, name, prompt):
        return super().start(name, [])


# %% SharingCache wrong: returns a number of blocks
# says: tokens, not of blocks
class SharingCache(solution.SharingCache):
    def start(self, name, prompt):
        return super().start(name, prompt) // self.block_size


# %% SharingCache wrong: finds a block by its own tokens
# says: the tokens before it matter
class SharingCache(solution.SharingCache):
    def start(self, name, prompt):
        table, size, known = self.tables.setdefault(name, []), self.block_size, 0
        for end in range(size, len(prompt) + 1, size):
            key = tuple(prompt[end - size : end])
            if key in self.block_of and known == end - size:
                table.append(self.block_of[key])
                self.users[table[-1]] += 1
                known = end
            else:
                table.append(self.take_block())
                self.block_of.setdefault(key, table[-1])
        self.lengths[name] = known
        return known


# %% SharingCache wrong: shares a partly filled block
# says: partly filled block is shared
class SharingCache(solution.SharingCache):
    def start(self, name, prompt):
        padded = prompt + [0] * (-len(prompt) % self.block_size)
        self.lengths[name] = min(super().start(name, padded), len(prompt))
        return self.lengths[name]


# %% SharingCache wrong: frees blocks that another sequence uses
# says: still has a user
class SharingCache(solution.SharingCache):
    def free(self, name):
        for block in self.tables[name]:
            self.users[block] = 1
        super().free(name)


# %% SharingCache wrong: leaves freed blocks in the dict
# says: can still be found
class SharingCache(solution.SharingCache):
    def free(self, name):
        self.prefix_of.clear()
        super().free(name)


# %% SharingCache wrong: forgets a prefix when any one of its users is freed
# says: a running sequence still has it
class SharingCache(solution.SharingCache):
    def free(self, name):
        for block in self.tables[name]:
            self.block_of.pop(self.prefix_of.pop(block, None), None)
        super().free(name)


# %% SharingCache wrong: shares at most two blocks, and not the longest prefix
# says: longest prefix
class SharingCache(solution.SharingCache):
    def start(self, name, prompt):
        return super().start(name, prompt[: 2 * self.block_size + 1])
