// The Evidence view's form, which belongs to one image: it shows what the bank holds for it, and corrects or adds it.

class CorrectionForm {
  field = captionField("Correct it", () => this.node.requestSubmit());
  #pin = el("input", { type: "checkbox", checked: "", onchange: () => this.#label() });
  /** The boxes that the user has changed since the last save. The others follow what is stored. */
  #touched = new Set();
  #teach = el("input", { type: "checkbox", onchange: ({ target }) => this.#touched.add(target) });
  #exact = el("input", { type: "checkbox", onchange: ({ target }) => this.#touched.add(target) });
  #options = el("div.choices", {},
    el("label", {}, this.#teach, "Teach similar images too"),
    el("label", {}, this.#exact, "Not for copies", el("span.faint", {}, ": a resized or re-saved copy does not get this text")));
  #submit = el("button.button.primary", {}, "Save");
  #held = el("ul.held");
  node = el("form.footer", { onsubmit: (event) => this.#save(event) },
    el("span.label", { "aria-hidden": "true" }, "Correct it"),
    this.field,
    el("div.tools", {},
      el("div.choices.grow", {}, el("label", {}, this.#pin, "Pin this text (untick to add an example)"), this.#options),
      this.#submit),
    this.#held);
  /** Whether the field has text that is not saved. */
  isTyped = false;
  /** The file's fingerprint, once it has been read. */
  key = null;
  #image;
  #unsaved;
  #saving = false;

  /** `image` is a `ShownImage`. */
  constructor(image, unsaved) {
    [this.#image, this.#unsaved] = [image, unsaved];
    this.field.addEventListener("input", () => this.#keep());
    image.fingerprint.then((key) => {
      this.key = key;
      if (!this.isTyped) return unsaved.changed();
      // Typing began before the file had been read.
      this.field.value = [unsaved.get(key), this.field.value].filter(Boolean).join("\n");
      this.#keep();
    });
  }

  #keep() {
    this.isTyped = this.field.value.trim() !== "";
    if (!this.key) return;
    if (this.isTyped) this.#unsaved.keep(this.key, this.#image.name, this.field.value);
    else this.#unsaved.discard(this.key);
  }

  /** Take over what was typed for this image earlier, or in another tab. */
  followUnsaved() {
    if (!this.key) return;
    const text = this.#unsaved.get(this.key);
    this.isTyped = text !== undefined;
    if (this.isTyped && text !== this.field.value) this.field.value = text;
  }

  /** Show the image's `correction` and `examples`. A server that redacts gives a correction no id, `teaches` or `exact`. */
  showStored(correction, examples) {
    for (const [box, stored] of [[this.#teach, correction?.teaches], [this.#exact, correction?.exact]]) {
      if (!this.#touched.has(box)) Object.assign(box, { checked: Boolean(stored), indeterminate: Boolean(correction) && stored === undefined });
    }
    if (correction && !this.isTyped && document.activeElement !== this.field) this.field.value = correction.captions[0];

    const row = ({ source, id, kind, captions: [caption] }) =>
      el("li.tools", {},
        el("span.faint.grow", {}, kind === "correction" ? "Saving a correction replaces " : "Its example ", inQuotes(caption)),
        id && el("button.link", { type: "button", onclick: () => remove({ source, id, kind, caption }) }, removalLabel(kind)));
    const remove = (record) => removeRecord(record, () => this.#image.refresh());
    const hidden = "This server was started with --redact, which hides the ids that Withdraw needs. Use memcap memory remove on the bank.";
    const hadFocus = this.#held.contains(document.activeElement);
    fill(this.#held, correction && row(correction), examples.map(row), correction && !correction.id && el("li.faint", {}, hidden));
    if (hadFocus) this.field.focus({ preventScroll: true });
  }

  #label() {
    this.#options.hidden = !this.#pin.checked;
    fill(this.#submit, this.#saving ? "Saving…" : this.#pin.checked ? "Save" : "Add as an example");
  }

  async #save(event) {
    event.preventDefault();
    const [{ name }, pin, caption] = [this.#image, this.#pin.checked, this.field.value];
    if (this.#saving) return notify(this, `The last edit of ${name} is still under way. It has ${EDIT_SECONDS} s in all.`);
    this.#saving = true;
    this.#label();
    try {
      const message = await (pin ? this.#correct(caption) : this.#addExample(caption));
      notify(this, message);
      if (message && this.#unsaved.get(this.key) === caption) this.#unsaved.discard(this.key);
    } catch (error) {
      notify(this, editFailure(`The ${pin ? "correction of" : "example for"} ${name}`, error), { failed: true });
    }
    this.#saving = false;
    this.#label();
    await this.#image.refresh();
  }

  #post(fields, question) {
    const body = formOf({ image: this.#image.file, fact: factFields(this.#image.origin.facts()), ...fields });
    return sendEdit("v1/memory/examples", { method: "POST", body }, question);
  }

  async #correct(caption) {
    // An empty box that the user has not touched is left out, so that an earlier correction keeps what it has.
    const [teach, exact] = [this.#teach, this.#exact].map((box) => (box.checked || this.#touched.has(box) ? box.checked : null));
    const signature = signatureOf(this.#image.origin.facts());
    const stored = await this.#post({ caption, pin: true, teach, exact });
    this.#touched.clear();
    this.#image.origin.corrected({ id: stored.id, text: caption.trim(), signature, teach, exact, version: stored.bank_version });
    const copies = stored.lookalikes.length;
    return [
      `Corrected ${this.#image.name} in version ${stored.bank_version}. `,
      stored.before ? ["It was ", inQuotes(stored.before)] : "It had no caption.",
      copies > 0 && ` The bank has a copy of it in ${counted(copies, "example")}, which gets this caption too unless you tick “Not for copies”.`,
      stored.overlaps && ` The image that it resembles keeps its own correction, ${stored.overlaps}.`,
    ];
  }

  async #addExample(caption) {
    const { name, fingerprint } = this.#image;
    // The id ends in the caption's checksum, so that none of the image's examples replaces another.
    const fields = { caption, id: `${await fingerprint}-${crc32(caption.trim())}` };
    const putBack = { title: "Put this image back?", text: `${name} was removed from the bank earlier.`, verb: "Put it back" };
    const stored = await this.#post(fields)
      .catch((error) => (error.status === 409 ? this.#post({ ...fields, replace: true }, putBack) : Promise.reject(error)));
    return stored && `Added ${name} as an example in version ${stored.bank_version}.`;
  }
}
