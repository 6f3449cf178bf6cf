// One image of the queue. It holds nothing itself, so it always shows what the shelf and the journal have now.

class Item {
  #records;
  #journal;

  constructor(key, shelf, journal) {
    [this.key, this.#records, this.#journal] = [key, shelf.records, journal];
  }

  /** Its `path` as it was given, its `name` in the queue, and its `luck` in a random order. */
  get image() {
    return this.#records.images.get(this.key) ?? this.#cleared;
  }

  /** One tab may type for an image just as another clears it. The text then keeps its card. */
  get #cleared() {
    const name = this.allEntries[0]?.name ?? "";
    return { key: this.key, name, path: name, luck: 0 };
  }

  get name() {
    return this.image.name;
  }

  // What the server said

  /**
   * Its `answer` or `error`, with the `picture`, the file's `fingerprint` and the `signature` of the facts that were given.
   * It is `stale` while a new one is awaited.
   */
  get outcome() {
    return this.#records.answers.get(this.key) ?? (this.#records.images.has(this.key) ? null : { error: UNREADABLE });
  }

  get isPending() {
    return !this.outcome || Boolean(this.outcome.stale) || (this.outcome.signature ?? "") !== this.signature;
  }

  get answer() {
    return this.isPending ? null : this.outcome.answer;
  }

  get error() {
    return this.isPending ? null : this.outcome.error;
  }

  get receipt() {
    return this.#records.receipts.get(this.key);
  }

  // What the user did

  get entries() {
    return this.#journal.images.get(this.key)?.entries ?? [];
  }

  get allEntries() {
    return [...this.entries, ...(this.#journal.images.get(this.key)?.factEntries ?? [])];
  }

  get facts() {
    return this.#journal.images.get(this.key)?.facts ?? new Map();
  }

  get signature() {
    return this.#journal.images.get(this.key)?.signature ?? "";
  }

  get decision() {
    return this.#journal.images.get(this.key)?.decision;
  }

  get review() {
    return this.decision?.review ?? null;
  }

  get isApproved() {
    return this.review === "accepted" || this.review === "edited";
  }

  /** The approved caption, or else the server's with the gaps that have been filled so far. */
  get text() {
    if (this.isApproved) return this.decision.text;
    return this.answer ? filledCaption(this.answer, this.fills) : "";
  }

  /** The server's caption, with the gaps that are still open left out. */
  get textWithoutGaps() {
    return filledCaption(this.answer, markedGaps(this.answer).map((gap, at) => this.fills[at] ?? ""));
  }

  /** The words that were picked for the first gaps of the caption that it has now. */
  get fills() {
    return this.answer && this.decision?.marked === this.answer.caption ? this.decision.fills : [];
  }

  /** The gap that a number key would fill. */
  get nextGap() {
    return this.answer && !this.isApproved && !this.draft ? markedGaps(this.answer)[this.fills.length] : undefined;
  }

  /** The journal's entry for the editor, if that is open. */
  get draft() {
    const last = this.entries.at(-1);
    return last?.kind === "draft" ? last : null;
  }

  /** Everything that was typed for it, the newest first. */
  get typed() {
    return this.entries.filter((entry) => entry.typed && entry.text.trim()).reverse();
  }

  /** The typed texts that the card would not show otherwise. One that is part of a later one is left out. */
  get earlierTexts() {
    const shown = [this.draft?.text ?? this.text];
    for (const text of this.typed.map((entry) => entry.text.trim())) {
      if (!shown.some((later) => later.includes(text))) shown.push(text);
    }
    return shown.slice(1);
  }
}
