// One image's card. To show more on it, add a part to `CARD_PARTS`, and what that part reads to `cardFacts`.

/** All that a card shows, as plain data. `held` is how the bank holds its text, and `problem` is why it failed. */
function cardFacts(item, held, problem) {
  const { name, review, text, answer, isPending, isApproved, earlierTexts } = item;
  const picture = item.outcome?.picture;
  return { name, review, text, answer, isPending, isApproved, earlierTexts, picture, held, problem, isEditing: Boolean(item.draft) };
}

/** Each takes the facts and `act(action, ...details)`, which calls that action of the view for the card's item. */
const CARD_PARTS = [picturePart, captionPart, earlierTextsPart, problemPart, marksPart, namePart, actionsPart];

class Card {
  #parts = CARD_PARTS.map(() => el("div", { hidden: "" }));
  #drawn = null;
  #act;

  constructor(act) {
    this.#act = act;
    const onclick = ({ target }) => target.closest("button, textarea") || act("choose");
    this.node = el("li.tile", { onclick }, this.#parts);
  }

  get editor() {
    return this.node.querySelector("textarea");
  }

  /** Only the parts that look different are replaced, so the editor keeps its caret while the rest changes. */
  draw(facts, draft) {
    const signature = JSON.stringify({ ...facts, picture: facts.picture?.length });
    if (signature !== this.#drawn) {
      this.#drawn = signature;
      this.node.className = `tile ${facts.review ?? "unreviewed"}`;
      CARD_PARTS.forEach((part, at) => {
        const node = part(facts, this.#act) || el("div", { hidden: "" });
        if (node.isEqualNode(this.#parts[at])) return;
        this.#parts[at].replaceWith(node);
        this.#parts[at] = node;
      });
    }
    if (draft && this.editor.value !== draft.text) this.editor.value = draft.text;
  }
}

const cardButton = (label, onclick) => el("button.link", { type: "button", onclick }, label);

function picturePart({ picture }, act) {
  if (!picture) return el("div.thumb");
  const attributes = { type: "button", tabindex: -1, "aria-label": "Zoom", onclick: () => act("zoom") };
  return el("button.thumb", attributes, el("img", { src: picture, alt: "" }));
}

function captionPart({ text, isEditing, isPending, answer }, act) {
  if (isEditing) return editorPart(act);
  if (text) return el("p.quote", { dir: "auto" }, text);
  return (isPending || answer) && el("p.faint.lacking", {}, isPending ? "Captioning…" : "No caption. Write one, or skip it.");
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

function namePart({ name }) {
  return el("p.faint.name", {}, name);
}

function actionsPart({ text, review, answer, isApproved, isEditing }, act) {
  const whileEditing = { Save: "accept", Cancel: "cancel" };
  const otherwise = {
    Accept: text && !isApproved && "accept",
    [text ? "Edit" : "Write"]: "edit",
    Skip: review !== "skipped" && "skip",
    Reopen: review && "reopen",
    Why: answer && "why",
  };
  const offered = Object.entries(isEditing ? whileEditing : otherwise).filter(([, action]) => action);
  return el("div.tools", {}, offered.map(([label, action]) => cardButton(label, () => act(action))));
}
