// Text that was typed in the Evidence view and not saved. It is kept for its image, across other images, reloads and tabs.

class UnsavedTexts {
  #store = new WebStore("localStorage", `unsaved ${urlOf("")}`);
  /** The same for this tab alone, in case the browser refuses to store them. */
  #unstored = new Map();

  /** `changed` is called when any tab has changed a text. */
  constructor(changed) {
    this.changed = changed;
    window.addEventListener("storage", ({ key }) => key?.startsWith(this.#store.prefix) && changed());
  }

  get(fingerprint) {
    return (this.#unstored.get(fingerprint) ?? this.#store.get(fingerprint))?.text;
  }

  keep(fingerprint, name, text) {
    const record = { fingerprint, name, text };
    if (this.#store.set(fingerprint, record)) this.#unstored.delete(fingerprint);
    else this.#unstored.set(fingerprint, record);
    this.changed();
  }

  discard(fingerprint) {
    this.#store.delete(fingerprint);
    this.#unstored.delete(fingerprint);
    this.changed();
  }

  /** List the texts of all images but the one on show. */
  draw(shownFingerprint) {
    const row = ({ fingerprint, name, text }) =>
      el("li.tools", {},
        el("span.faint.grow", {}, "You typed ", inQuotes(text), ` for ${name}, and did not save it. Open that image again to go on.`),
        el("button.link", { type: "button", onclick: () => this.discard(fingerprint) }, "Discard"));
    const records = [...this.#store.values(), ...this.#unstored.values()];
    fill(ui.unsaved, records.filter(({ fingerprint }) => fingerprint !== shownFingerprint).map(row));
  }
}
