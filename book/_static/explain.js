// `willitfit explain`, for the browser. Every pattern, threshold and piece of advice comes from the library, in
// EXPLAIN_RULES. Only the order of the questions is repeated here, under the names that it has in
// willitfit/tools/explain/, where the reasons are. tests/site/test_diagnose.py holds the two to the same results.
const explainError = (() => {
  const { patterns, thresholds: limits, sections, texts } = EXPLAIN_RULES;
  const TRACEBACK = "traceback(mostrecentcall", GIB = 2 ** 30;
  const matches = (pattern, text) => [...text.matchAll(new RegExp(pattern, "g"))];
  const before = (text, separator) => text.split(separator, 1)[0];
  const sum = (sizes) => sizes.reduce((total, size) => total + size, 0);

  const decimals = new Intl.NumberFormat("en", {
    minimumFractionDigits: 2, maximumFractionDigits: 2, useGrouping: false, roundingMode: "halfEven", // as Python
  });
  function formatBytes(bytes) {
    const power = [3, 2, 1].find((each) => Math.abs(bytes) >= 1024 ** each);
    return power ? `${decimals.format(bytes / 1024 ** power)} ${" KMG"[power]}iB` : `${bytes} B`;
  }
  const say = (name, figures) => texts[name].replace(/\{(\w+)\}/g, (_, key) =>
    typeof figures[key] === "string" ? figures[key] : formatBytes(figures[key]));
  const all = (...names) => names.map((name) => say(name));

  // oom_messages.py

  const squeeze = (text) => text
    .replace(new RegExp(patterns.escape_code, "g"), "")
    .replaceAll("\\n", "\n").replaceAll('\\"', '"').replaceAll("\r", "\n")
    .replace(new RegExp(patterns.margin, "gm"), "")
    .replace(/[\s│\u200b]+/g, "")
    .toLowerCase();
  const bytesOf = (match) => Math.round(match[1] * 1024 ** "bkmgtpe".indexOf(match[2][0]));

  function sizeIn(text, wordings) {
    const match = wordings.map((pattern) => text.match(pattern)).find(Boolean);
    return match ? bytesOf(match) : null;
  }

  // The figures have the library's names, less "_bytes". One that the message does not give is null.
  function readOne({ host, block, backend }, text) {
    const message = { backend: host ? "host" : block ? "xpu" : backend ?? "cuda" };
    for (const [name, wordings] of Object.entries(EXPLAIN_RULES.figures)) {
      message[name.replace("_bytes", "")] = sizeIn(text, wordings);
    }
    message.other_processes = matches(patterns.other_process, text).map(bytesOf);
    const reserved = sizeIn(text, [patterns.reserved]);
    if (reserved !== null && message.allocated !== null) message.cached = Math.max(0, reserved - message.allocated);
    if (message.allowed >= 2 ** 63) message.allowed = null;
    return message;
  }

  function findMessage(text) {
    const starts = matches(patterns.start, text).slice(-100);
    if (!starts.length) {
      const headless = matches(patterns.headless, text).at(-1) ?? matches(patterns.more_headless, text).at(-1);
      return headless && findMessage(`${text.slice(0, headless.index)}cudaoutofmemory${text.slice(headless.index)}`);
    }
    const fullness = ({ message }) => 2 * (message.requested !== null) + (message.allocated !== null);
    let best, earlier = 0;
    starts.forEach((start, number) => {
      const end = start.index + start[0].length, stop = starts[number + 1]?.index ?? text.length;
      const following = (length) => before(text.slice(start.index, Math.min(stop, end + length)), TRACEBACK);
      const words = following(limits.message_characters);
      let traceback = text.slice(Math.max(earlier, start.index - limits.traceback_characters), start.index)
        .split(TRACEBACK).at(-1);
      if (!traceback.includes(".py")) {
        traceback += following(limits.traceback_characters).match(patterns.traceback_after)?.[1] ?? "";
      }
      const found = { message: readOne(start.groups, words), words, traceback };
      if (found.message.requested) earlier = end;
      if (!best || fullness(found) >= fullness(best)) best = found;
    });
    return best;
  }

  // oom_clues.py

  const lastFrames = (frames, traceback) => before(traceback, "willitfit/virtual/")
    .slice(-frames * limits.frame_characters).split(new RegExp(patterns.new_frame)).slice(-frames).join("");
  const firstMatch = (clues, text) =>
    clues.find((clue) => (clue.frames ? lastFrames(clue.frames, text) : text).match(clue.pattern));

  function lastOperation(traceback) {
    const names = new Set(matches(patterns.operation, lastFrames(1, traceback)).map((match) => match[1]));
    return traceback.match(patterns.new_frame) && names.size === 1 ? [...names][0] : null;
  }

  // oom_figures.py. In arithmetic, a figure that is null counts as 0.

  const finding = (cause, summary, advice, more) =>
    ({ cause, summary, advice, section: sections.message, first: [], last: [], ...more });
  const isFragmented = ({ requested, allocated, cached }, limit) =>
    allocated + requested <= limit && cached > limits.notable_share * limit;
  const freeBytes = ({ free, total }) => (free !== null && free <= total ? free : null);
  const outsideBytes = (message) => (freeBytes(message) === null || message.allocated === null
    ? message.driver ?? 0
    : Math.max(0, message.total - message.free - message.allocated - message.cached));
  const isCutOff = (message, words) =>
    (words.includes("devicelimit") ? message.free : message.cached) === null && message.backend !== "mps";
  const look = (message) => say("look", { monitor: EXPLAIN_RULES.monitors[message.backend] });
  const hasCudaAllocator = (message) => ["cuda", "hip"].includes(message.backend);

  function againstFragmentation(message, words) {
    const variable = (words.match(/pytorch_(?:cuda_|hip_)?alloc_conf/)?.[0] ?? "pytorch_cuda_alloc_conf").toUpperCase();
    if (!hasCudaAllocator(message)) return all("same_shapes");
    return [say(words.includes("totalcapacity;") ? "upgrade_for_expandable" : "expandable", { variable }), say("same_shapes")];
  }

  function oneRequest(message) {
    if (message.requested >= limits.impossible_bytes) {
      return finding("too big", say("impossible_size"), all("find_the_size", "suspect_a_bug"), { settled: true });
    }
    const summary = say(message.total ? "over_the_gpu" : "over_any_gpu", message);
    return finding("too big", summary, all("read_last_line"), { last: all("print_shapes") });
  }

  function tooBig(message, words) {
    const { requested, total, cached, pool } = message, allocated = message.allocated ?? 0;
    const sentences = [say("too_big", { allocated, total, requested })];
    const found = finding("too big", "", all("smaller_batch", "save_memory", "look_for_leak"), { section: sections.when });
    const wouldFit = requested <= cached + freeBytes(message) && allocated + requested <= total;
    if (wouldFit && Math.min(requested, cached) >= limits.tipping_share * total) {
      sentences.push(say("tipped_over", message));
      found.first.push(againstFragmentation(message, words)[0]);
    } else if (requested < limits.notable_share * total) sentences.push(say("only_the_first"));
    if (allocated > total) sentences.push(say("spilled"));
    const outside = outsideBytes(message);
    if (outside > total / 4 && !isCutOff(message, words)) sentences.push(say("context_too", { outside }));
    if (requested > Math.max(allocated, total / 2)) {
      Object.assign(found, { advice: all("read_last_line"), last: all("print_shapes") });
    }
    if (pool > allocated / 2) found.first.unshift(say("fewer_graphs", { pools: pool }));
    return { ...found, summary: sentences.join(" ") };
  }

  function tooFewFigures(message, words) {
    const advice = [look(message), say("smaller_batch")];
    if (message.requested) {
      const free = freeBytes(message), usable = (1 - limits.notable_share) * message.total - free;
      const summary = [say("refused", message), ...(free === null ? [] : [say("had_free", message)]), say("cut_off")].join(" ");
      return message.process > usable && usable > 0
        ? finding("unknown", `${summary} ${say("own_process")}`, all("smaller_batch", "save_memory"))
        : finding("unknown", summary, advice);
    }
    return words.includes("allocationondevice")
      ? finding("unknown", say("async_no_figures"), [say("smaller_batch"), look(message), say("native_allocator")])
      : finding("unknown", say(message.total ? "cut_off_early" : "no_figures"), advice);
  }

  function capped(message, words) {
    const found = finding("cap", say("capped", message), all("smaller_batch", "save_memory"), { first: all("raise_cap") });
    if (freeBytes(message) !== null) found.summary += ` ${say("free_beyond_cap", message)}`;
    if (isFragmented(message, message.allowed)) {
      found.summary += ` ${say("fragmented_too", message)}`;
      found.first.push(againstFragmentation(message, words)[0]);
      found.section = sections.fragmentation;
    }
    return found;
  }

  function ranksOnOneGpu(message, outside) {
    const own = message.allocated + message.cached, context = limits.largest_context_bytes;
    let others = [...message.other_processes].sort((a, b) => Math.abs(a - own) - Math.abs(b - own));
    if (message.process === null) others = others.slice(1);
    if (!others.some(Boolean)) others = others.map(() => Math.floor(outside / others.length));
    const alike = others.filter((size) => Math.abs(size - own) <= limits.alike_share * own + context / 2);
    const contexts = others.filter((size) => size <= context);
    if (sum(alike) > outside / 2) return say("ranks", { count: `${alike.length + 1}` });
    return contexts.length >= 3 && sum(contexts) > outside / 2 && say("rank_contexts", { count: `${contexts.length}` });
  }

  function heldElsewhere(message, words) {
    const { requested, total } = message, allocated = message.allocated ?? 0, free = freeBytes(message);
    const own = message.process <= total && message.process, others = own ? total - free - own : 0;
    const notable = limits.notable_share * total, context = limits.largest_context_bytes;
    const held = (cause, sentences, advice) => finding(cause, sentences.join(" "), advice, { section: sections.three_numbers });
    let outside = outsideBytes(message);
    if (message.driver > allocated / 2) {
      return held("outside PyTorch", [say("held_by_metal", { allocated, total, outside })], all("restart_metal", "upgrade_metal"));
    }
    if (isCutOff(message, words) || message.backend === "mps") outside = others;
    const large = others > Math.max(notable, limits.driver_bytes) || outside > Math.max(notable, Math.min(context, total / 2));
    if (!large || outside <= Math.abs(requested - free)) return null;
    const sentences = [say("held_outside", { outside })];
    if (own && others < outside / 2) {
      return outside - others <= context ? null : held("outside PyTorch", sentences, all("other_frameworks"));
    }
    const ranks = ranksOnOneGpu(message, outside);
    if (ranks) return held("another process", [...sentences, ranks], all("own_gpu", "load_on_own_gpu", "count_the_ranks"));
    let advice = [look(message), ...all("idle_gpu", "smaller_batch")];
    if (limits.least_unified_bytes <= total && total <= limits.most_unified_bytes && hasCudaAllocator(message)) {
      sentences.push(say("unified"));
      advice = [say("free_host_ram"), look(message), say("smaller_batch")];
    } else if (words.includes("devicelimit")) {
      sentences.push(say("maybe_async_pool"));
      if (outside > limits.desktop_bytes) return held("unknown", sentences, [look(message), ...all("native_allocator", "smaller_batch")]);
    } else if (!own) sentences.push(say("more_than_context"));
    return held("another process", sentences, advice);
  }

  function judge(message, words) {
    const { requested, total, allocated, cached, allowed, backend } = message, free = freeBytes(message);
    if (backend === "host") return finding("host", say("host"), all("less_ram", "more_ram"));
    if (requested > (total || limits.large_gpu_bytes)) return oneRequest(message);
    const isFull = free <= limits.full_share * total;
    const refusedThoughFree = requested && !isFull && free >= requested + limits.segment_slack_bytes;
    const farFromFull = limits.arc_limit_bytes <= requested && requested < (1 - limits.notable_share) * free;
    if (words.includes("largerthan4gb") || (backend === "xpu" && farFromFull && !allowed)) {
      return finding("allocation limit", say("arc_limit"), all("under_4_gib"));
    }
    if (words.includes("preemptivelyrejected")) {
      const summary = say("rejected", { requested: requested || "The request" });
      return finding("cap", summary, all("smaller_batch", "save_memory"), { first: all("raise_fraction") });
    }
    if (!requested || !total) return tooFewFigures(message, words);
    if (allocated + requested > total) return tooBig(message, words);
    const atCap = allocated + cached + requested + limits.segment_slack_bytes > allowed || cached === null;
    if (allowed && atCap && requested <= free + cached) return capped(message, words);
    const elsewhere = heldElsewhere(message, words);
    const limit = free === null ? total : allocated + cached + free;
    if (isFragmented(message, limit) && !refusedThoughFree && !(elsewhere && outsideBytes(message) >= cached)) {
      const [best, ...rest] = againstFragmentation(message, words);
      return finding("fragmented", say("fragmented", message), rest, { section: sections.fragmentation, first: [best] });
    }
    const odd = say("refused_though_free", { requested, free: free ?? 0 });
    if (elsewhere) return refusedThoughFree ? { ...elsewhere, summary: `${elsewhere.summary} ${odd}` } : elsewhere;
    if (refusedThoughFree) return finding("unknown", odd, [look(message), say("page_file")]);
    return (isCutOff(message, words) && allocated + requested < total - GIB ? tooFewFigures : tooBig)(message, words);
  }

  // diagnosis.py

  function withPlace(found, traceback) {
    if (found.settled || !["too big", "fragmented", "cap", "unknown"].includes(found.cause)) return found;
    const place = firstMatch(EXPLAIN_RULES.places, traceback);
    if (!place) {
      const operation = lastOperation(traceback);
      const advice = found.advice.filter((each) => each !== say("read_last_line"));
      return operation ? { ...found, advice, summary: `${found.summary} ${say("ends_in", { operation })}` } : found;
    }
    if (found.cause === "fragmented" && place.decisive) {
      const summary = `${place.summary} The cache is fragmented too.`;
      return finding("too big", summary, [...place.advice, ...found.first], { section: place.section });
    }
    const rest = found.advice.filter((each) => found.cause === "unknown" && each !== say("smaller_batch"));
    const { section } = ["too big", "unknown"].includes(found.cause) ? place : found;
    return { ...found, section, summary: `${found.summary} ${place.summary}`, advice: [...place.advice, ...rest] };
  }

  function clueWithoutFigures(found, tail) {
    if (!found) return firstMatch(EXPLAIN_RULES.disguises, tail);
    if (found.message.requested || found.message.total) return null;
    return firstMatch(EXPLAIN_RULES.places_without_figures, found.traceback)
      ?? firstMatch(EXPLAIN_RULES.disguises.filter((clue) => clue.backend !== "host"), tail);
  }

  // Gives { cause, summary, advice, section, figures }, or else { refusal } with the reason.
  return (text) => {
    if (text.length > limits.max_characters) {
      return { refusal: `that is over ${limits.max_characters.toLocaleString("en")} characters: give only the end of the log` };
    }
    const squeezed = squeeze(text), tail = squeezed.slice(-limits.tail_characters);
    let found = findMessage(squeezed);
    if (found && !found.message.requested && !found.traceback.includes("torch")) {
      if (found.traceback.slice(-200).match(EXPLAIN_RULES.other_framework)) found = null;
    }
    const clue = clueWithoutFigures(found, tail);
    if (!clue && !found) {
      const reason = firstMatch(EXPLAIN_RULES.lookalikes, tail)?.summary;
      return { refusal: `not an OOM message: ${reason ?? "expected text such as 'CUDA out of memory. Tried to allocate'"}` };
    }
    const { cause, summary, section, advice, first = [], last = [] } =
      clue ?? withPlace(judge(found.message, found.words), found.traceback);
    const figures = clue ? { backend: clue.backend } : found.message;
    return { cause, summary, section, figures, advice: [...first, ...advice, ...last].slice(0, limits.shown_advice) };
  };
})();
