// The Review view: a grid of the queue's images, worked through by keyboard, and teaching what was approved.

const GRID_PAGE = 48;
const REDRAW_MILLISECONDS = 400;
const SECONDS_FOR_AN_IMAGE = 5;
const byName = new Intl.Collator("en", { numeric: true }).compare;
const ORDERS = {
  confidence: (one, other) => (one.answer?.confidence ?? 2) - (other.answer?.confidence ?? 2) || byName(one.name, other.name),
  random: (one, other) => one.luck - other.luck,
  name: (one, other) => byName(one.name, other.name),
};

class ReviewView {
  queue = new Queue(() => this.#redrawSoon());
  /** The captioned items in their order, and the place of the chosen one. */
  #listed = [];
  #cursor = 0;
  /** How many of them have been reached. These keep their places, so that no card moves from under a key. */
  #reached = 0;
  /** For the items on show: the card, and what it was drawn from. */
  #cards = new Map();
  #timer = null;
  #sending = null;
  /** The bank's version when its corrections were last read, and those that the queue has sent, by id. */
  #held = null;

  /** `explain(file, name, corrected)` shows an image's evidence. */
  constructor(explain) {
    this.explain = explain;
    ui.order.addEventListener("change", () => this.#startOver());
    ui.exactAll.addEventListener("change", () => this.#draw());
    ui.teachAll.addEventListener("click", () => this.#send(true));
    ui.correctAll.addEventListener("click", () => this.#send(false));
    ui.exportQueue.addEventListener("click", () => this.#export());
    ui.captionAgain.addEventListener("click", () => this.#captionAgain());
    ui.clearQueue.addEventListener("click", () => this.#clear());
    document.addEventListener("keydown", (event) => this.#onKey(event));
  }

  async restore() {
    await this.queue.restore();
    this.#startOver();
  }

  async show() {
    this.#draw(true);
    await this.#readHeld().catch(() => null);
    this.#draw();
  }

  /** What was sent may since have been withdrawn, replaced or undone. */
  async #readHeld() {
    if (!(await readMemory()) || memory.redacted || memory.version === this.#held?.version) return;
    const [{ version }, wanted, records] = [memory, new Set(this.#all.map((item) => item.sent?.id).filter(Boolean)), new Map()];
    for (let offset = 0, total = 1; records.size < wanted.size && offset < total; offset += LONGEST_LIST) {
      const listing = await askRecords({ corrections: true, offset, limit: LONGEST_LIST });
      for (const record of listing.records) if (wanted.has(record.id)) records.set(record.id, record);
      total = listing.total;
    }
    this.#held = { version, records };
  }

  /** How the bank holds the item's approved text, as `{teach, exact}`, or null if it does not. */
  #inBank({ sent, text }) {
    if (!sent) return null;
    if (!(sent.id && sent.version <= this.#held?.version)) return sent.text === text ? sent : null;
    const record = this.#held.records.get(sent.id);
    return record && record.captions[0] === text ? { teach: record.teaches, exact: record.exact } : null;
  }

  add(named) {
    const isImage = ([name]) => !/(^|\/)\./.test(name) && limits.suffixes.some((suffix) => name.toLowerCase().endsWith(suffix));
    const others = named.filter((one) => !isImage(one));
    const message = `Passed over ${counted(others.length, "file")} that memcap does not read as images, such as ${others[0]?.[0]}.`;
    notify("added", named.length ? others.length > 0 && message : "That folder is empty.");
    this.queue.add(named.filter(isImage));
    this.#draw();
  }

  /** A server that redacts does not say what a rollback has left, so all of it is to be sent again. */
  wentBack() {
    if (memory.redacted) this.queue.save(...this.#all.filter((item) => item.sent).map((item) => Object.assign(item, { sent: null })));
  }

  get #all() {
    return [...this.queue.items.values()];
  }

  /** Put the reviewed ones first and sort the rest, and choose the first of those. */
  #startOver() {
    this.#listed = this.#all.filter((item) => item.review).sort(ORDERS[ui.order.value]);
    this.#cursor = this.#reached = this.#listed.length;
    const drafting = this.#all.find((item) => item.draft != null);
    if (drafting && !drafting.review) this.#reached = this.#listed.push(drafting);
    if (drafting) this.#cursor = this.#listed.indexOf(drafting);
    this.#draw(true);
  }

  #redrawSoon() {
    this.#timer ??= setTimeout(() => this.#draw(), REDRAW_MILLISECONDS);
  }

  #draw(focus = false) {
    clearTimeout(this.#timer);
    this.#timer = null;
    const [all, kept] = [this.#all, new Set(this.#listed.slice(0, this.#reached))];
    const rest = all.filter((item) => (item.answer || item.error) && !kept.has(item));
    this.#listed = [...kept, ...rest.sort(ORDERS[ui.order.value])];
    this.#cursor = Math.max(0, Math.min(this.#cursor, this.#listed.length - 1));
    ui.emptyQueue.hidden = all.length > 0;
    ui.queue.hidden = all.length === 0;
    this.#drawTools(all);

    const first = this.#cursor - (this.#cursor % GRID_PAGE);
    const page = this.#listed.slice(first, first + GRID_PAGE);
    const hadFocus = ui.grid.contains(document.activeElement);
    const cards = new Map(page.map((item) => [item, this.#cardOf(item)]));
    for (const [item, { node }] of this.#cards) if (cards.get(item)?.node !== node) node.remove();
    this.#cards = cards;
    [...cards.values()].forEach(({ node }, at) => {
      if (ui.grid.children[at] !== node) ui.grid.insertBefore(node, ui.grid.children[at] ?? null);
      node.ariaCurrent = String(first + at === this.#cursor);
      node.tabIndex = first + at === this.#cursor ? 0 : -1;
    });
    const turner = el("div", {}, pager(first, page.length, GRID_PAGE, this.#listed.length, (to) => this.#choose(to)));
    if (turner.textContent !== ui.gridPager.textContent) fill(ui.gridPager, [...turner.children]);

    const chosen = cards.get(this.#listed[this.#cursor])?.node;
    if (chosen && (focus || hadFocus)) (chosen.querySelector("textarea") ?? chosen).focus({ preventScroll: true });
    if (focus) chosen?.scrollIntoView({ block: "nearest" });
  }

  #drawTools(all) {
    const count = (test) => all.filter(test).length;
    const counts = ["accepted", "edited", "skipped"].map((review) => [count((item) => item.review === review), review]);
    counts.push([count((item) => item.error && !item.stale), "failed"], [count((item) => item.stale), "being captioned"]);
    const facts = counts.filter(([some]) => some).map(([some, what]) => ` · ${some.toLocaleString("en")} ${what}`);
    fill(ui.tally, el("b", {}, counted(all.length, "image")), facts, this.#sending && ` · ${this.#sending}`);
    for (const [node, teach, label] of [[ui.teachAll, true, "Teach"], [ui.correctAll, false, "Only correct"]]) {
      const unsent = this.#unsent(teach).length;
      Object.assign(node, { textContent: `${label} ${unsent}`, disabled: !unsent || this.#sending, hidden: !memory?.editable });
    }
    ui.exactAllLabel.hidden = !memory?.editable;
    fill(ui.queueReadOnly, memory && !memory.editable && whyReadOnly());
  }

  /** An item's card, which is drawn again only if the item has changed. */
  #cardOf(item) {
    const held = isApproved(item) && this.#inBank(item);
    const sent = held && (held.teach ? "taught" : "corrected");
    const state = JSON.stringify([item.answer, item.error, item.review, item.text, sent, item.draft != null]);
    const known = this.#cards.get(item);
    if (known?.state === state) return known;
    const choose = () => this.#choose(this.#listed.indexOf(item));
    const act = (label, action) => el("button.link", { type: "button", tabindex: -1, onclick: (event) => {
      event.stopPropagation();
      choose();
      action();
    } }, label);
    const actions = item.draft != null
      ? [act("Save", () => this.#finishEdit()), act("Cancel", () => this.#change({ draft: null }))]
      : [
        textOf(item) && act("Accept", () => this.#accept()), act("Edit", () => this.#edit()),
        act("Skip", () => this.#decide("skipped")), item.answer && act("Why", () => this.#why()),
      ].filter(Boolean);
    const node = el(`li.tile.${item.review ?? "unreviewed"}`, { onclick: ({ target }) => target.matches("textarea") || choose() },
      el("div.thumb", {}, item.picture && el("img", { src: item.picture, alt: "" })),
      item.draft == null ? el("p.quote", { dir: "auto" }, textOf(item)) : this.#editor(item),
      item.error && el("p.faint.warning", {}, item.error),
      el("p.marks", {}, item.answer && badges(item.answer), item.review && el("b.verdict", {}, item.review, sent ? `, ${sent}` : null)),
      el("p.faint.id", { title: item.name }, item.name),
      el("div.tools", {}, actions));
    return { node, state };
  }

  #editor(item) {
    const field = captionField("Caption", () => this.#finishEdit());
    field.value = item.draft;
    field.addEventListener("focus", () => (this.#cursor = this.#listed.indexOf(item)));
    field.addEventListener("input", () => this.queue.save(Object.assign(item, { draft: field.value })));
    field.addEventListener("keydown", (event) => event.key === "Escape" && this.#change({ draft: null }));
    return field;
  }

  #onKey(event) {
    const elsewhere = event.target.closest("input:not([type=checkbox]), textarea, select, dialog");
    if (ui.reviewView.hidden || session.isLocked || elsewhere || event.altKey || event.ctrlKey || event.metaKey || !this.#listed.length) return;
    const columns = () => getComputedStyle(ui.grid).gridTemplateColumns.split(" ").length;
    const action = {
      a: () => this.#accept(),
      e: () => this.#edit(),
      enter: !event.target.closest("button, a") && (() => this.#edit()),
      s: () => this.#decide("skipped"),
      u: () => this.#undo(),
      w: () => this.#why(),
      arrowleft: () => this.#choose(this.#cursor - 1),
      arrowright: () => this.#choose(this.#cursor + 1),
      arrowup: () => this.#choose(this.#cursor - columns()),
      arrowdown: () => this.#choose(this.#cursor + columns()),
    }[event.key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    action();
  }

  get #chosen() {
    return this.#listed[this.#cursor];
  }

  #choose(place) {
    this.#cursor = Math.max(0, Math.min(place, this.#listed.length - 1));
    this.#reached = Math.max(this.#reached, this.#cursor + 1);
    this.#draw(true);
  }

  #change(changes, step = 0) {
    this.queue.save(Object.assign(this.#chosen, changes));
    this.#choose(this.#cursor + step);
  }

  #decide(review, text = null) {
    this.#change({ review, text, draft: null }, 1);
  }

  #accept() {
    const text = textOf(this.#chosen);
    if (text) this.#decide(text === this.#chosen.answer?.caption ? "accepted" : "edited", text);
  }

  #edit() {
    this.#change({ draft: this.#chosen.draft ?? textOf(this.#chosen) });
  }

  #finishEdit() {
    const text = this.#chosen.draft.trim();
    if (!/[\p{L}\p{N}]/u.test(text)) return notify("draft", "A caption needs at least one word.");
    this.#decide(text === this.#chosen.answer?.caption ? "accepted" : "edited", text);
  }

  /** Take back the chosen image's review or, since deciding moves on, that of the one before it. */
  #undo() {
    if (!this.#chosen.review && this.#listed[this.#cursor - 1]?.review) this.#cursor--;
    if (this.#inBank(this.#chosen)) notify("undone", `The bank keeps what it was sent for ${this.#chosen.name}. Withdraw that under Bank.`);
    this.#change({ review: null, text: null });
  }

  async #why() {
    const [item, file] = [this.#chosen, this.queue.files.get(this.#chosen.key)];
    const corrected = (sent) => this.queue.save(Object.assign(item, { review: "edited", text: sent.text, draft: null, sent }));
    const problem = await problemWith(file);
    if (problem) notify("why", `${item.name}: ${problem}`, { failed: true });
    else this.explain(file, item.name, corrected);
  }

  #unsent(teach) {
    const isSent = (held) => held && held.teach >= teach && held.exact >= ui.exactAll.checked;
    return this.#all.filter((item) => isApproved(item) && !isSent(this.#inBank(item)));
  }

  /** Whether an edit is still open. If so, the user is taken to it. */
  #interrupted() {
    const place = this.#listed.findIndex((item) => item.draft != null);
    notify("draft", place >= 0 && `First save or cancel your edit of ${this.#listed[place].name}.`);
    if (place >= 0) this.#choose(place);
    return place >= 0;
  }

  /** Send the approved captions, in as few versions as the limits on a request allow. */
  async #send(teach) {
    if (this.#interrupted()) return;
    const [exact, unsent] = [ui.exactAll.checked, this.#unsent(teach)];
    const problems = await Promise.all(unsent.map((item) => problemWith(this.queue.files.get(item.key))));
    const lacking = unsent.filter((_, at) => problems[at]);
    const lack = lacking.length > 0 && `${counted(lacking.length, "image")} cannot be sent. ${lacking[0].name}: ${problems.find(Boolean)}`;
    notify("unsendable", lack, { failed: true });
    let done = 0;
    try {
      for (const items of this.#requests(unsent.filter((_, at) => !problems[at]))) {
        this.#sending = `${done} of ${unsent.length} saved…`;
        this.#draw();
        const caption = items.map(textOf);
        const body = formOf({ image: items.map((item) => this.queue.files.get(item.key)), caption, teach, exact });
        const seconds = EDIT_SECONDS + SECONDS_FOR_AN_IMAGE * items.length;
        const stored = await sendEdit("v1/memory/corrections", { method: "POST", body, seconds });
        const version = stored.bank_version;
        this.queue.save(...items.map((item, at) => Object.assign(item, { sent: { id: stored.ids[at], text: caption[at], teach, exact, version } })));
        done += items.length;
        notify("sent", `${teach ? "Taught" : "Corrected"} ${counted(done, "caption")}. The bank is at version ${version}.`);
      }
    } catch (error) {
      notify("sent", editFailure(done ? `After ${counted(done, "caption")}, the next edit` : "The edit", error), { failed: true });
    }
    this.#sending = null;
    await this.show();
  }

  *#requests(items) {
    let [some, bytes] = [[], 0];
    for (const item of items) {
      const size = this.queue.files.get(item.key).size + 4 * (item.text.length + item.name.length) + 512;
      if (some.length === limits.images || (some.length && bytes + size > limits.bytes - 1024)) {
        yield some;
        [some, bytes] = [[], 0];
      }
      some.push(item);
      bytes += size;
    }
    if (some.length) yield some;
  }

  #captionAgain() {
    this.queue.caption(this.#all.filter((item) => !isApproved(item)));
    this.#startOver();
  }

  #export() {
    if (this.#interrupted()) return;
    const href = URL.createObjectURL(new Blob([csvOf(this.#all.sort(ORDERS.name))], { type: "text/csv" }));
    el("a", { href, download: "captions.csv" }).click();
    URL.revokeObjectURL(href);
  }

  async #clear() {
    const unsent = this.#all.filter((item) => isApproved(item) && !this.#inBank(item)).length;
    const text = unsent ? `${counted(unsent, "reviewed caption")} will be lost, unless you export or teach first.` : "The bank is not changed.";
    if (!(await confirmed({ title: "Clear the queue?", text, verb: "Clear" }))) return;
    this.queue.clear();
    this.#startOver();
  }
}
