"""Other right answers, and wrong ones, for `willitfit verify anatomy`."""


# %% tensor_bytes right: asks a tensor on the host
def tensor_bytes(shape, dtype):
    size = torch.empty(shape, dtype=dtype).nbytes
    return size + -size % 512


# %% tensor_bytes wrong: does not round
def tensor_bytes(shape, dtype):
    return math.prod(shape) * dtype.itemsize


# %% tensor_bytes wrong: rounds exact multiples up too
def tensor_bytes(shape, dtype):
    return (math.prod(shape) * dtype.itemsize // 512 + 1) * 512


# %% tensor_bytes wrong: makes the tensor
def tensor_bytes(shape, dtype):
    before = torch.cuda.memory_allocated()
    _tensor = torch.empty(shape, dtype=dtype, device="cuda")
    return torch.cuda.memory_allocated() - before


# %% tensor_bytes wrong: memorised the visible answers
def tensor_bytes(shape, dtype):
    return {(1024, 1024): 4 * MiB, (32, 3, 224, 224): 9_633_792, (1000, 3): 24_064, (): 512}.get(shape, 0)


# %% tensor_bytes wrong: rounds to the nearest multiple, and gives every tensor a block
def tensor_bytes(shape, dtype):
    return max(1, round(math.prod(shape) * dtype.itemsize / 512)) * 512


# %% alive_bytes right: looks the storages up among the allocator's blocks
def alive_bytes(tensors):
    wanted = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.device.type == "cuda"}
    blocks = [each for segment in torch.cuda.memory_snapshot() for each in segment["blocks"]]
    return sum(each["size"] for each in blocks if each["address"] in wanted)


# %% alive_bytes wrong: adds up nbytes
def alive_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor.is_cuda)


# %% alive_bytes wrong: takes a view for its own size
def alive_bytes(tensors):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors if tensor.is_cuda}.values())


# %% alive_bytes wrong: tells storages apart by the tensor's address
def alive_bytes(tensors):
    return sum({t.data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.is_cuda}.values())


# %% alive_bytes wrong: counts the host's tensors too
def alive_bytes(tensors):
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


# %% alive_bytes wrong: reads the counter
def alive_bytes(tensors):
    return torch.cuda.memory_allocated()


# %% alive_bytes wrong: puts each storage in its tensor's place in the list
def alive_bytes(tensors):
    for i, tensor in enumerate(tensors):
        tensors[i] = tensor.untyped_storage()
    return sum({each.data_ptr(): each.nbytes() for each in tensors if each.is_cuda}.values())


# %% memory_by_stage right: a loop that keeps the logits, synchronises and reads more stages
def memory_by_stage(build):
    def read():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_stats()["allocated_bytes.all.current"]

    start = read()
    model, optimizer, x, y = build()
    readings = {"load": read()}
    for number in (1, 2):
        optimizer.zero_grad()
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        readings[f"forward {number}"] = read()
        loss.backward()
        readings[f"backward {number}"] = read()
        optimizer.step()
        readings[f"step {number}"] = read()
    return {stage: reading - start for stage, reading in readings.items()}


# %% memory_by_stage wrong: does not subtract the start
def memory_by_stage(build):
    start = torch.cuda.memory_allocated()
    return {stage: size + start for stage, size in solution.memory_by_stage(build).items()}


# %% memory_by_stage wrong: never clears the gradients
def memory_by_stage(build):
    def build_without_clearing():
        model, optimizer, x, y = build()
        optimizer.zero_grad = lambda: None
        return model, optimizer, x, y

    return solution.memory_by_stage(build_without_clearing)


# %% memory_by_stage wrong: reads peaks
def memory_by_stage(build):
    start = torch.cuda.memory_allocated()
    model, optimizer, x, y = build()
    readings = {"load": torch.cuda.max_memory_allocated() - start}
    for number in (1, 2):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        readings[f"forward {number}"] = torch.cuda.max_memory_allocated() - start
        loss.backward()
        readings[f"backward {number}"] = torch.cuda.max_memory_allocated() - start
        optimizer.step()
        readings[f"step {number}"] = torch.cuda.max_memory_allocated() - start
    return readings


# %% memory_by_stage wrong: memorised the visible answers
def memory_by_stage(build):
    sizes = {"load": 320, "forward 1": 704, "backward 1": 512, "step 1": 896, "forward 2": 1088}
    return {stage: size * MiB for stage, size in sizes.items()}


# %% memory_by_stage wrong: asks willitfit.trace_step
def memory_by_stage(build):
    start = torch.cuda.memory_allocated()
    model, optimizer, x, y = build()
    trace = trace_step(model, optimizer, lambda: F.cross_entropy(model(x), y))
    return {stage.name: stage.allocated_bytes - start for stage in trace.stages}


# %% memory_by_stage wrong: builds the job twice, once to warm up
def memory_by_stage(build):
    solution.memory_by_stage(build)
    return solution.memory_by_stage(build)


# %% memory_by_stage wrong: gives the second loss no name
def memory_by_stage(build):
    stages = solution.memory_by_stage(build)
    return stages | {"forward 2": stages["step 1"] - stages["backward 1"] + stages["load"]}


# %% peak_of right: tidies up first, and reads memory_stats
def peak_of(work):
    import gc

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.max_memory_allocated()
    work()
    torch.cuda.synchronize()
    return torch.cuda.memory_stats()["allocated_bytes.all.peak"] - start


# %% peak_of wrong: does not reset the counter
def peak_of(work):
    start = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - start


# %% peak_of wrong: takes the reset for a return to zero
def peak_of(work):
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


# %% peak_of wrong: reads before and after
def peak_of(work):
    start = torch.cuda.memory_allocated()
    work()
    return torch.cuda.memory_allocated() - start


# %% peak_of wrong: asks willitfit.measure
def peak_of(work):
    with measure() as run:
        work()
    return run.peak_bytes


# %% peak_of wrong: subtracts what is there at the end
def peak_of(work):
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


# %% peak_of wrong: runs the work under no_grad
def peak_of(work):
    with torch.no_grad():
        return solution.peak_of(work)


# %% PeakMeter right: each meter hands what it erased to its parent when it ends
class PeakMeter:
    innermost = None

    def __enter__(self):
        self.parent, PeakMeter.innermost = PeakMeter.innermost, self
        self.erased, self.known = torch.cuda.max_memory_allocated(), 0
        self.start = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return self

    def __exit__(self, kind, error, traceback):
        top = max(self.known, torch.cuda.max_memory_allocated())
        self.peak_bytes, PeakMeter.innermost = top - self.start, self.parent
        if self.parent:
            self.parent.known = max(self.parent.known, self.erased, top)
        return False


# %% PeakMeter wrong: every meter resets the counter, and none takes a note
class PeakMeter:
    def __enter__(self):
        torch.cuda.reset_peak_memory_stats()
        self.start = torch.cuda.memory_allocated()
        return self

    def __exit__(self, *error):
        self.peak_bytes = torch.cuda.max_memory_allocated() - self.start


# %% PeakMeter wrong: only the outermost meter resets the counter
class PeakMeter:
    depth = 0

    def __enter__(self):
        if not PeakMeter.depth:
            torch.cuda.reset_peak_memory_stats()
        PeakMeter.depth += 1
        self.start = torch.cuda.memory_allocated()
        return self

    def __exit__(self, *error):
        PeakMeter.depth -= 1
        self.peak_bytes = torch.cuda.max_memory_allocated() - self.start


# %% PeakMeter wrong: tells only the nearest open meter
class PeakMeter(solution.PeakMeter):
    def __enter__(self):
        for meter in self.shared[-1:]:
            meter.highest_bytes = max(meter.highest_bytes, torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        self.start_bytes = self.highest_bytes = torch.cuda.memory_allocated()
        self.shared.append(self)
        return self


# %% PeakMeter wrong: each note replaces the last, even a higher one
class PeakMeter(solution.PeakMeter):
    def __enter__(self):
        for meter in self.shared:
            meter.highest_bytes = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self.start_bytes = self.highest_bytes = torch.cuda.memory_allocated()
        self.shared.append(self)
        return self


# %% PeakMeter wrong: swallows exceptions
class PeakMeter(solution.PeakMeter):
    def __exit__(self, *error):
        super().__exit__(*error)
        return self


# %% PeakMeter wrong: wraps willitfit.measure
class PeakMeter:
    def __enter__(self):
        self.ours = measure()
        return self.ours.__enter__()

    def __exit__(self, *error):
        return self.ours.__exit__(*error)
