// The Evidence view: one image, with its captions with and without the memory.

const PICTURE_SIDE = 960;
/** How long the caption with memory is held back for the one without, which may be a much slower model's. */
const PAIRING_MILLISECONDS = 1500;
const BAD_FILE_STATUSES = [400, 413];
const NO_CAPTION_STATUS = 422;

class EvidenceView {
  shown = null;
  /** The last image before it that the server did not refuse. */
  #previous = null;
  unsaved = new UnsavedTexts(() => {
    this.shown?.form.followUnsaved();
    this.unsaved.draw(this.shown?.form.key);
  });

  /** The `origin` of an image gives its `facts()`, takes changes to them by `setFacts`, and is told when it is `corrected`. */
  open(file, name = file.name, origin = looseImage()) {
    notify("file", file.size > limits.bytes && `No caption for ${name}: ${TOO_LARGE}.`, { failed: true });
    if (file.size > limits.bytes) return this.show();
    const typing = this.shown?.form.node.contains(document.activeElement);
    if (!this.shown?.isRefused) this.#previous = this.shown;
    this.#display(new ShownImage(this, file, name, origin));
    if (typing) this.shown.form.field.focus();
  }

  show() {
    this.unsaved.changed();
    return this.shown ? this.shown.refresh() : readMemory().catch(() => null);
  }

  /** The file on show cannot be read. Unless something was typed for it, the image before comes back, and this returns true. */
  refuse(error) {
    notify("file", `No caption: ${error.message}`, { failed: true });
    if (!this.#previous || this.shown.form.isTyped) return false;
    this.#display(this.#previous);
    this.#previous = null;
    return true;
  }

  #display(image) {
    this.shown = image;
    ui.imageTools.hidden = false;
    fill(ui.imageName, image.name);
    image.showAsLoading();
    this.show();
  }
}

/** The origin of an image that has no card. */
function looseImage() {
  let facts = new Map();
  return { facts: () => facts, setFacts: (changes) => (facts = withChanges(facts, changes)), corrected: () => {} };
}

class ShownImage {
  isRefused = false;
  #view;
  /** The promise of the answer with memory. The answer without memory and the picture never change. */
  #loading = null;
  #alone = null;
  #picture = null;

  constructor(view, file, name, origin) {
    this.#view = view;
    Object.assign(this, { file, name, origin, fingerprint: fingerprintOf(file).then((read) => read ?? `unread ${name}`) });
    this.form = new CorrectionForm(this, view.unsaved);
  }

  showAsLoading() {
    this.#showFacts();
    this.#place(this.#placeholder(`Reading ${this.name}…`));
  }

  /** Caption the image afresh. What is shown is always the server's answer, never the typed text. */
  async refresh() {
    if (this.#view.shown !== this) return readMemory().catch(() => null);
    ui.result.ariaBusy = "true";
    const loading = (this.#loading = Promise.allSettled([this.#remembered()]));
    const isCurrent = () => loading === this.#loading && this.#view.shown === this;
    const [remembered] = await loading;
    if (!isCurrent()) return;
    const hasAnswer = Boolean(remembered.value?.answer);
    const early = hasAnswer && setTimeout(() => isCurrent() && this.#draw({}, remembered), PAIRING_MILLISECONDS);
    const [unaided] = await Promise.allSettled([this.#alone ?? this.#askAlone(hasAnswer)]);
    clearTimeout(early);
    this.#alone = unaided.value;
    if (isCurrent()) this.#draw(unaided, remembered);
  }

  #showFacts() {
    const change = async () => {
      const answer = await askFacts([{ label: this.name, facts: [this.origin.facts()] }]);
      if (!answer) return;
      this.origin.setFacts(answer.changes);
      await this.refresh();
    };
    const control = bankWording.facts.length > 0 && el("button.link", { type: "button", onclick: change }, "Set facts");
    fill(ui.imageFacts, factList(knownFacts(this.origin.facts())), control);
  }

  async #ask(withMemory) {
    const options = { evidence: true, memory: withMemory, thumbnail: this.#picture ? null : PICTURE_SIDE };
    const answer = await askCaption(this.file, { ...options, ...(withMemory && wordingOptions(this.origin.facts())) });
    this.#picture ??= answer.thumbnail;
    return answer;
  }

  /** Resolves to false for a model that has no words but its bank's, as long as the bank has answered. */
  #askAlone(hasAnswer) {
    return this.#ask(false).catch((error) => (hasAnswer && error.status === NO_CAPTION_STATUS ? false : Promise.reject(error)));
  }

  /** The answer with memory, the image's correction, and the examples that this page has added for it. */
  async #remembered() {
    if (!(await readMemory())) return {};
    await readBankWording();
    const search = async (query) => (memory.redacted ? [] : (await askRecords({ ...query, limit: LONGEST_LIST })).records);
    const [answer, examples] = await Promise.all([this.#ask(true), search({ search: `${await this.fingerprint}-` })]);
    if (answer.pinned?.kind !== "correction") return { answer, examples };
    const { id } = answer.pinned;
    const listed = (await search({ search: id, corrections: true })).find((record) => record.id === id);
    return { answer, examples, correction: listed ?? { source: "corrections", id, kind: "correction", captions: [answer.caption] } };
  }

  #draw(unaided, remembered) {
    const [alone, { answer, correction, examples = [] }] = [unaided.value || null, remembered.value ?? {}];
    const error = remembered.reason ?? unaided.reason;
    const lacking = answer ? "caption without memory" : alone ? "caption with memory" : "caption";
    ui.result.ariaBusy = "false";
    this.#showFacts();
    this.isRefused = !answer && !alone && BAD_FILE_STATUSES.includes(error.status);
    const retry = error?.passing && (() => this.refresh());
    notify("caption", error && !this.isRefused && `No ${lacking}: ${error.message}`, { failed: true, retry });
    if (this.isRefused && this.#view.refuse(error)) return;
    this.form.showStored(correction, examples);
    if (!answer && !alone) return this.#place(this.#placeholder(`${this.name} has no caption.`, !this.isRefused || this.form.isTyped));
    const remove = memory?.editable && ((record) => removeRecord(record, () => this.refresh()));
    this.#place(() => viewer({
      picture: this.#picture,
      answer,
      alone,
      records: { thumbnail: askThumbnail, remove },
      remembers: memory !== null,
      redacted: memory?.redacted,
      footer: this.#footer(),
    }));
  }

  #footer() {
    return memory && (memory.editable ? this.form.node : el("p.footer.faint", {}, whyReadOnly()));
  }

  #placeholder(text, editable = true) {
    return () => el("div.panel.top", {}, el("div.no-picture", {}, text), el("div.side", {}, editable && this.#footer()));
  }

  /** Show what `make` gives. The form moves into it, with what was typed and with the focus. */
  #place(make) {
    const focused = document.activeElement;
    const typing = this.form.node.contains(focused);
    fill(ui.result, make());
    if (typing) (focused.isConnected ? focused : this.form.field).focus({ preventScroll: true });
    else if (!document.querySelector("dialog")) ui.result.querySelector(".word[tabindex='0']")?.focus({ preventScroll: true });
  }
}
