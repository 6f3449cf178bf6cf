// What lies behind one token: the two shares of its probability, its neighbours, and the nearest images' vote.

const SHOWN_CARDS = 6;
const MARK_NAMES = new Map([["<end>", "end of caption"], ["<sentence>", "end of sentence"]]);

const GAP_MARK = "[?]";

const hasGap = (text) => text.includes(GAP_MARK);
const nameOf = (text) => MARK_NAMES.get(text) ?? (text.trim() || "space");
const quoted = (text) => (MARK_NAMES.has(text) ? `the ${nameOf(text)}` : ["“", el("bdi", {}, nameOf(text)), "”"]);

/** The gaps that stand in an answer's caption as a mark, from left to right. */
const markedGaps = ({ caption, unsure }) => (unsure && hasGap(caption) ? unsure : []);

/** A fact is said because it was given, so the method's figures for its place would only mislead. */
const tokensBehind = (word) => (word.fact ? [] : word.tokens);

/** Why a word was said, in one plain sentence, and then how sure it is. A word that the user gave needs no figure. */
function reasonFor({ reason, confidence }) {
  const chance = confidence != null && confidence < 1 && el("span.faint", {}, ` Its chance of being right is ${percent(confidence)}.`);
  return reason && el("p.reason", {}, `${reason[0].toUpperCase()}${reason.slice(1)}.`, chance);
}

/** The words that are too unsure, whether the caption has them, marks them or leaves them out. */
function unsureList({ unsure }) {
  const row = ({ start, end, text, confidence, fillers }) => {
    const others = fillers.filter((words) => words !== text);
    return el("li", {},
      quoted(text), ` is unsure${start === end ? ", and was left out" : ""}: its chance of being right is ${percent(confidence)}.`,
      others.length > 0 && [" Similar images suggest ", others.map((words, at) => [at > 0 && ", ", quoted(words)]), "."]);
  };
  return unsure && el("ul.doubts.faint", { "aria-label": "Unsure words" }, unsure.map(row));
}

/** What the model and the memory each add to a token's probability, or on average to a word's. A fact has none. */
function parts(tokens) {
  if (!tokens.length) return { model: 0, memory: 0 };
  return {
    model: sum(tokens, (token) => (1 - token.weight) * token.p_model) / tokens.length,
    memory: sum(tokens, (token) => token.weight * token.p_memory) / tokens.length,
  };
}

function shareTable(token) {
  const [added, isMixed] = [parts([token]), token.temperature != null];
  const row = (who, title, p, weight) =>
    el(`tr.${who}`, {},
      el("th", { scope: "row" }, title),
      el("td.gauge", {}, el("div.track", {}, el("i", { "--share": added[who] }))),
      [decimal(p), `× ${decimal(weight)}`].map((text) => el("td.faint", {}, text)),
      el("td", {}, el("b", {}, decimal(added[who]))));
  return el("table.shares", {},
    el("tr", {},
      el("td.faint.total", { colspan: 2 }, "Probability of ", quoted(token.token), `: ${decimal(token.p)}`),
      ["its own", "weight", "adds"].map((text) => el("th", { scope: "col" }, text))),
    (isMixed || token.weight < 1) && row("model", "Model", token.p_model, 1 - token.weight),
    (isMixed || token.weight > 0) && row("memory", "Memory", token.p_memory, token.weight));
}

function neighbourSection(token, records) {
  const total = (some) => sum(some, (one) => one.share);
  const agrees = (some) => some[0].token === token.token;
  const votes = grouped(token.neighbours, (one) => one.token).sort((one, other) => total(other) - total(one));
  const images = grouped(token.neighbours, (one) => JSON.stringify([one.source, one.image_id, one.token]));
  images.sort((one, other) => agrees(other) - agrees(one) || total(other) - total(one));
  const vote = (some) =>
    el(agrees(some) ? "li.agrees" : "li", {},
      el("b", {}, percent(agrees(some) ? token.p_memory : total(some))), " ", nameOf(some[0].token));
  const card = (some) => {
    const more = some.length > 1 ? ` in ${some.length} entries` : "";
    const facts = [el("b", {}, percent(total(some))), `${more} · distance ${some[0].distance.toFixed(2)}`];
    return imageCard(some[0], markedCaption(some[0]), facts, records, agrees(some));
  };
  return el("section.neighbours", {},
    el("header", {},
      el("h2", {}, "The memory on ", quoted(token.token)),
      el("ul.chips", { "aria-label": "What the neighbours say next" }, votes.slice(0, 5).map(vote))),
    cardList(images, card));
}

function consensusSection({ caption, consensus }, records) {
  const card = (voter) => {
    const facts = [el("b", {}, `weight ${voter.weight.toFixed(2)}`), ` · similarity ${voter.similarity.toFixed(3)}`];
    return imageCard(voter, voter.caption, facts, records, false);
  };
  const outcome = "They chose among the candidate captions";
  const first = consensus.first_choice === caption
    ? "It was the decoder’s first choice too."
    : ["The decoder’s first choice was “", el("bdi", {}, consensus.first_choice), "”"];
  return el("section.consensus", {},
    el("header", {}, el("h2", {}, `The vote of the ${counted(consensus.voters.length, "nearest image")}`)),
    el("p.note", {}, `${outcome}, with agreement ${consensus.agreement.toFixed(2)}. `, first),
    cardList(consensus.voters, card));
}

/** The first few, and a button for the rest, whose thumbnails are fetched only then. */
function cardList(items, card) {
  const list = el("ul.cards", {}, items.slice(0, SHOWN_CARDS).map(card));
  const toggle = ({ currentTarget: button }) => {
    const all = button.ariaExpanded === "false";
    fill(list, items.slice(0, all ? undefined : SHOWN_CARDS).map(card));
    fill(button, all ? "Show fewer" : `Show all ${items.length}`).ariaExpanded = String(all);
  };
  const attributes = { type: "button", "aria-expanded": "false", onclick: toggle };
  return [list, items.length > SHOWN_CARDS && el("button.link", attributes, `Show all ${items.length}`)];
}

const removalLabel = (kind) => (kind === "correction" ? "Withdraw this correction" : "Remove this example");

/** `picture` is a URL, or the promise of a file. The frame stays empty if there is none. */
function thumbnailFrame(picture) {
  const frame = el("div.thumb");
  const showFile = (file) => {
    const src = URL.createObjectURL(file);
    fill(frame, el("img", { src, alt: "", onload: () => URL.revokeObjectURL(src) }));
  };
  if (picture instanceof Promise) picture.then(showFile, () => {});
  else if (picture) fill(frame, el("img", { src: picture, alt: "" }));
  return frame;
}

function imageCard({ source, image_id: id, caption, text_only: textOnly }, text, facts, { thumbnail, remove }, agrees) {
  const kind = source === "corrections" ? "correction" : "example";
  return el(agrees ? "li.card.agrees" : "li.card", {},
    thumbnailFrame(!textOnly && thumbnail(source, id)),
    el("div", {},
      el("p.quote", { dir: "auto" }, text),
      el("p.faint", {}, facts),
      el("p.faint.id", { title: `${source}: ${id}` }, `${textOnly ? "text with no image" : id} · ${source}`),
      remove && el("button.link", { type: "button", onclick: () => remove({ source, id, kind, caption }) }, removalLabel(kind))));
}

/** `position` counts the model's tokens, which are not known here, so it picks the nearest place that has the token. */
function markedCaption({ caption, position, token }) {
  const words = [...caption.matchAll(/[\p{L}\p{M}\p{N}]+(?:[-'’][\p{L}\p{N}]+)*|\S/gu)];
  const about = words[position]?.index ?? caption.length;
  const end = el("mark.stop", { title: nameOf(token) });
  if (token === "<end>") return [caption, end];
  const places = [...caption.matchAll(token === "<sentence>" ? /[.!?。।！？]/gu : pattern(token))];
  const [found] = places.sort((one, other) => Math.abs(one.index - about) - Math.abs(other.index - about));
  if (!found) return caption;
  const after = found.index + found[0].length;
  const marked = token === "<sentence>" ? [found[0], end] : el("mark", {}, found[0]);
  // Of a paragraph, only the words around it.
  const from = found.index > 90 ? caption.indexOf(" ", found.index - 60) : -1;
  const lead = from >= 0 && from < found.index ? `…${caption.slice(from, found.index)}` : caption.slice(0, found.index);
  return [lead, marked, caption.slice(after)];
}

/** Finds a word whatever its case, and though a tokenised corpus wrote it as "dog 's". */
function pattern(word) {
  const letters = [...word.trim()].map((letter) => `\\u{${letter.codePointAt(0).toString(16)}}`);
  return new RegExp(letters.join(" ?") || "(?!)", "giu");
}
