// The Evidence view: one image with its two captions, and a form that belongs to that image alone.

const PICTURE_SIDE = 960;

class EvidenceView {
  #shown = null;

  open(file, name = file.name) {
    if (file.size > limits.bytes) return notify("caption", `No caption for ${name}: ${TOO_LARGE}.`, { failed: true });
    const typing = this.#shown?.form.contains(document.activeElement);
    const image = (this.#shown = new ShownImage(file, name, () => this.#shown === image));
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
  #pin = el("input", { type: "checkbox", checked: "", onchange: () => (this.#options.hidden = !this.#pin.checked) });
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
      el("label.faint", { title: "Unticked, it is one more example, which sways the captions of similar images" },
        this.#pin, "Exactly this, for this image"),
      this.#options, el("span.grow"), this.#submit),
    this.#held);
  /** The answer with memory, and a promise of the request for it. */
  #answer = null;
  #loading = null;
  #saving = false;

  constructor(file, name, isShown) {
    Object.assign(this, { file, name, isShown });
    /** How the ids of this image's examples begin. Each goes on with its caption's checksum, so that none replaces another. */
    this.prefix = file.arrayBuffer().then((bytes) => `${file.size.toString(36)}-${crc32(bytes)}-`, () => "unread-");
    this.#place(this.#placeholder(`Reading ${name}…`));
  }

  /** Caption the image afresh. What is shown is always the server's answer, never the typed text. */
  refresh() {
    if (!this.isShown()) return readMemory().catch(() => null);
    const ask = (query) => askCaption(this.file, { evidence: true, ...query });
    const remembered = async () => {
      if (!(await readMemory())) return [];
      return Promise.all([ask({ memory: true }), !memory.redacted && askRecords({ search: await this.prefix })]);
    };
    ui.result.ariaBusy = "true";
    const loading = Promise.allSettled([ask({ memory: false, thumbnail: PICTURE_SIDE }), remembered()]).then((outcomes) => {
      if (loading !== this.#loading) return;
      this.#answer = outcomes[1].value?.[0];
      if (this.isShown()) this.#draw(...outcomes);
    });
    return (this.#loading = loading);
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
      picture: alone?.thumbnail,
      answer,
      alone,
      records: { thumbnail: thumbnailUrl, remove },
      remembers: memory !== null,
      redacted: memory?.redacted,
      footer: this.#footer(),
    }));
  }

  #footer() {
    return memory && (memory.editable ? this.form : el("p.footer.faint", {}, READ_ONLY));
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
    fill(this.#held, records.map(row), pinned && !pinned.id && el("li.faint", {}, hidden));
    if (hadFocus) this.field.focus({ preventScroll: true });
  }

  async #save(event) {
    event.preventDefault();
    if (this.#saving) return notify(this, `The last edit of ${this.name} is still under way. It has ${EDIT_SECONDS} s in all.`);
    const pin = this.#pin.checked;
    this.#saving = true;
    fill(this.#submit, "Saving…");
    try {
      notify(this, await (pin ? this.#correct(this.field.value) : this.#addExample(this.field.value)));
    } catch (error) {
      notify(this, editFailure(`The ${pin ? "correction of" : "example for"} ${this.name}`, error), { failed: true });
    }
    this.#saving = false;
    fill(this.#submit, "Save");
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
    const stored = await this.#post({ caption, pin: true, id, teach, exact }, { title: `Correct ${this.name}`, verb: "Save" });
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
    const stored = await this.#post(fields, { title: `Add ${this.name} as an example`, verb: "Save" })
      .catch((error) => (error.status === 409 ? this.#post({ ...fields, replace: true }, putBack) : Promise.reject(error)));
    return stored && `Added ${this.name} as an example in version ${stored.bank_version}.`;
  }
}
