// The Review view: what each key and button does, and the counts above the grid.

const REDRAW_MILLISECONDS = 400;
const BANK_CHECK_SECONDS = 5;

class ReviewView {
  queue = new Queue((change) => this.#follow(change));
  #holdings = new Holdings(this.queue);
  #teaching = new Teaching(this.queue, this.#holdings, () => this.#draw());
  #grid = new Grid((...action) => this.#act(...action));
  /** The order is known only once every caption has come. Until then, or until the user starts, no card is shown. */
  #waitsForAll = true;
  /** Set while there are changes that have not been drawn. */
  #timer = null;

  /** What can be done to an item. Each is called through `#act`, with that item chosen. */
  #actions = {
    choose: () => {},
    accept: (item) => this.#accept(item),
    acceptWithoutGaps: (item) => this.#accept(item, item.nextGap && item.textWithoutGaps),
    skip: (item) => this.#decide(item, "skipped"),
    reopen: (item) => this.queue.journal.decide(item, null),
    edit: (item, text) => (text || !item.draft) && this.queue.journal.openDraft(item, text ?? item.text),
    type: (item, text) => this.queue.journal.type(item, text),
    cancel: (item) => this.queue.journal.closeDraft(item),
    fill: (item, key) => this.#fill(item, key),
    tick: (item, asRange) => this.#grid.tick(item, asRange),
    setFacts: (item) => this.#setFacts(item),
    why: (item) => this.#why(item),
    zoom: async (item) => item.outcome?.picture && zoom(cardContents(item), await this.queue.fileOf(item)),
  };

  /** `explain(file, name, origin)` shows an image's evidence. */
  constructor(explain) {
    this.explain = explain;
    for (const control of [ui.order, ui.filter]) control.addEventListener("change", () => this.#arrange());
    ui.nameFilter.addEventListener("input", () => this.#arrange({ focus: false }));
    ui.exactAll.addEventListener("change", () => this.#draw());
    const buttons = {
      startNow: () => this.#arrange(),
      sortAgain: () => this.#arrange(),
      undoDecision: () => this.#revisit("undo"),
      redoDecision: () => this.#revisit("redo"),
      teachAll: () => this.#teaching.send(this.#how(true)),
      correctAll: () => this.#teaching.send(this.#how(false)),
      setFacts: () => this.#grid.chosen && this.#setFacts(this.#grid.chosen, { forMany: true }),
      exportQueue: () => exportQueue(this.queue),
      captionAgain: () => this.#captionAgain(),
      clearQueue: () => this.#clear(),
    };
    for (const [id, action] of Object.entries(buttons)) ui[id].addEventListener("click", action);
    document.addEventListener("keydown", (event) => this.#onKey(event));
  }

  async restore() {
    await readBankWording().catch(() => {}); // the summary reports a server that is out of reach
    await this.queue.restore();
    if (this.queue.items.some((item) => item.entries.length > 0)) this.#arrange();
    this.#watchBank();
  }

  async show() {
    this.#draw();
    this.#grid.focus(true);
    await this.#holdings.refresh();
    this.#draw();
  }

  /** Another tab or user may change the bank at any time, and an edit goes on when its page is reloaded. */
  async #watchBank() {
    const isWatched = !document.hidden && !ui.reviewView.hidden && !this.#teaching.progress;
    if (isWatched && this.queue.items.some((item) => item.isApproved)) await this.#holdings.refresh().then(() => this.#draw());
    setTimeout(() => this.#watchBank(), 1000 * BANK_CHECK_SECONDS);
  }

  /** `folders` has a list of [path, file] pairs for each folder or single file. A table among them gives facts. */
  async add(folders) {
    const isImage = ([path]) => !/(^|\/)\./.test(path) && limits.suffixes.some((suffix) => path.toLowerCase().endsWith(suffix));
    await readBankWording().catch(() => {});
    const givesFacts = ([path]) => isTable(path) && (bankWording.facts.length > 0 || !path.includes("/"));
    const tables = await Promise.all(folders.flat().filter(givesFacts).sort(([first], [second]) => byName(first, second)).map(readTable));
    const others = folders.flat().filter((pair) => !isImage(pair) && !givesFacts(pair));
    const message = `Passed over ${counted(others.length, "file")} that memcap does not read as images, such as ${others[0]?.[0]}.`;
    notify("added", folders.flat().length ? others.length > 0 && message : "That folder is empty.");
    const [renamed] = await this.queue.add(folders.map((folder) => folder.filter(isImage)));
    for (const table of tables.filter(Boolean)) applyTable(table, this.queue);
    notify("renamed", renamed && ["The queue has other images with the same paths, so these are listed under ", inQuotes(renamed), "."]);
  }

  // Drawing

  /** Captions come many to a second, and most are for no card on show. Any other change is drawn before the next event. */
  #follow({ put = {} }) {
    const isUnseen = put.answers && !put.answers.some(({ key }) => this.#grid.shows(this.queue.item(key)));
    this.#timer ??= setTimeout(() => this.#draw(), REDRAW_MILLISECONDS);
    if (put.images || !isUnseen) queueMicrotask(() => this.#timer && this.#draw());
  }

  #arrange({ focus = true } = {}) {
    this.#waitsForAll = false;
    this.#grid.arrange(this.queue.items, this.#teaching.problems());
    this.#draw();
    if (focus) this.#grid.focus(true);
  }

  #draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const [{ items }, problems] = [this.queue, this.#teaching.problems()];
    const pending = items.filter((item) => item.isPending).length;
    if (!items.length) this.#waitsForAll = true;
    else if (this.#waitsForAll && !pending) return this.#arrange({ focus: !document.activeElement.closest("input, dialog") });
    ui.emptyQueue.hidden = items.length > 0;
    ui.queue.hidden = items.length === 0;
    this.#grid.update(this.#waitsForAll ? [] : items, problems);
    this.#grid.draw((item) => cardContents(item, this.#holdings.of(item), problems.get(item), this.#grid.ticked.has(item)));
    ui.noMatch.hidden = this.#waitsForAll || this.#grid.listed.length > 0;
    ui.sortAgain.hidden = !this.#grid.isUnsorted;
    ui.waiting.hidden = !this.#waitsForAll;
    Object.assign(ui.progress, { max: items.length || 1, value: items.length - pending });
    this.#drawTally(items, problems.size, pending);
    this.#drawButtons();
  }

  #drawTally(items, failed, pending) {
    const count = (test) => items.filter(test).length;
    const counts = ["accepted", "edited", "skipped"].map((review) => [count((item) => item.review === review), review]);
    counts.push([count((item) => item.draft), "being edited"], [count((item) => !item.review && item.nextGap), "with gaps"], [failed, "failed"], [pending, "being captioned"]);
    const facts = counts.filter(([number]) => number).map(([number, what]) => ` ·\u00a0${number.toLocaleString("en")}\u00a0${what}`);
    const left = `${count((item) => !item.review).toLocaleString("en")} left of ${items.length.toLocaleString("en")}`;
    fill(ui.tally, el("b", {}, left), el("span.faint", {}, facts));
  }

  #drawButtons() {
    const { progress } = this.#teaching;
    ui.undoDecision.disabled = !this.queue.journal.undoable.length;
    ui.redoDecision.disabled = !this.queue.journal.redoable.length;
    for (const node of document.querySelectorAll(".with-facts")) node.hidden = !bankWording.facts.length;
    for (const node of document.querySelectorAll(".with-gaps")) node.hidden = !bankWording.omitsUnsure;
    fill(ui.setFacts, this.#grid.ticked.size ? `Set facts on ${this.#grid.ticked.size.toLocaleString("en")}` : "Set facts");
    for (const [node, teach, label] of [[ui.teachAll, true, "Teach"], [ui.correctAll, false, "Only correct"]]) {
      const unsent = this.#teaching.unsent(this.#how(teach)).length;
      Object.assign(node, { textContent: `${label} ${unsent}`, disabled: !unsent || progress });
    }
    fill(ui.sending, progress && `${progress.done} of ${progress.total} saved…`);
    ui.teaching.hidden = !memory?.editable;
    fill(ui.queueReadOnly, memory && !memory.editable && whyReadOnly());
  }

  #how(teach) {
    return { teach, exact: ui.exactAll.checked };
  }

  // Acting

  #onKey(event) {
    const elsewhere = event.target.closest("input:not([type=checkbox]), textarea, select, dialog");
    if (ui.reviewView.hidden || session.isLocked || elsewhere || event.altKey) return;
    const onChosen = (...action) => () => this.#grid.chosen && this.#act(this.#grid.chosen, ...action);
    const takesFacts = bankWording.facts.length > 0;
    const move = (step) => this.#grid.chosen && this.#act(this.#grid.neighbour(step), "choose");
    const withControl = { z: () => this.#revisit(event.shiftKey ? "redo" : "undo"), y: () => this.#revisit("redo") };
    const alone = {
      a: onChosen(event.shiftKey ? "acceptWithoutGaps" : "accept"),
      e: onChosen("edit"),
      enter: !event.target.closest("button, a") && onChosen("edit"),
      s: onChosen("skip"),
      f: takesFacts && onChosen("setFacts"),
      x: takesFacts && onChosen("tick", event.shiftKey),
      ...Object.fromEntries([0, 1, 2, 3, 4, 5].map((key) => [key, onChosen("fill", key)])),
      w: onChosen("why"),
      z: onChosen("zoom"),
      u: () => this.#revisit("undo"),
      r: () => this.#revisit("redo"),
      arrowleft: () => move(-1),
      arrowright: () => move(1),
      arrowup: () => move(-this.#grid.columns),
      arrowdown: () => move(this.#grid.columns),
    };
    const action = (event.ctrlKey || event.metaKey ? withControl : alone)[event.key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    action();
  }

  #act(item, action, ...details) {
    const opensEditor = action === "edit" && !item.draft;
    this.#grid.chosen = item;
    this.#actions[action](item, ...details);
    if (action === "type") return;
    this.#draw();
    const wasRefused = action === "accept" && this.#grid.chosen === item;
    this.#grid.focus(action === "edit" || wasRefused);
    if (opensEditor || wasRefused) this.#grid.selectGap();
  }

  /** Approve what the card shows, which is the editor's text while that is open. */
  #accept(item, text = item.draft ? item.draft.text.trim() : item.text) {
    const objection = objectionTo(text, item);
    notify("draft", objection);
    const isUnchanged = item.isApproved && text === item.text;
    if (!objection) this.#decide(item, isUnchanged ? item.review : text === item.answer?.caption ? "accepted" : "edited", text);
  }

  /** The keys from 1 pick a filler for the next gap, and 0 leaves it out. */
  #fill(item, key) {
    const words = item.nextGap && ["", ...item.nextGap.fillers][key];
    if (words === undefined) return;
    this.queue.journal.fill(item, words);
    notify("draft", null);
  }

  /** The dialog starts on the ticked cards, or else on this one or, with `forMany`, on all that are listed. */
  async #setFacts(item, { forMany = false } = {}) {
    const { ticked, listed } = this.#grid;
    const scope = (label, items) => ({ label, items, facts: items.map(({ facts }) => facts) });
    const own = [scope(`On ${item.name}`, [item]), scope(`On all that are listed: ${counted(listed.length, "card")}`, listed)];
    const scopes = [ticked.size > 0 && scope(`On the ${counted(ticked.size, "ticked card")}`, [...ticked]), ...(forMany ? own.reverse() : own)];
    const answer = await askFacts(scopes.filter(Boolean), this.queue.items.map(({ facts }) => facts));
    if (answer) {
      const items = answer.scope.items.filter(({ key }) => this.queue.item(key));
      this.queue.journal.setFacts(new Map(items.map((target) => [target, answer.changes])));
      const approved = items.filter((target) => target.isApproved).length;
      notify("facts", approved > 0 && `The text of ${counted(approved, "approved caption")} stays as it is. Reopen one to get a new caption.`);
      if (answer.scope === scopes[0]) this.#grid.ticked.clear();
    }
    this.#draw();
    this.#grid.focus(false);
  }

  #decide(item, review, text) {
    this.queue.journal.decide(item, review, text);
    this.#grid.chosen = this.#grid.neighbour(1);
  }

  /** Undo or redo the last decision or facts, whichever card and tab it was made on, and go to that card. */
  #revisit(kind) {
    const { journal } = this.queue;
    const entries = kind === "undo" ? journal.undoable : journal.redoable;
    if (!entries.length) return;
    const item = this.queue.item(entries[0].image);
    const wasHeld = this.#holdings.of(item);
    journal.revisit(kind, entries);
    const what = `${entries[0].fromTable ? "the table’s facts" : "the facts that you set"} for ${counted(entries.length, "card")}`;
    notify("facts", entries[0].step && `${kind === "undo" ? "Took back" : "Put back"} ${what}.`);
    if (entries.length > 1) return this.#draw();
    notify("undone", wasHeld && `The bank keeps what it was sent for ${item.name}. Withdraw that under Bank.`);
    if (!this.#grid.listed.includes(item)) {
      [ui.filter.value, ui.nameFilter.value] = ["all", ""];
      this.#arrange();
    }
    this.#act(item, "choose");
  }

  async #why(item) {
    const corrected = (receipt) => {
      if (!this.queue.item(item.key)) return;
      this.queue.journal.decide(item, "edited", receipt.text);
      this.#holdings.note([item], () => ({ ...receipt, state: "stored" }));
    };
    const setFacts = (changes) => this.queue.item(item.key) && this.queue.journal.setFacts(new Map([[item, changes]]));
    const file = await this.queue.fileOf(item);
    const problem = await problemWith(file);
    if (problem) notify("why", `${item.name}: ${problem}`, { failed: true });
    else this.explain(file, item.name, { corrected, facts: () => item.facts, setFacts });
  }

  #captionAgain() {
    this.queue.captionAgain(this.queue.items.filter((item) => !item.isApproved));
    this.#waitsForAll = true;
    this.#draw();
  }

  /** A card with typed text that the bank does not have stays, unless the user says otherwise of that very text. */
  async #clear() {
    const isSettled = (item) => this.#holdings.of(item) && item.decision.time > item.typed[0].time;
    const hasOwnText = (item) => item.typed.length > 0 && !isSettled(item);
    const newestTyped = new Map(this.queue.items.filter(hasOwnText).map((item) => [item, item.typed[0].key]));
    const untaught = this.queue.items.filter((item) => item.isApproved && !hasOwnText(item) && !this.#holdings.of(item)).length;
    const discard = el("input", { type: "checkbox" });
    const text = [
      "The bank is not changed.",
      untaught > 0 && ` You have not taught ${counted(untaught, "approved caption")}, and will lose that review unless you have exported it.`,
      newestTyped.size > 0 && ` The queue keeps ${counted(newestTyped.size, "card")} with typed text that the bank does not have.`,
    ];
    const choice = newestTyped.size > 0 && el("label", {}, discard, "Discard that text too");
    if (!(await confirmed({ title: "Clear the queue?", text, verb: "Clear", choice }))) return;
    const isGivenUp = (item) => discard.checked && newestTyped.get(item) === item.typed[0].key;
    this.queue.clear(this.queue.items.filter((item) => !hasOwnText(item) || isGivenUp(item)));
    if (this.queue.items.length) this.#arrange();
  }
}

/** Why this text cannot be approved for the item, or null. */
function objectionTo(text, item) {
  if (hasGap(text) && item.nextGap) return "The caption still has a gap. Pick a word for it, leave it out with 0, or edit the caption.";
  if (hasGap(text)) return `The caption still has a gap. Type over each ${GAP_MARK}, or delete it.`;
  if (/[\p{L}\p{N}]/u.test(text)) return null;
  return item.draft ? "A caption needs at least one word." : `${item.name} has no caption to accept.`;
}
