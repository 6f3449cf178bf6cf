// The Evidence view: one image with its two captions, and a form that belongs to that image alone.

const PICTURE_SIDE = 960;
/** How long the caption with memory is held back for the one without, which may be a much slower model's. */
const PAIRING_MILLISECONDS = 1500;

class EvidenceView {
  #shown = null;

  /** `corrected` is told of each correction that is made to it here. */
  open(file, name = file.name, corrected = () => {}) {
    if (file.size > limits.bytes) return notify("caption", `No caption for ${name}: ${TOO_LARGE}.`, { failed: true });
    const typing = this.#shown?.form.contains(document.activeElement);
    const image = (this.#shown = new ShownImage(file, name, () => this.#shown === image, corrected));
    ui.imageTools.hidden = false;
    fill(ui.imageName, name);
    image.refresh();
    if (typing) image.field.focus();
  }

  show() {
    return this.#shown ? this.#shown.refresh() : readMemory().catch(() => null);
  }
}

class ShownImage {
  field = captionField("Correct it", () => this.form.requestSubmit());
  #pin = el("input", { type: "checkbox", checked: "", onchange: () => this.#label() });
  #teach = el("input", { type: "checkbox" });
  #exact = el("input", { type: "checkbox" });
  #options = el("span.tools", {},
    el("label.faint", {}, this.#teach, "Teach similar images too"),
    el("label.faint", { title: "For product shots that differ in a detail" }, this.#exact, "Not for copies"));
  #submit = el("button.button.primary", {}, "Save");
  #held = el("ul.held");
  form = el("form.footer", { onsubmit: (event) => this.#save(event) },
    el("span.label", { "aria-hidden": "true" }, "Correct it"),
    this.field,
    el("div.tools", {},
      el("label.faint", {}, this.#pin, "Pin this text (untick to add an example)"),
      this.#options, el("span.grow"), this.#submit),
    this.#held);
  /** The answer with memory, and a promise of it. The answer without memory and the picture never change. */
  #answer = null;
  #loading = null;
  #alone = null;
  #picture = null;
  #saving = false;

  constructor(file, name, isShown, corrected) {
    Object.assign(this, { file, name, isShown, corrected });
    /** How the ids of this image's examples begin. Each goes on with its caption's checksum, so that none replaces another. */
    this.prefix = file.arrayBuffer().then((bytes) => `${file.size.toString(36)}-${crc32(bytes)}-`, () => "unread-");
    this.#place(this.#placeholder(`Reading ${name}…`));
  }

  /** Caption the image afresh. What is shown is always the server's answer, never the typed text. */
  async refresh() {
    if (!this.isShown()) return readMemory().catch(() => null);
    ui.result.ariaBusy = "true";
    const loading = (this.#loading = Promise.allSettled([this.#remembered()]));
    const isCurrent = () => loading === this.#loading && this.isShown();
    const [remembered] = await loading;
    if (loading === this.#loading) this.#answer = remembered.value?.[0];
    if (!isCurrent()) return;
    const early = this.#answer && setTimeout(() => isCurrent() && this.#draw({}, remembered), PAIRING_MILLISECONDS);
    const [unaided] = await Promise.allSettled([this.#alone ?? this.#ask(false)]);
    clearTimeout(early);
    this.#alone = unaided.value;
    if (isCurrent()) this.#draw(unaided, remembered);
  }

  async #ask(withMemory) {
    const answer = await askCaption(this.file, { evidence: true, memory: withMemory, ...(!this.#picture && { thumbnail: PICTURE_SIDE }) });
    this.#picture ??= answer.thumbnail;
    return answer;
  }

  /** The answer with memory, and the examples that this page has added for the image. */
  async #remembered() {
    if (!(await readMemory())) return [];
    return Promise.all([this.#ask(true), !memory.redacted && askRecords({ search: await this.prefix })]);
  }

  #label() {
    this.#options.hidden = !this.#pin.checked;
    fill(this.#submit, this.#saving ? "Saving…" : this.#pin.checked ? "Save" : "Add as an example");
  }

  #draw(unaided, remembered) {
    const [alone, answer, examples] = [unaided.value, ...(remembered.value ?? [])];
    const error = remembered.reason ?? unaided.reason;
    const lacking = answer ? "caption without memory" : alone ? "caption with memory" : "caption";
    ui.result.ariaBusy = "false";
    notify("caption", error && `No ${lacking}: ${error.message}`, { failed: true, retry: error?.passing && (() => this.refresh()) });
    this.#drawHeld(answer, examples ? examples.records : []);
    if (!answer && !alone) return this.#place(this.#placeholder(`${this.name} has no caption.`, error.passing));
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
    return memory && (memory.editable ? this.form : el("p.footer.faint", {}, whyReadOnly()));
  }

  #placeholder(text, editable = true) {
    return () => el("div.panel.top", {}, el("div.no-picture", {}, text), el("div.side", {}, editable && this.#footer()));
  }

  /** Show what `make` gives. The form moves into it, with what was typed and with the focus. */
  #place(make) {
    const focused = document.activeElement;
    const typing = this.form.contains(focused);
    fill(ui.result, make());
    if (typing) (focused.isConnected ? focused : this.field).focus({ preventScroll: true });
    else if (!document.querySelector("dialog")) ui.result.querySelector(".word[tabindex='0']")?.focus({ preventScroll: true });
  }

  /** List what the bank holds for this image, each with its own button. */
  #drawHeld(answer, examples) {
    const records = examples.map(({ source, id, kind, captions }) => ({ source, id, kind, caption: captions[0] }));
    const { pinned } = answer ?? {};
    if (pinned?.id) records.unshift({ source: "corrections", id: pinned.id, kind: "correction", caption: answer.caption });
    const row = (record) =>
      el("li.tools", {},
        el("span.faint.grow", {}, record.kind === "correction" ? "Saving a correction replaces " : "Its example ", inQuotes(record.caption)),
        el("button.link", { type: "button", onclick: () => removeRecord(record, () => this.refresh()) }, removalLabel(record.kind)));
    const hidden = "This server was started with --redact, which hides the ids that Withdraw needs. Use memcap memory remove on the bank.";
    const hadFocus = this.#held.contains(document.activeElement);
    fill(this.#held, records.map(row), pinned && !pinned.id && memory.editable && el("li.faint", {}, hidden));
    if (hadFocus) this.field.focus({ preventScroll: true });
  }

  async #save(event) {
    event.preventDefault();
    if (this.#saving) return notify(this, `The last edit of ${this.name} is still under way. It has ${EDIT_SECONDS} s in all.`);
    const pin = this.#pin.checked;
    this.#saving = true;
    this.#label();
    try {
      notify(this, await (pin ? this.#correct(this.field.value) : this.#addExample(this.field.value)));
    } catch (error) {
      notify(this, editFailure(`The ${pin ? "correction of" : "example for"} ${this.name}`, error), { failed: true });
    }
    this.#saving = false;
    this.#label();
    await this.refresh();
  }

  #post(fields, question) {
    return sendEdit("v1/memory/examples", { method: "POST", body: formOf({ image: this.file, ...fields }) }, question);
  }

  async #correct(caption) {
    const [teach, exact] = [this.#teach.checked, this.#exact.checked];
    await this.#loading;
    // A copy's correction replaces the original's, unless the user says that this is no copy.
    const id = exact ? null : this.#answer?.pinned?.id;
    const stored = await this.#post({ caption, pin: true, id, teach, exact });
    if (stored) this.corrected({ id: stored.id, text: stored.after, teach, exact, version: stored.bank_version });
    const alike = stored?.lookalikes.length;
    return stored && [
      `Corrected ${this.name} in version ${stored.bank_version}. It was `, inQuotes(stored.before),
      alike > 0 && ` ${counted(alike, "lookalike")} in the bank would get this caption too, unless you tick “Not for copies”.`,
      stored.overlaps && ` The image that it resembles keeps its own correction, ${stored.overlaps}.`,
    ];
  }

  async #addExample(caption) {
    const fields = { caption, id: (await this.prefix) + crc32(caption.trim()) };
    const putBack = { title: "Put this image back?", text: `${this.name} was removed from the bank earlier.`, verb: "Put it back" };
    const stored = await this.#post(fields)
      .catch((error) => (error.status === 409 ? this.#post({ ...fields, replace: true }, putBack) : Promise.reject(error)));
    return stored && `Added ${this.name} as an example in version ${stored.bank_version}.`;
  }
}
