// The bank's history: what each version changed, and going back to one.

const SHOWN_VERSIONS = 10;
const KINDS_WITH_RECORDS = ["add", "correct", "rollback"];

class BankHistory {
  #showsAll = false;
  /** The promise of each version's changes. A removal alters them all, so they hold for one `newest` version. */
  #asked = { newest: null, changes: new Map() };

  /** `refresh` is called after a rollback. */
  constructor(refresh) {
    this.refresh = refresh;
  }

  /** `history` is the server's answer, or null if there is none. */
  draw(history) {
    const { versions = [], undoable = null } = history ?? {};
    const newest = versions.at(-1)?.version;
    if (newest !== this.#asked.newest) this.#asked = { newest, changes: new Map() };
    ui.history.hidden = !newest;

    const undo = () => this.#goBack(undoable - 1, newest, { title: `Undo version ${undoable}?`, verb: "Undo", choice: this.#changes(undoable) });
    fill(ui.undo, undoable && memory.editable && [button(`Undo version ${undoable}`, undo), this.#changes(undoable)]);

    const row = ({ version, time, kind, action, images }) =>
      el("li", {},
        el("div.tools", {},
          el("b", {}, version),
          el("span.grow", {}, action),
          el("span.faint", {}, `${counted(images, "image")} · ${localTime(time)}`),
          memory.editable && version !== newest &&
            el("button.link", { type: "button", onclick: () => this.#goBack(version, newest) }, `Go back to ${version}`)),
        KINDS_WITH_RECORDS.includes(kind) && this.#changes(version));
    const shown = versions.toReversed().slice(0, this.#showsAll ? undefined : SHOWN_VERSIONS);
    fill(ui.versions, shown.map(row));
    ui.allVersions.hidden = shown.length === versions.length;
    ui.allVersions.onclick = () => {
      this.#showsAll = true;
      this.draw(history);
    };
  }

  /** A list that names the version's changes once the server has told them. */
  #changes(version) {
    if (memory.redacted) return null;
    const [{ changes }, list] = [this.#asked, el("ul.changes.faint")];
    if (!changes.has(version)) changes.set(version, api(`v1/memory/versions/${version}`));
    const show = ({ total, changes: first }) =>
      fill(list,
        first.map(changeRow),
        total > first.length && el("li", {}, `and ${(total - first.length).toLocaleString("en")} more`),
        total === 0 && el("li", {}, "Nothing that is still in the bank."));
    changes.get(version).then(show, () => changes.delete(version)); // the oldest version has none to be compared with
    return list;
  }

  async #goBack(version, newest, wording = {}) {
    const text = "Later edits are undone, except that what was removed stays removed. The history keeps them, so you can return.";
    const question = { title: `Go back to version ${version}?`, text, verb: "Go back", ...wording };
    try {
      const done = await sendEdit(withQuery("v1/memory/rollback", { version, newest }), { method: "POST" }, question);
      if (!done) return;
      notify("rollback", `Version ${done.bank_version} holds what version ${version} did.`);
    } catch (error) {
      notify("rollback", editFailure(`The return to version ${version}`, error), { failed: true });
    }
    await this.refresh();
  }
}

function changeRow({ before, after }) {
  const { name, id } = after ?? before;
  const said = (record) => inQuotes(record.captions.join(" / "));
  const isReworded = before && after && before.captions.join() !== after.captions.join();
  let change = ["added ", after && said(after)];
  if (!after) change = ["took back ", said(before)];
  else if (isReworded) change = ["changed ", said(before), " to ", said(after)];
  else if (before) change = ["kept ", said(after), ` as ${after.kind === "example" ? "an" : "a"} ${kindOf(after)}`];
  return el("li", {}, el("b", {}, name ?? id), ": ", change);
}

const kindOf = ({ kind, exact, teaches }) =>
  kind === "correction" ? `${kind}${exact ? " for exact pixels" : ""}${teaches ? " that teaches" : ""}` : kind;
const localTime = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
