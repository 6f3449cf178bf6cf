// Which of the approved captions the bank holds. Anyone may change the bank, so the answer comes from the server.

/**
 * An image's receipt has the `text`, `teach`, `exact` and facts' `signature` that were last sent for it, the correction's
 * `id` if that is known, and the `state` that they were found in at the bank's `version`:
 *   sent      no answer came, as when the page was reloaded meanwhile
 *   stored    the bank took it
 *   absent    the bank no longer has it
 *   refused   the bank did not take it, because of `error`
 */
class Holdings {
  #queue;
  /** The corrections that were looked up at this version, by id. One that the bank does not have is null. */
  #listed = { version: 0, records: new Map() };
  #reading = Promise.resolve();

  constructor(queue) {
    this.#queue = queue;
  }

  /** How the bank holds the item's approved text with its facts, as `{teach, exact}`, or null if it does not. */
  of(item) {
    if (!item.isApproved) return null;
    const [{ receipt, text }, { version, records }] = [item, this.#listed];
    const record = version >= (receipt?.version ?? 0) ? records.get(correctionId(item)) : undefined;
    const storedSignature = record && signatureOf(new Map(Object.entries(record.facts)));
    // The bank drops a value such as "N/A", so facts that were sent count too.
    if (item.signature && item.signature !== receipt?.signature && item.signature !== storedSignature) return null;
    if (record === undefined) return receipt?.state === "stored" && receipt.text === text ? receipt : null;
    return record?.captions[0] === text ? { teach: record.teaches, exact: record.exact } : null;
  }

  /** Write `changes(item, place)` into each item's receipt. Resolves once that is stored. */
  note(items, changes) {
    const receipts = items.map((item, place) => ({ ...item.receipt, key: item.key, error: null, ...changes(item, place) }));
    return this.#queue.shelf.change({ put: { receipts: receipts.filter(({ key }) => this.#queue.item(key)) } });
  }

  /** Never fails: the summary reports a server that is out of reach. */
  refresh() {
    return (this.#reading = this.#reading.then(() => this.#read()).catch(() => {}));
  }

  async #read() {
    if (!(await readMemory())?.editable) return;
    const { version, redacted } = memory;
    // A server that redacts lists nothing, so an edit that may have taken corrections back casts doubt on them all.
    const doubtSince = redacted ? await lastWithdrawal() : 0;
    for (const item of this.#queue.items) {
      const { receipt } = item;
      if (receipt && receipt.state !== "refused" && receipt.version < (receipt.state === "sent" ? version : doubtSince)) {
        await this.#verify(item);
      }
    }
    if (!redacted) await this.#list(version);
  }

  /** Find out whether the bank has what was sent, from the caption that the image gets now. */
  async #verify(item) {
    const [{ receipt }, file] = [item, await this.#queue.fileOf(item)];
    if (await problemWith(file)) return;
    const { pinned, caption, bank_version: version } = await askCaption(file, {});
    const stored = pinned?.kind === "correction" && caption === receipt.text;
    const state = stored ? "stored" : receipt.state === "sent" ? "sent" : "absent"; // a sent one may still be on its way
    if (item.receipt === receipt) this.note([item], () => ({ state, version, ...(stored && { id: pinned.id }) }));
  }

  async #list(version) {
    const ids = this.#queue.items.map(correctionId).filter(Boolean);
    if (version === this.#listed.version && ids.every((id) => this.#listed.records.has(id))) return;
    const records = new Map(ids.map((id) => [id, null]));
    for (let offset = 0, total = 1, missing = records.size; missing && offset < total; offset += LONGEST_LIST) {
      const listing = await askRecords({ corrections: true, offset, limit: LONGEST_LIST });
      for (const record of listing.records.filter(({ id }) => records.get(id) === null)) {
        records.set(record.id, record);
        missing--;
      }
      total = listing.total;
    }
    this.#listed = { version, records };
  }
}

function correctionId({ receipt, outcome }) {
  const pinned = outcome?.answer?.pinned;
  return receipt?.id ?? (pinned?.kind === "correction" ? pinned.id : null);
}

async function lastWithdrawal() {
  const { versions } = await api("v1/memory/versions");
  return versions.findLast(({ kind }) => kind !== "add" && kind !== "correct")?.version ?? 0;
}
