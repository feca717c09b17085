// Lets the reader commit to a guess before an answer unfolds, and scores a chapter's quiz.
(() => {
  const BYTES = { B: 1, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40 };

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  // "1,500" is a whole number and "1,5" a decimal one, as each is usually meant.
  function readNumber(text) {
    const plain = text.replace(/\s/g, "").replace(/^[1-9]\d{0,2}(,\d{3})+(\.\d+)?$/, (all) => all.replaceAll(",", ""));
    return plain ? Number(plain.replace(",", ".")) : NaN;
  }

  function distance(guess, measured) {
    if (Math.abs(guess - measured) <= 0.005 * measured) return "Your guess was right.";
    const side = guess > measured ? "high" : "low";
    if (!guess || !measured) return `Your guess was too ${side}.`;
    const ratio = Math.max(guess / measured, measured / guess);
    const amount = ratio >= 2
      ? `${Number(ratio.toPrecision(2)).toLocaleString("en")} times`
      : `${Math.round((100 * Math.abs(guess - measured)) / measured)}%`;
    return `Your guess was ${amount} too ${side}.`;
  }

  function askQuantity(form, { text, value, unit }) {
    const input = element("input", { inputMode: "decimal", required: true, size: 8, autocomplete: "off" });
    const units = unit in BYTES && element("select", { ariaLabel: "Unit" }, ...Object.keys(BYTES).map((name) => new Option(name)));
    if (units) units.value = "MiB"; // the measured unit would give the answer away
    form.append(element("label", {}, "Your guess ", input), units || element("span", {}, unit));
    return () => {
      const guess = readNumber(input.value) * (units ? BYTES[units.value] / BYTES[unit] : 1);
      return guess >= 0 && guess < Infinity ? `Measured: ${text}. ${distance(guess, value)}` : null;
    };
  }

  function askChoice(form, { choices, right }) {
    const radios = choices.map(() => element("input", { type: "radio", name: "choice", required: true }));
    const labels = choices.map((choice, index) => element("label", {}, radios[index], choice));
    form.append(element("fieldset", { ariaLabel: "Your guess" }, ...labels));
    return () => `Measured: ${choices[right]}. Your guess was ${radios[right].checked ? "right" : "different"}.`;
  }

  for (const form of document.querySelectorAll("form.guess")) {
    const question = JSON.parse(form.dataset.guess);
    const judge = (question.choices ? askChoice : askQuantity)(form, question);
    const result = element("output", { ariaLive: "polite" });
    form.append(element("button", {}, "Check my guess"), result);
    form.hidden = false;
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      const verdict = judge();
      result.value = verdict ?? "Type a number, such as 1.5.";
      if (verdict) form.parentElement.querySelector("details.answer").open = true;
    });
  }

  const quizzes = [...document.querySelectorAll("article .admonition.quiz")];
  const firstTries = new Map();
  const score = element("p", { className: "quiz-score screen-only", ariaLive: "polite" });
  quizzes.at(-1)?.after(score);
  for (const quiz of quizzes) {
    for (const option of quiz.querySelectorAll("details.option")) {
      option.addEventListener("toggle", () => {
        if (!firstTries.has(quiz)) firstTries.set(quiz, option.dataset.right === "true");
        const right = [...firstTries.values()].filter(Boolean).length;
        score.textContent = `Right at the first try: ${right} of ${firstTries.size} answered.`;
      });
    }
  }
})();
