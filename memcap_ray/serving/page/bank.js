// The Bank view: its records, searched and paged, and its history.

const RECORD_PAGE = 24;
const TYPING_MILLISECONDS = 250;

class BankView {
  #offset = 0;
  /** Counts the requests, so that a slow answer never replaces a later one. */
  #asked = 0;
  #timer = null;

  /** `wentBack` is called after a rollback. */
  constructor(wentBack) {
    this.wentBack = wentBack;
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
    fill(ui.recordPager, listing && pager(this.#offset, records.length, RECORD_PAGE, listing.total, (to) => this.#turn(to)));
    this.#drawHistory(history?.versions ?? []);
  }

  #note(listing) {
    if (!memory) return "This server has no bank. Start it with --memory BANK.";
    if (memory.captionOnly) return null;
    if (!listing) return "This server was started with --redact, so it does not show its memory’s records.";
    return listing.total ? `${counted(listing.total, "record")}, the newest first.` : "Nothing matches.";
  }

  #card({ source, id, kind, captions, added, teaches, exact, name }) {
    const how = kind === "correction" && [exact ? " for exact pixels" : "", teaches ? " that teaches" : ""];
    const facts = [el("b", {}, kind, how), name && ` · ${name}`, added && ` · ${localTime(added)}`];
    const remove = memory.editable && ((record) => removeRecord({ ...record, kind }, () => this.show()));
    const record = { source, image_id: id, caption: captions[0], text_only: kind === "text" };
    return imageCard(record, captions.join("\n"), facts, { thumbnail: askThumbnail, remove }, false);
  }

  #drawHistory(versions) {
    const [newest, last] = [versions.at(-1), lastUndoable(versions)];
    ui.history.hidden = !newest;
    ui.undo.hidden = !(last && memory.editable);
    fill(ui.undo, last && `Undo version ${last.version} (${last.action})`);
    ui.undo.onclick = () => this.#goBack(last.version - 1, newest.version);
    const row = ({ version, time, action, images }) =>
      el("li.tools", {},
        el("b", {}, version),
        el("span.grow", {}, action),
        el("span.faint", {}, `${counted(images, "image")} · ${localTime(time)}`),
        memory.editable && version !== newest.version &&
          el("button.link", { type: "button", onclick: () => this.#goBack(version, newest.version) }, `Go back to ${version}`));
    fill(ui.versions, versions.toReversed().map(row));
  }

  async #goBack(version, newest) {
    const text = "Later edits are undone, except that what was removed stays removed. The history keeps them, so you can return.";
    const question = { title: `Go back to version ${version}?`, text, verb: "Go back" };
    try {
      const done = await sendEdit(withQuery("v1/memory/rollback", { version, newest }), { method: "POST" }, question);
      if (!done) return;
      notify("rollback", `Version ${done.bank_version} holds what version ${version} did.`);
    } catch (error) {
      notify("rollback", editFailure(`The return to version ${version}`, error), { failed: true });
    }
    this.wentBack();
    await this.show();
  }
}

const localTime = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** The newest edit that is still in effect, if it added or corrected something. No rollback undoes a removal. */
function lastUndoable(versions) {
  const byNumber = new Map(versions.map((one) => [one.version, one]));
  for (let one = versions.at(-1); one; ) {
    const [, target] = /^rollback to (\d+)/.exec(one.action) ?? [];
    if (!target && !one.action.startsWith("remove")) return /^(add|correct):/.test(one.action) && byNumber.has(one.version - 1) ? one : null;
    one = byNumber.get(target ? Number(target) : one.version - 1);
  }
  return null;
}
