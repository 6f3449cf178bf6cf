// One image's card. To show more on it, add a part to `CARD_PARTS`, and what that part reads to `cardContents`.

/** All that a card shows, as plain data. `held` is how the bank holds its text, and `problem` is why it failed. */
function cardContents(item, held, problem, isTicked) {
  const { name, review, text, answer, isPending, isApproved, earlierTexts, nextGap } = item;
  const [picture, facts, takesFacts] = [item.outcome?.picture, knownFacts(item.facts), bankWording.facts.length > 0];
  const state = { isPending, isApproved, isTicked, isEditing: Boolean(item.draft), held, problem };
  return { name, review, text, answer, earlierTexts, nextGap, picture, facts, takesFacts, ...state };
}

/** Each takes the contents and `act(action, ...details)`, which calls that action of the view for the card's item. */
const CARD_PARTS = [picturePart, captionPart, fillersPart, earlierTextsPart, problemPart, marksPart, factsPart, namePart, actionsPart];

class Card {
  #parts = CARD_PARTS.map(() => el("div", { hidden: "" }));
  #drawn = null;
  #act;

  constructor(act) {
    this.#act = act;
    const onclick = ({ target }) => target.closest("button, textarea, input") || act("choose");
    this.node = el("li.tile", { onclick }, this.#parts);
  }

  get editor() {
    return this.node.querySelector("textarea");
  }

  /** Only the parts that look different are replaced, so the editor keeps its caret while the rest changes. */
  draw(contents, draft) {
    const signature = JSON.stringify({ ...contents, picture: contents.picture?.length });
    if (signature !== this.#drawn) {
      this.#drawn = signature;
      this.node.className = `tile ${contents.review ?? "unreviewed"}`;
      CARD_PARTS.forEach((part, at) => {
        const node = part(contents, this.#act) || el("div", { hidden: "" });
        if (node.isEqualNode(this.#parts[at])) return;
        this.#parts[at].replaceWith(node);
        this.#parts[at] = node;
      });
    }
    if (draft && this.editor.value !== draft.text) this.editor.value = draft.text;
  }

  /** Select the editor's first gap, so that typing fills it. */
  selectGap() {
    const at = this.editor?.value.indexOf(GAP_MARK) ?? -1;
    if (at >= 0) this.editor.setSelectionRange(at, at + GAP_MARK.length);
  }
}

const cardButton = (label, onclick) => el("button.link", { type: "button", onclick }, label);

function picturePart({ picture }, act) {
  if (!picture) return el("div.thumb");
  const attributes = { type: "button", tabindex: -1, "aria-label": "Zoom", onclick: () => act("zoom") };
  return el("button.thumb", attributes, el("img", { src: picture, alt: "" }));
}

function captionPart({ text, isEditing, isPending, isApproved, answer }, act) {
  if (isEditing) return editorPart(act);
  if (text) return el("p.quote", { dir: "auto" }, isApproved ? text : withDoubts(text, answer));
  return (isPending || answer) && el("p.faint.lacking", {}, isPending ? "Captioning…" : "No caption. Write one, or skip it.");
}

/** The text with its gaps highlighted or, from a bank that says every word, with the unsure ones underlined. */
function withDoubts(text, answer) {
  if (hasGap(text)) return text.split(GAP_MARK).flatMap((piece, at) => [at > 0 && el("mark.gap", {}, GAP_MARK), piece]);
  if (text !== answer.caption) return text;
  const characters = [...text];
  const spans = (answer.unsure ?? []).filter(({ start, end }) => end > start);
  const between = (from, to) => characters.slice(from, to).join("");
  return [
    between(0, spans[0]?.start),
    spans.map(({ start, end }, at) => [el("u.unsure", {}, between(start, end)), between(end, spans[at + 1]?.start)]),
  ];
}

function fillersPart({ nextGap }, act) {
  const choice = (key, label) => el("button.chip", { type: "button", onclick: () => act("fill", key) }, el("kbd", {}, key), " ", label);
  return nextGap && el("div.fillers", { role: "group", "aria-label": "Words for the first gap" },
    nextGap.fillers.map((words, at) => choice(at + 1, el("bdi", {}, words))),
    choice(0, el("i", {}, "Leave out")));
}

function editorPart(act) {
  const field = captionField("Caption", () => act("accept"));
  field.addEventListener("input", () => act("type", field.value));
  field.addEventListener("click", () => act("edit"));
  field.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && act("cancel"));
  return field;
}

function earlierTextsPart({ earlierTexts }, act) {
  const row = (text) => el("li.faint", {}, "You typed ", inQuotes(text), " ", cardButton("Use", () => act("edit", text)));
  return earlierTexts.length > 0 && el("ul.earlier", {}, earlierTexts.map(row));
}

function problemPart({ problem }) {
  return problem && el("p.faint.warning", {}, problem);
}

function marksPart({ answer, review, held }) {
  const verdict = [review, held && (held.teach ? "taught" : "corrected"), held?.exact && "not for copies"].filter(Boolean);
  return el("p.marks", {}, answer && badges(answer), review && el("b.verdict", {}, verdict.join(", ")));
}

function factsPart({ facts, takesFacts }, act) {
  return takesFacts && el("div.known", {}, factList(facts), cardButton("Facts", () => act("setFacts")));
}

function namePart({ name, takesFacts, isTicked }, act) {
  const onclick = ({ shiftKey }) => act("tick", shiftKey);
  const box = takesFacts && el("input", { type: "checkbox", "aria-label": "Tick this card", checked: isTicked && "", onclick });
  return el("p.faint", {}, box, el("span.name", {}, name));
}

function actionsPart({ text, review, answer, isApproved, isEditing }, act) {
  const whileEditing = { Save: "accept", Cancel: "cancel" };
  const otherwise = {
    Accept: text && !isApproved && !hasGap(text) && "accept",
    [text ? "Edit" : "Write"]: "edit",
    Skip: review !== "skipped" && "skip",
    Reopen: review && "reopen",
    Why: answer && "why",
  };
  const offered = Object.entries(isEditing ? whileEditing : otherwise).filter(([, action]) => action);
  return el("div.tools", {}, offered.map(([label, action]) => cardButton(label, () => act(action))));
}
