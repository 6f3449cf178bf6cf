// What the user did and typed, as entries that are only ever added. So no tab, key or undo can write over typed text.

/**
 * Every entry has its own `key`, a `time`, the `image`'s key and `name`, and a `kind`:
 *   decision     `review` is accepted, edited, skipped, or null for none; `text` is the approved caption
 *   draft        the editor is open with `text`, which the user has `typed` in a `run` of keys, or only been shown
 *   cancel       the editor was closed
 *   undo, redo   `target` is a decision's key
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

  /** For each image that has entries: all its `entries`, the oldest first, and the `decision` that is in effect. */
  get images() {
    return this.#state.images;
  }

  /** The decision that `undo` would take back, and the one that `redo` would make again. */
  get undoable() {
    return this.#state.done.at(-1);
  }

  get redoable() {
    return this.#state.undone.at(-1);
  }

  decide(item, review, text = null) {
    if (item.review !== review || item.decision?.text !== text) this.#add(item, { kind: "decision", review, text });
    else this.closeDraft(item);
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
  revisit(kind, decision) {
    this.#add({ key: decision.image, name: decision.name }, { kind, target: decision.key });
  }

  #add({ key: image, name }, fields, outdated = []) {
    const time = Math.max(Date.now(), this.#state.time + 1); // even if the clock is put back
    this.#shelf.change({ put: { journal: [{ key: randomKey(), time, image, name, ...fields }] }, remove: { journal: outdated } });
  }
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
    if (!images.has(entry.image)) images.set(entry.image, { entries: [], decision: null });
    images.get(entry.image).entries.push(entry);
    if (entry.kind === "undo") move(entry.target, done, undone);
    if (entry.kind === "redo") move(entry.target, undone, done);
    if (entry.kind === "decision") {
      done.push(entry);
      undone.length = 0;
    }
  }
  for (const decision of done) images.get(decision.image).decision = decision;
  return { images, done, undone, time: entries.at(-1)?.time ?? 0 };
}

const randomKey = () => [...crypto.getRandomValues(new Uint32Array(3))].map((number) => number.toString(36)).join("-");
