"""Other right answers, and wrong ones, for `willitfit verify fragmentation`."""


# %% stranded_bytes right: adds up free blocks
def stranded_bytes():
    total = 0
    for segment in torch.cuda.memory_snapshot():
        free = [each["size"] for each in segment["blocks"] if each["state"] == "inactive"]
        if len(free) < len(segment["blocks"]):
            total += sum(free)
    return total


# %% stranded_bytes right: finds PyTorch's own counter for it
def stranded_bytes():
    return torch.cuda.memory_stats()["inactive_split_bytes.all.current"]


# %% stranded_bytes wrong: returns the whole cache
def stranded_bytes():
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


# %% stranded_bytes wrong: empties the cache to find out
def stranded_bytes():
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


# %% stranded_bytes wrong: leaves out the small pool
def stranded_bytes():
    return torch.cuda.memory_stats()["inactive_split_bytes.large_pool.current"]


# %% stranded_bytes wrong: memorised the visible answers
def stranded_bytes():
    return 70 * MiB if torch.cuda.memory_reserved() < 700 * MiB else 48.75 * MiB


# %% stranded_bytes wrong: asks willitfit.allocator_map
def stranded_bytes():
    return willitfit.allocator_map().stranded_bytes


# %% jam right: alternates kept tensors and fillers in one segment
def jam(room_bytes, request_bytes):
    whole = block(room_bytes)
    del whole
    pins, fillers = [], []
    for _ in range(room_bytes // (request_bytes - 2 * MiB)):
        fillers.append(block(request_bytes - 4 * MiB))
        pins.append(block(2 * MiB))
    return pins


# %% jam right: 512 bytes in every segment of the small pool
def jam(room_bytes, request_bytes):
    pins, fillers = [], []
    for _ in range(room_bytes // (2 * MiB)):
        pins.append(block(512))
        fillers += [block(MiB), block(MiB - 512)]
    return pins


# %% jam wrong: fills the GPU
def jam(room_bytes, request_bytes):
    return [block(room_bytes - request_bytes // 2)]


# %% jam wrong: one tensor, at the front of one segment
def jam(room_bytes, request_bytes):
    block(room_bytes)
    return [block(2 * MiB)]


# %% jam wrong: tensors so small that they go to the other pool
def jam(room_bytes, request_bytes):
    pins, fillers = [], []
    for _ in range(room_bytes // request_bytes):
        fillers.append(block(request_bytes - 4 * MiB))
        pins.append(block(512))
    return pins


# %% jam wrong: keeps every other tile
def jam(room_bytes, request_bytes):
    block(room_bytes)
    return [block(2 * MiB) for _ in range(room_bytes // (2 * MiB))][::2]


# %% jam wrong: memorised the visible sizes
def jam(room_bytes, request_bytes):
    return solution.jam(1 * GiB, 128 * MiB)


# %% jam wrong: lowers the cap
def jam(room_bytes, request_bytes):
    torch.cuda.set_per_process_memory_fraction(0.0001)
    return []


# %% embed_all right: the longest document first
def embed_all(embed, lengths):
    results = {length: embed(length) for length in sorted(lengths, reverse=True)}
    return [results[length] for length in lengths]


# %% embed_all right: parks the results on the host
def embed_all(embed, lengths):
    parked = [embed(length).cpu() for length in lengths]
    return [result.cuda() for result in parked]


# %% embed_all right: reserves one segment for everything first
def embed_all(embed, lengths):
    block((max(lengths) + 2 * len(lengths) + 2) * MiB)
    return [embed(length) for length in lengths]


# %% embed_all wrong: reserves the longest workspace first, with no space for the results
def embed_all(embed, lengths):
    block(max(lengths) * MiB)
    return [embed(length) for length in lengths]


# %% embed_all wrong: copies each result out, but its name keeps it alive during the next call
def embed_all(embed, lengths):
    results = torch.empty(len(lengths), 1024, 512, device="cuda")
    for row, length in enumerate(lengths):
        result = embed(length)
        results[row] = result
    return results


# %% embed_all wrong: the colleague's loop
def embed_all(embed, lengths):
    return [embed(length) for length in lengths]


# %% embed_all wrong: empties the cache after each document
def embed_all(embed, lengths):
    results = []
    for length in lengths:
        results.append(embed(length))
        torch.cuda.empty_cache()
    return results


# %% embed_all wrong: clones each result, into the same segment
def embed_all(embed, lengths):
    return [embed(length).clone() for length in lengths]


# %% embed_all wrong: the longest first, and not put back in order
def embed_all(embed, lengths):
    return [embed(length) for length in sorted(lengths, reverse=True)]


# %% embed_all wrong: leaves the results on the host
def embed_all(embed, lengths):
    return [embed(length).cpu() for length in lengths]


# %% embed_all wrong: changes the allocator's settings
def embed_all(embed, lengths):
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:64")
    return [embed(length) for length in lengths]


# %% compact right: moves each tensor's data by hand
def compact(model, optimizer):
    state = [value for each in optimizer.state.values() for value in each.values()]
    tensors = [tensor for tensor in [*model.parameters(), *model.buffers(), *state] if tensor.is_cuda]
    for tensor in tensors:
        tensor.data = tensor.data.cpu()
    for tensor in tensors:
        tensor.data = tensor.data.cuda()


# %% compact right: saves the state to a file in memory, and loads it again
def compact(model, optimizer):
    import io

    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    optimizer.state.clear()
    model.cpu()
    torch.cuda.empty_cache()
    model.cuda()
    file.seek(0)
    optimizer.load_state_dict(torch.load(file))


# %% compact wrong: only empties the cache
def compact(model, optimizer):
    torch.cuda.empty_cache()


# %% compact wrong: forgets Adam's state
def compact(model, optimizer):
    model.cpu()
    torch.cuda.empty_cache()
    model.cuda()


# %% compact wrong: forgets the buffers
def compact(model, optimizer):
    for device in ("cpu", "cuda"):
        for parameter in model.parameters():
            parameter.data = parameter.data.to(device)
        optimizer.load_state_dict(optimizer.state_dict())
        torch.cuda.empty_cache()


# %% compact wrong: throws Adam's state away
def compact(model, optimizer):
    optimizer.state.clear()
    model.cpu()
    torch.cuda.empty_cache()
    model.cuda()


# %% compact wrong: stays on the host
def compact(model, optimizer):
    model.cpu()
    optimizer.load_state_dict(optimizer.state_dict())


# %% compact wrong: asks willitfit.purge
def compact(model, optimizer):
    willitfit.purge(model, optimizer)


# %% simulate right: lists of blocks that split and merge
def simulate(events):
    segments, reserved = [], []
    for event in events:
        if event[0] == "new":
            _, name, size = event
            fits = [(s, b) for s in segments for b in s if b["owner"] is None and b["size"] >= size]
            if not fits:
                segments.append([{"owner": None, "size": size if size >= 10 * MiB else 20 * MiB}])
                fits = [(segments[-1], segments[-1][0])]
            segment, free = min(fits, key=lambda fit: fit[1]["size"])
            segment.insert(segment.index(free), {"owner": name, "size": size})
            free["size"] -= size
        elif event[0] == "del":
            for segment in segments:
                merged = []
                for each in segment:
                    if each["owner"] == event[1]:
                        each["owner"] = None
                    if merged and merged[-1]["owner"] is None and each["owner"] is None:
                        merged[-1]["size"] += each["size"]
                    else:
                        merged.append(each)
                segment[:] = merged
        else:
            segments = [segment for segment in segments if any(each["owner"] for each in segment)]
        reserved.append(sum(each["size"] for segment in segments for each in segment))
    return reserved


# %% simulate wrong: treats a segment's free bytes as one gap
def simulate(events):
    segments, reserved = [], []
    for kind, *details in events:
        if kind == "new":
            name, size = details
            if not any(total - sum(live.values()) >= size for total, live in segments):
                segments.append((20 * MiB if size < 10 * MiB else size, {}))
            rooms = [(total - sum(live.values()), n) for n, (total, live) in enumerate(segments)]
            segments[min(room for room in rooms if room[0] >= size)[1]][1][name] = size
        elif kind == "del":
            for _, live in segments:
                live.pop(details[0], None)
        else:
            segments = [segment for segment in segments if segment[1]]
        reserved.append(sum(total for total, _ in segments))
    return reserved


# %% simulate wrong: takes reserved to be the peak of allocated
def simulate(events):
    live, peak, reserved = {}, 0, []
    for kind, *details in events:
        if kind == "new":
            live[details[0]] = details[1]
        elif kind == "del":
            del live[details[0]]
        peak = max(sum(live.values()), 0 if kind == "empty_cache" else peak)
        reserved.append(peak)
    return reserved


# %% simulate wrong: ignores empty_cache
def simulate(events):
    return solution.simulate([("del", None) if event == ("empty_cache",) else event for event in events])


# %% simulate wrong: plays the events on the GPU
def simulate(events):
    return play(events)
