// What the user did and typed, as entries that are only ever added. So no tab, key or undo can write over typed text.

/**
 * Every entry has its own `key`, a `time`, the `image`'s key and `name`, and a `kind`:
 *   decision     `review` is accepted, edited, skipped, or null for none; `text` is the approved caption
 *                with no review, `fills` may have the words that were picked for the gaps of the caption `marked`
 *   facts        `changes` has [name, value] pairs, which are `fromTable` or else typed; an empty value takes a fact away
 *   draft        the editor is open with `text`, which the user has `typed` in a `run` of keys, or only been shown
 *   cancel       the editor was closed
 *   undo, redo   `target` is the key of a decision or of facts
 * Facts that were set together, and the undos and redos of those, have the same `step`.
 */
class Journal {
  #shelf;
  #replayed = null;
  /** Names the keystrokes that this tab has typed into one editor, with no other entry for its image in between. */
  #run = null;

  constructor(shelf) {
    this.#shelf = shelf;
  }

  /** Call this whenever the shelf's entries have changed. */
  invalidate() {
    this.#replayed = null;
  }

  get #state() {
    return (this.#replayed ??= replay([...this.#shelf.records.journal.values()]));
  }

  /**
   * For each image that has entries: the `entries` about its caption and the `factEntries`, the oldest first, and the
   * `decision`, `facts` and their `signature` that are in effect.
   */
  get images() {
    return this.#state.images;
  }

  /** The entries that an undo would take back, and those that a redo would make again: one decision, or one step's facts. */
  get undoable() {
    return lastStep(this.#state.done);
  }

  get redoable() {
    return lastStep(this.#state.undone);
  }

  decide(item, review, text = null) {
    if (item.review !== review || item.decision?.text !== text) this.#add(item, { kind: "decision", review, text });
    else this.closeDraft(item);
  }

  /** Put these words into the item's next gap. */
  fill(item, words) {
    this.#add(item, { kind: "decision", review: null, text: null, marked: item.answer.caption, fills: [...item.fills, words] });
  }

  /** `changes` has a Map of facts for each item. A table's facts never replace typed ones. */
  setFacts(changes, { fromTable = false } = {}) {
    const step = randomKey();
    const entries = [...changes].flatMap(([item, facts]) => {
      const before = fromTable ? this.images.get(item.key)?.tableFacts : item.facts;
      const changed = [...facts].filter(([name, value]) => value !== (before?.get(name) ?? ""));
      return changed.length ? [[item, { kind: "facts", step, fromTable, changes: changed }]] : [];
    });
    if (entries.length) this.#addAll(entries);
  }

  openDraft(item, text) {
    this.#add(item, { kind: "draft", text, typed: false });
  }

  /** Of a run of keystrokes, only the last is kept. */
  type(item, text) {
    const goesOn = item.draft?.run === this.#run;
    if (!goesOn) this.#run = randomKey();
    this.#add(item, { kind: "draft", text, typed: true, run: this.#run }, goesOn ? [item.draft.key] : []);
  }

  /** A reload during typing can leave a run's earlier keystroke in the database. */
  dropOutdatedDrafts() {
    const drafts = [...this.images.values()].flatMap(({ entries }) => entries.filter((entry) => entry.run));
    const outdated = [...Map.groupBy(drafts, (draft) => draft.run).values()].flatMap((run) => run.slice(0, -1));
    if (outdated.length) this.#shelf.change({ remove: { journal: outdated.map((draft) => draft.key) } });
  }

  closeDraft(item) {
    if (item.draft) this.#add(item, { kind: "cancel" });
  }

  /** `kind` is undo or redo. */
  revisit(kind, targets) {
    this.#addAll(targets.map(({ key, image, name, step }) => [{ key: image, name }, { kind, target: key, step }]));
  }

  #add(item, fields, outdated = []) {
    this.#addAll([[item, fields]], outdated);
  }

  #addAll(pairs, outdated = []) {
    const time = Math.max(Date.now(), this.#state.time + 1); // even if the clock is put back
    const journal = pairs.map(([{ key: image, name }, fields], at) => ({ key: randomKey(), time: time + at / pairs.length, image, name, ...fields }));
    this.#shelf.change({ put: { journal }, remove: { journal: outdated } });
  }
}

/** The last entry and the others of its step, the newest first. */
function lastStep(entries) {
  const step = entries.at(-1)?.step;
  return step ? entries.filter((entry) => entry.step === step).reverse() : entries.slice(-1);
}

/** Every tab that has the same entries comes to the same state, in whatever order they arrived. */
function replay(entries) {
  entries.sort((first, second) => first.time - second.time || (first.key < second.key ? -1 : 1));
  const [images, done, undone] = [new Map(), [], []];
  const move = (key, from, to) => {
    const at = from.findLastIndex((decision) => decision.key === key);
    if (at >= 0) to.push(...from.splice(at, 1));
  };
  for (const entry of entries) {
    if (!images.has(entry.image)) images.set(entry.image, { entries: [], factEntries: [], decision: null });
    images.get(entry.image)[entry.step ? "factEntries" : "entries"].push(entry);
    if (entry.kind === "undo") move(entry.target, done, undone);
    if (entry.kind === "redo") move(entry.target, undone, done);
    if (entry.kind === "decision" || entry.kind === "facts") {
      done.push(entry);
      undone.length = 0;
    }
  }
  for (const entry of done) {
    const image = images.get(entry.image);
    const layer = entry.fromTable ? "tableFacts" : "typedFacts";
    if (entry.kind === "facts") image[layer] = new Map([...(image[layer] ?? []), ...entry.changes]);
    else image.decision = entry;
  }
  for (const image of images.values()) {
    if (!image.factEntries.length) continue;
    image.facts = withChanges(image.tableFacts ?? [], image.typedFacts ?? []);
    image.signature = signatureOf(image.facts);
  }
  return { images, done, undone, time: entries.at(-1)?.time ?? 0 };
}

const randomKey = () => [...crypto.getRandomValues(new Uint32Array(3))].map((number) => number.toString(36)).join("-");
