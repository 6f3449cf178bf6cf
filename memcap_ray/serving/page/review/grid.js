// Which cards are on show, in what order, and which one is chosen. A card that has been shown never moves by itself.

const GRID_PAGE = 48;
const byName = new Intl.Collator("en", { numeric: true }).compare;
const ORDERS = {
  confidence: (first, second) => (first.answer?.confidence ?? 2) - (second.answer?.confidence ?? 2) || ORDERS.name(first, second),
  random: (first, second) => first.image.luck - second.image.luck,
  name: (first, second) => byName(first.name, second.name),
};
/** Each takes an item, and why it failed if it did. */
const FILTERS = {
  all: () => true,
  unreviewed: (item) => !item.review,
  approved: (item) => item.isApproved,
  skipped: (item) => item.review === "skipped",
  failed: (item, problem) => Boolean(problem),
  unfamiliar: (item) => Boolean(item.answer?.unfamiliar),
  gaps: (item) => hasGap(item.text),
  lackingFacts: (item) => knownFacts(item.facts).length < bankWording.facts.length,
  typed: (item) => Boolean(item.draft) || item.typed.length > 0,
};

class Grid {
  /** The items that passed the filter. One stays even if it passes no longer, until the list is arranged again. */
  listed = [];
  chosen = null;
  /** The listed items that the user has ticked, to set their facts together. */
  ticked = new Set();
  #lastTicked = null;
  /** Whether some cards came too late for their places in the order. */
  isUnsorted = false;
  /** How many of the first items have been on show, and so keep their places. */
  #settled = 0;
  #cards = new Map();
  #act;

  /** `act(item, action, ...details)` is called for what the user does to a card. */
  constructor(act) {
    this.#act = act;
  }

  shows(item) {
    return this.#cards.has(item);
  }

  /** The item this many places from the chosen one, or the one at that end of the list. */
  neighbour(step) {
    return this.listed[Math.max(0, Math.min(this.listed.indexOf(this.chosen) + step, this.listed.length - 1))];
  }

  /** Tick the item, or untick it. With `asRange`, the same goes for all between it and the one before. */
  tick(item, asRange) {
    const ends = [item, asRange && this.listed.includes(this.#lastTicked) ? this.#lastTicked : item].map((end) => this.listed.indexOf(end));
    const change = this.ticked.has(item) ? "delete" : "add";
    for (const between of this.listed.slice(Math.min(...ends), Math.max(...ends) + 1)) this.ticked[change](between);
    this.#lastTicked = item;
  }

  get columns() {
    return getComputedStyle(ui.grid).gridTemplateColumns.split(" ").length;
  }

  /** Start the list afresh, with the reviewed items first. The choice is an open editor, or else the first of the rest. */
  arrange(items, problems) {
    const order = ORDERS[ui.order.value];
    this.listed = this.#passing(items, problems).sort((first, second) => !first.review - !second.review || order(first, second));
    this.chosen = this.listed.find((item) => item.draft) ?? this.listed.find((item) => !item.review) ?? this.listed[0];
    this.#settled = 0;
    this.isUnsorted = false;
  }

  /** Drop the items that have left the queue, and sort new ones in behind those that have been on show. */
  update(items, problems) {
    const [present, known, order] = [new Set(items), new Set(this.listed), ORDERS[ui.order.value]];
    const arrivals = this.#passing(items.filter((item) => !known.has(item)), problems);
    const stillHere = (listed) => listed.filter((item) => present.has(item));
    const [settled, unseen] = [stillHere(this.listed.slice(0, this.#settled)), stillHere(this.listed.slice(this.#settled))];
    const lastOpen = settled.findLast((item) => !item.review);
    if (lastOpen && arrivals.some((item) => order(item, lastOpen) < 0)) this.isUnsorted = true;
    this.listed = [...settled, ...(arrivals.length ? [...unseen, ...arrivals].sort(order) : unseen)];
    this.#settled = settled.length;
    if (this.ticked.size) this.ticked = new Set(this.listed.filter((item) => this.ticked.has(item)));
    if (!present.has(this.chosen)) this.chosen = this.listed[0];
  }

  #passing(items, problems) {
    const [passes, words] = [FILTERS[ui.filter.value], folded(ui.nameFilter.value).split(/\s+/).filter(Boolean)];
    const hasCard = (item) => item.outcome || item.entries.length > 0;
    return items.filter((item) => hasCard(item) && passes(item, problems.get(item)) && words.every((word) => folded(item.name).includes(word)));
  }

  /** Draw the page that has the chosen item. `contentsOf(item)` gives what its card shows. */
  draw(contentsOf) {
    const place = Math.max(0, this.listed.indexOf(this.chosen));
    const first = place - (place % GRID_PAGE);
    const page = this.listed.slice(first, first + GRID_PAGE);
    const hadFocus = ui.grid.contains(document.activeElement);
    this.#settled = Math.max(this.#settled, first + page.length);

    const cards = new Map(page.map((item) => [item, this.#cards.get(item) ?? new Card((...action) => this.#act(item, ...action))]));
    for (const [item, card] of this.#cards) if (!cards.has(item)) card.node.remove();
    this.#cards = cards;
    page.forEach((item, at) => {
      const card = cards.get(item);
      card.draw(contentsOf(item), item.draft);
      card.node.ariaCurrent = String(item === this.chosen);
      card.node.tabIndex = item === this.chosen ? 0 : -1;
      if (ui.grid.children[at] !== card.node) ui.grid.insertBefore(card.node, ui.grid.children[at] ?? null);
    });
    if (hadFocus && !ui.grid.contains(document.activeElement)) cards.get(this.chosen)?.node.focus({ preventScroll: true });

    const turn = (to) => this.#act(this.listed[to], "choose");
    const controls = el("div", {}, pager(first, page.length, GRID_PAGE, this.listed.length, turn));
    if (controls.textContent !== ui.gridPager.textContent) fill(ui.gridPager, [...controls.children]);
  }

  /** Bring the chosen card into view, and give the keys to it or, with `editing`, to its editor. */
  focus(editing) {
    const card = this.#cards.get(this.chosen);
    ((editing && card?.editor) || card?.node)?.focus({ preventScroll: true });
    card?.node.scrollIntoView({ block: "nearest" });
  }

  selectGap() {
    this.#cards.get(this.chosen)?.selectGap();
  }
}

/** In lower case and without accents. */
const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
