// The Bank view: its records, searched and paged.

const RECORD_PAGE = 24;
const TYPING_MILLISECONDS = 250;

class BankView {
  #offset = 0;
  /** Counts the requests, so that a slow answer never replaces a later one. */
  #asked = 0;
  #timer = null;
  #history = new BankHistory(() => this.show());

  constructor() {
    ui.search.addEventListener("input", () => {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.#turn(0), TYPING_MILLISECONDS);
    });
    ui.onlyCorrections.addEventListener("change", () => this.#turn(0));
  }

  #turn(offset) {
    this.#offset = offset;
    return this.show();
  }

  async show() {
    const turn = ++this.#asked;
    const query = { search: ui.search.value, corrections: ui.onlyCorrections.checked, offset: this.#offset, limit: RECORD_PAGE };
    let [listing, history, failure] = [null, null, null];
    try {
      await readMemory();
      if (memory && !memory.captionOnly) [listing, history] = await Promise.all([!memory.redacted && askRecords(query), api("v1/memory/versions")]);
    } catch (error) {
      failure = error;
    }
    if (turn !== this.#asked) return;
    if (listing && this.#offset && !listing.records.length) return this.#turn(Math.max(0, this.#offset - RECORD_PAGE));
    notify("bank", failure && `The bank cannot be shown: ${failure.message}`, { failed: true, retry: () => this.show() });
    ui.bankTools.hidden = memory === null;
    ui.search.disabled = ui.onlyCorrections.disabled = Boolean(memory?.redacted);
    fill(ui.bankNote, !failure && this.#note(listing), " ", memory && !memory.editable && whyReadOnly());
    const records = listing ? listing.records : [];
    fill(ui.records, records.map((record) => this.#card(record)));
    const turnPage = (to) => this.#turn(to).then(() => window.scrollTo(0, 0));
    fill(ui.recordPager, listing && pager(this.#offset, records.length, RECORD_PAGE, listing.total, turnPage));
    this.#history.draw(history);
  }

  #note(listing) {
    if (!memory) return "This server has no bank. Start it with --memory BANK.";
    if (memory.captionOnly) return null;
    if (!listing) return "This server was started with --redact, so it does not show its memory’s records.";
    return listing.total ? `${counted(listing.total, "record")}, the newest first.` : "Nothing matches.";
  }

  #card({ source, id, kind, captions, added, teaches, exact, name, facts }) {
    const known = Object.entries(facts).map((pair) => [" · ", el("bdi", {}, pair.join(": "))]);
    const details = [el("b", {}, kindOf({ kind, exact, teaches })), name && ` · ${name}`, added && ` · ${localTime(added)}`, known];
    const remove = memory.editable && ((record) => removeRecord({ ...record, kind }, () => this.show()));
    const record = { source, image_id: id, caption: captions[0], text_only: kind === "text" };
    return imageCard(record, captions.join("\n"), details, { thumbnail: askThumbnail, remove }, false);
  }
}
