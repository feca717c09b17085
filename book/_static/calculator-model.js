// From a model's config.json and the reader's choices to a verdict. docs/calculator.md explains the method.
window.calculatorModel = (() => {
  const data = CALCULATOR_DATA;
  const ERROR_SHARE = 0.05; // how far a replayed peak may be from a measured one
  const MOST_LAYERS = 200;
  const MOST_BATCH = 100000;
  // Settings that change which tensors are made, with the values that they had in the measured runs.
  const AS_MEASURED = {
    use_cache: true,
    output_hidden_states: false,
    output_attentions: false,
    reorder_and_upcast_attn: false,
    add_cross_attention: false,
    activation_function: "gelu_new",
    hidden_activation: "gelu_pytorch_tanh",
  };

  class Refusal extends Error {}

  function whole(config, key, otherwise) {
    const value = config[key] ?? otherwise;
    if (value === undefined) throw new Refusal(`It has no "${key}", so the calculator cannot tell the model's size.`);
    if (!Number.isSafeInteger(value) || value < 1) throw new Refusal(`Its "${key}" is not a positive whole number.`);
    return value;
  }

  function refuseOtherKinds(config) {
    if (typeof config?.model_type !== "string") throw new Refusal('It has no "model_type", so it is not the config.json of a Transformers model.');
    if (config.quantization_config) throw new Refusal("This model is stored quantized. Paste the config.json of the model that it was made from, and choose 4 bits.");
    const names = Array.isArray(config.architectures) ? config.architectures : [];
    const isOtherKind = config.is_encoder_decoder || config.text_config || config.vision_config || names.some((name) => !/CausalLM|LMHead/.test(name));
    if (isOtherKind) throw new Refusal("The calculator knows only language models that are a single decoder, such as Llama.");
    if (Object.keys(config).some((key) => /experts/.test(key) && config[key])) throw new Refusal("The calculator does not know mixtures of experts.");
  }

  function widthsOf(config) {
    if (config.model_type === "gpt2") {
      const [hidden, heads] = [whole(config, "n_embd"), whole(config, "n_head")];
      const rest = { layers: whole(config, "n_layer"), mlp: whole(config, "n_inner", 4 * hidden), positions: whole(config, "n_positions") };
      return { hidden, heads, keyHeads: heads, headSize: hidden / heads, ...rest };
    }
    const [hidden, heads] = [whole(config, "hidden_size"), whole(config, "num_attention_heads")];
    // Where Transformers has a default that does not follow from the other sizes, the file has to say.
    const hasOwnKeyHeads = ["mistral", "qwen2", "qwen3", "gemma2"].includes(config.model_type);
    const hasOwnHeadSize = ["qwen3", "gemma2"].includes(config.model_type);
    return {
      hidden,
      heads,
      keyHeads: whole(config, "num_key_value_heads", hasOwnKeyHeads ? undefined : heads),
      headSize: whole(config, "head_dim", hasOwnHeadSize ? undefined : Math.floor(hidden / heads)),
      layers: whole(config, "num_hidden_layers"),
      mlp: whole(config, "intermediate_size"),
      positions: 0,
    };
  }

  function windowOf(config) {
    const type = config.model_type;
    if (type === "gpt2" || config.sliding_window === null || (type.startsWith("qwen") && !config.use_sliding_window)) return Infinity;
    if (config.sliding_window === undefined) return ["mistral", "gemma2"].includes(type) ? 4096 : Infinity;
    return whole(config, "sliding_window");
  }

  // Why the measured runs may not hold for this model, if they may not.
  function doubtOf(config, headSize) {
    const usual = { ...AS_MEASURED };
    if (config.model_type !== "gemma2") usual.hidden_act = "silu";
    if (config.model_type !== "gpt2") usual.resid_pdrop = 0;
    const key = Object.keys(usual).find((name) => (config[name] ?? usual[name]) !== usual[name]);
    if (key) return `no model with this "${key}" was measured`;
    return headSize % 8 || headSize > 256 ? "attention uses another kernel for heads of this size" : "";
  }

  function read(config) {
    refuseOtherKinds(config);
    const widths = widthsOf(config);
    if (widths.layers < data.probeLayers || widths.layers > MOST_LAYERS) {
      throw new Refusal(`The calculator takes models of ${data.probeLayers} to ${MOST_LAYERS} layers.`);
    }
    const [type, vocabulary] = [config.model_type, whole(config, "vocab_size")];
    const isTied = config.tie_word_embeddings ?? (type === "gpt2" || type.startsWith("gemma"));
    const [queries, keys] = [widths.heads * widths.headSize, widths.keyHeads * widths.headSize];
    return {
      type,
      traits: `${isTied ? " tied" : ""}${widths.keyHeads < widths.heads ? " grouped" : ""}`,
      sizes: { ...widths, vocabulary, queries, keys, fused: queries + 2 * keys, window: windowOf(config) },
      linearWeights: widths.layers * widths.hidden * (2 * queries + 2 * keys + (type === "gpt2" ? 2 : 3) * widths.mlp),
      otherWeights: widths.hidden * ((isTied ? 1 : 2) * vocabulary + widths.positions + 2 * widths.layers + 1),
      doubt: doubtOf(config, widths.headSize),
    };
  }

  function jobOf(model, choice) {
    const { batch, length, rank } = choice;
    if (model.sizes.positions && length > model.sizes.positions) {
      throw new Refusal(`This model has positions for at most ${model.sizes.positions} tokens.`);
    }
    const own = `${model.type}${model.traits}${length >= model.sizes.window ? " windowed" : ""}`;
    const layout = Object.hasOwn(data.periods, own) ? own : `llama${model.traits}`;
    const recipe = `${choice.task} ${choice.precision}${choice.checkpointing ? " checkpointing" : ""}`;
    const card = data.cards[choice.card];
    const tokens = batch * length;
    // With few tokens, an embedding's backward pass takes a way that needs no partial sums.
    const partialSums = tokens > 3072 ? Math.floor(tokens / 10) + Math.min(tokens, model.sizes.vocabulary) : 0;
    const sizes = { ...model.sizes, batch, length, rank, partialSums, window: Math.min(length, model.sizes.window) };
    for (let left = 1; left <= data.newTokens; left++) sizes[`length-${left}`] = length - left;
    const bytesEach = ["mixed", "float32"].includes(choice.precision) ? 4 : 2;
    const weightBytes = model.linearWeights * (choice.precision === "4bit" ? 0.5 : bytesEach) + model.otherWeights * bytesEach;
    return {
      pattern: data.patterns[`${layout}, ${recipe}, ${card.generation}`],
      repeats: Math.ceil((model.sizes.layers - data.probeLayers) / data.periods[layout]),
      sizes,
      weightBytes,
      doubt: layout === own ? model.doubt : "this kind of model was not measured, so Llama stands in for it",
    };
  }

  // As in `willitfit run`, a job is safe if all that it reserves fits, or else if its tensors do by far.
  function answer(model, choice) {
    const [job, card] = [jobOf(model, choice), data.cards[choice.card]];
    const roomy = calculatorReplay(data, job);
    const roomBytes = card.totalBytes - card.contextBytes;
    const sureBytes = (roomBytes - card.doubtBytes) / (1 + ERROR_SHARE);
    const steadyBytes = data.steadyKinds.reduce((sum, kind) => sum + roomy.split[data.kinds.indexOf(kind)], 0);
    const stuckBytes = Math.max(data.squeezedShare * roomy.peakBytes, roomy.peakBytes - steadyBytes);
    const isSafe =
      roomy.reservedBytes <= sureBytes || (roomy.peakBytes + stuckBytes <= sureBytes && calculatorReplay(data, job, sureBytes).fits);
    const isOver = roomy.peakBytes * (1 - ERROR_SHARE) > roomBytes;
    const verdict = job.doubt ? "estimate" : isSafe ? "fits" : isOver ? "no" : "tight";
    return { verdict, peakBytes: roomy.peakBytes, split: roomy.split, roomBytes, doubt: job.doubt };
  }

  // A batch that is safe while the next is not, or 0. The allocator's gaps can make a larger one safe again.
  function safeBatch(model, choice) {
    const isSafe = (batch) => batch <= MOST_BATCH && answer(model, { ...choice, batch }).verdict === "fits";
    let [low, high] = [0, 1];
    while (isSafe(high)) [low, high] = [high, 4 * high];
    while (high - low > 1) {
      const middle = (low + high) >> 1;
      if (isSafe(middle)) low = middle;
      else high = middle;
    }
    return low;
  }

  return { Refusal, read, answer, safeBatch };
})();
