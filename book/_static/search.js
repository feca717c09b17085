// Ranks the book's pages by BM25, in place of Sphinx's ranking. Sphinx still shows the results.
// Words count in pairs as well, so that a phrase or a pasted message finds the place that has it.
(() => {
  const SATURATION = 2, LENGTH_SHARE = 0.5, HEADING_WEIGHT = 5, TITLE_WEIGHT = 15;
  const stemmer = new Stemmer();
  const stems = new Map();
  const stem = (word) => stems.get(word) ?? stems.set(word, stemmer.stemWord(word)).get(word);

  function termsOf(text) {
    const words = (text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [])
      .filter((word) => !stopwords.includes(word) && !/^\d{2,}$/.test(word))
      .map(stem);
    return [...words, ...words.slice(1).map((word, index) => `${words[index]} ${word}`)];
  }

  function count(weightedTexts) {
    const counts = new Map();
    let length = 0;
    for (const [text, weight] of weightedTexts) {
      for (const term of termsOf(text)) {
        counts.set(term, (counts.get(term) ?? 0) + weight);
        length += 1;
      }
    }
    return { counts, length };
  }

  function scores(documents, terms) {
    const meanLength = documents.reduce((sum, each) => sum + each.length, 0) / documents.length;
    const rarity = terms.map((term) => {
      const having = documents.filter((each) => each.counts.has(term)).length;
      return Math.log(1 + documents.length / (having + 0.5));
    });
    return documents.map(({ counts, length }) => terms.reduce((sum, term, index) => {
      const found = counts.get(term) ?? 0;
      const norm = SATURATION * (1 - LENGTH_SHARE + (LENGTH_SHARE * length) / meanLength);
      return sum + (rarity[index] * found) / (found + norm);
    }, 0));
  }

  const escaped = (text) => new Option(text).innerHTML;
  const weighted = (section, index) => [[section.heading, index ? HEADING_WEIGHT : TITLE_WEIGHT], [section.text, 1]];

  Search._performSearch = (query) => {
    const terms = [...new Set(termsOf(query))];
    const pages = Object.entries(BOOK_PAGES);
    const ranked = scores(pages.map(([, sections]) => count(sections.flatMap(weighted))), terms)
      .map((score, index) => [score, ...pages[index]])
      .filter(([score]) => score > 0)
      .sort((a, b) => a[0] - b[0]); // Sphinx shows the last one first
    return ranked.map(([score, name, sections]) => {
      const within = scores(sections.map((section, index) => count(weighted(section, index))), terms);
      const best = sections[within.indexOf(Math.max(...within))];
      const title = best === sections[0] ? best.heading : `${sections[0].heading} › ${best.heading}`;
      const start = Math.max(0, best.text.toLowerCase().indexOf(terms.find((term) => best.text.toLowerCase().includes(term))) - 60);
      return [name, escaped(title), `#${best.anchor}`, escaped(`…${best.text.slice(start, start + 200)}…`), score, ""];
    });
  };
})();
