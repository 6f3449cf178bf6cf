// One image with its captions. Picking a word shows where the decoder looked and why it chose that word.

/**
 * `answer` and `alone` are captions with evidence, with and without memory; either may be missing.
 * `records.thumbnail(source, id)` gives an image in the bank as `thumbnailFrame` takes it, and `records.remove` may remove it.
 * `footer` goes under the word's shares.
 */
function viewer({ picture, answer, alone, records, remembers = Boolean(answer), redacted = false, footer = null }) {
  const [figure, why, strip, neighbours] = ["figure.figure", "div.why", "div", "div"].map((name) => el(name));
  why.ariaLive = "polite";
  const fit = ({ target }) => figure.style.setProperty("--ratio", target.naturalWidth / target.naturalHeight);
  figure.addEventListener("load", fit, true);
  let stripped = null;
  // An unfamiliar image has no caption, and so no words.
  const lines = [answer, alone].filter(Boolean).map((said) =>
    said.caption ? captionLine(said, (word) => pick(said, word)) : { said, text: el("p.note", {}, "No caption."), buttons: new Map() });

  function look(words, what) {
    const regions = meanRegions(words);
    fill(figure, attendedImage(picture, regions, words.length === 1),
      regions.length > 0 && el("figcaption", {}, el("span", {}, "Attention for ", what), regionList(regions)));
  }

  function pick(said, word) {
    for (const { buttons } of lines) buttons.forEach((button, one) => (button.ariaPressed = String(one === word)));
    look([word], quoted(word.word));
    if (stripped !== said) fill(strip, sentenceStrip(lines.find((line) => line.said === said), picture, look));
    stripped = said;
    const tab = (token) => el("button.chip", { type: "button", onclick: () => show(token) }, nameOf(token.token));
    const tokens = tokensBehind(word);
    const tabs = tokens.map(tab);
    const shares = el("div");
    const pieces = tabs.length > 1 && el("div.pieces", { role: "toolbar", "aria-label": "Its tokens" }, tabs);
    fill(why, el("header", {}, el("h2", {}, "Why ", quoted(word.word)), pieces), reasonFor(word), shares);
    rove(tabs);

    function show(token) {
      tabs.forEach((tab, at) => (tab.ariaPressed = String(tokens[at] === token)));
      fill(shares, shareTable(token));
      const withheld = redacted && said === answer && el("p.note", {}, "The memory’s records are not shown here.");
      fill(neighbours, token.neighbours.length ? neighbourSection(token, records) : withheld);
    }
    if (tokens.length) show(tokens[0]);
    else fill(neighbours);
  }

  const legend = el("span.legend", { "aria-hidden": "true" }, el("span.model", {}, "model"), el("span.memory", {}, "memory"));
  const captions = lines.map(({ said, text, buttons }) => {
    const title = said === answer ? "With memory" : remembers ? "Without memory" : "Caption";
    text.ariaLabel = `${title}: pick a word with the arrow keys`;
    if (answer?.caption && alone?.caption) markDifferences(buttons, said === answer ? alone : answer);
    return el(said === lines[0].said ? "div.said.first" : "div.said", {},
      el("header", {}, el("h2.label", {}, title), badges(said), said === answer && legend), text, unsureList(said));
  });
  const root = el("div.viewer", {},
    el("div.panel.top", {}, figure, el("div.side", {}, captions, why, !answer && strip, footer)),
    answer && strip, neighbours, answer?.consensus && consensusSection(answer, records));

  // Begin with the word that the memory did most for.
  const help = ([word]) => sum(tokensBehind(word), (token) => token.p - token.p_model) / (word.tokens.length || 1);
  const said = [...lines[0].buttons].filter(([word]) => !MARK_NAMES.has(word.word));
  const best = said.reduce((one, other) => (help(other) > help(one) + 1e-6 ? other : one), said[0]);
  if (best) best[1].click();
  else look([], "");
  return root;
}

/** The caption's own text, in which each word is a button. So is each decision to end a sentence. */
function captionLine(said, pick) {
  const [caption, buttons, nodes, starts] = [said.caption.normalize("NFC"), new Map(), [], []];
  const searched = said.unsure ? caption.replaceAll(GAP_MARK, "\0".repeat(GAP_MARK.length)) : caption; // a gap is no word
  const button = (word, text) => {
    const { model, memory } = parts(tokensBehind(word));
    const attributes = { type: "button", "--model": model, "--memory": memory, onclick: () => pick(word) };
    const label = text ? {} : { "aria-label": nameOf(word.word), title: nameOf(word.word) };
    buttons.set(word, el(text ? "button.word" : "button.word.stop", { ...attributes, ...label }, text));
    return buttons.get(word);
  };
  // A line may break on either side of a button, so what is written without a space is held together.
  const add = (node) => {
    const last = nodes.at(-1);
    if (last?.childElementCount < 3) last.append(node);
    else nodes.push(el(last?.lastChild?.tagName ? "span.joined" : "span", {}, node));
  };
  const addText = (text) => text.split(/(\s+)/).forEach((part, odd) => part && (odd % 2 ? nodes.push(part) : add(part)));
  let at = 0;
  said.words.forEach((word, place) => {
    if (said.words[place - 1]?.sentence !== word.sentence) starts.push(at);
    const found = pattern(word.word).exec(searched.slice(at));
    if (found?.[0]) {
      addText(caption.slice(at, at + found.index));
      add(button(word, found[0]));
      at += found.index + found[0].length;
    }
    if (said.words[place + 1]?.sentence === word.sentence) return;
    const [stop] = /^(?:\s*[.。।])*/.exec(caption.slice(at));
    addText(stop);
    at += stop.length;
    for (const end of said.ends) if (end.sentence === word.sentence) add(button(end));
  });
  addText(caption.slice(at));
  const words = [...buttons.keys()];
  rove([...buttons.values()], (from, way) => words.findIndex((word) => word.sentence === words[from].sentence + way));
  const text = el(caption.length > 140 ? "p.caption.long" : "p.caption", { role: "toolbar", dir: "auto" }, nodes);
  return { said, text, buttons, sentences: starts.map((start, place) => caption.slice(start, starts[place + 1]).trim()) };
}

function markDifferences(buttons, other) {
  const theirs = new Set([...other.words, ...other.ends].map((word) => word.word.toLowerCase()));
  buttons.forEach((button, word) => button.classList.toggle("differs", !theirs.has(word.word.toLowerCase())));
}

function badges({ pinned, consensus, degraded, confidence, unfamiliar, truncated }) {
  return [
    unfamiliar && el("span.badge.warning", {}, "unfamiliar: the memory holds nothing like this image"),
    !unfamiliar && !pinned && el("span.badge", {}, `confidence ${confidence.toFixed(2)}`),
    pinned && el("span.badge", {}, pinned.kind === "correction" ? "a correction" : "an example’s own caption"),
    truncated && el("span.badge.warning", {}, "cut off at the length limit"),
    consensus && el("span.badge", {}, "chosen by vote"),
    degraded && el("span.badge.warning", {}, "degraded: part of the memory was left out"),
  ];
}

function sentenceStrip({ said, sentences }, picture, look) {
  if (sentences.length < 2) return null;
  const buttons = grouped(said.words, (word) => word.sentence).map((words, at) =>
    el("button.sentence", { type: "button", onclick: () => look(words, `sentence ${at + 1}`) },
      picture && attendedImage(picture, meanRegions(words), false),
      el("span.quote", { dir: "auto" }, el("b", {}, at + 1), " ", sentences[at])));
  rove(buttons);
  return el("section", {},
    el("header", {}, el("h2", {}, "Where each sentence looked")),
    el("div.sentences", { role: "toolbar", "aria-label": "Sentences" }, buttons));
}
