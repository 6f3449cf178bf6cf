// Sending the approved captions to the bank. A card that cannot be sent says why, and keeps no other back.

const SECONDS_FOR_AN_IMAGE = 5;
const WAS_REMOVED = "It was removed from the bank earlier, and has not been put back.";

class Teaching {
  /** While captions are being sent, how many are `done` of the `total`. */
  progress = null;
  #queue;
  #holdings;

  /** `progressed` is called whenever `progress` has changed. */
  constructor(queue, holdings, progressed) {
    [this.#queue, this.#holdings, this.progressed] = [queue, holdings, progressed];
  }

  /** Why each item failed, in being captioned or in being taught. */
  problems() {
    const problems = new Map();
    for (const item of this.#queue.items) {
      const refusal = item.isApproved && item.receipt?.text === item.text && item.receipt.error;
      if (refusal || item.error) problems.set(item, refusal || item.error);
    }
    for (const [item, twin] of this.#disagreeingTwins()) problems.set(item, `${twin.name} is the same photo, with another caption.`);
    return problems;
  }

  /** For each approved item whose file is in the queue again with another approved text, that other item. */
  #disagreeingTwins() {
    const approved = this.#queue.items.filter((item) => item.isApproved && item.outcome?.fingerprint);
    const twins = new Map();
    for (const sameFile of Map.groupBy(approved, (item) => item.outcome.fingerprint).values()) {
      if (sameFile.every((item) => item.text === sameFile[0].text)) continue;
      for (const item of sameFile) twins.set(item, sameFile.find((other) => other.text !== item.text));
    }
    return twins;
  }

  /** The items that the bank does not yet hold in this way, and that nobody is still editing. */
  unsent({ teach, exact }) {
    const twins = this.#disagreeingTwins();
    const isHeld = (held) => held && (held.teach || !teach) && (held.exact || !exact);
    return this.#queue.items.filter((item) => item.isApproved && !item.draft && !twins.has(item) && !isHeld(this.#holdings.of(item)));
  }

  async send(how) {
    const lessons = this.unsent(how).map((item) => ({ item, text: item.text, facts: item.facts }));
    this.progress = { done: 0, total: lessons.length };
    this.progressed();
    notify("sent", null);
    try {
      await readBankWording();
      const removed = await this.#sendAll(lessons, how);
      if (removed.length && (await confirmed(putBackQuestion(removed)))) await this.#sendAll(removed, { ...how, replace: true });
      const refused = lessons.filter(({ item }) => item.receipt?.state === "refused").map(({ item }) => item);
      const complaint = refused.length > 0 && `${counted(refused.length, "caption")} could not be saved. ${refused[0].name}: ${refused[0].receipt.error}`;
      notify("refused", complaint, { failed: true });
    } catch (error) {
      const { done } = this.progress;
      notify("sent", editFailure(done ? `After ${counted(done, "caption")}, the next edit` : "The edit", error), { failed: true });
    }
    await this.#holdings.refresh();
    this.progress = null;
    this.progressed();
  }

  /** Returns the lessons that were left out because their images had been removed from the bank. */
  async #sendAll(lessons, how) {
    const [sendable, removed] = [[], []];
    for (const { item, text, facts } of lessons) {
      const file = await this.#queue.fileOf(item);
      const error = await problemWith(file);
      if (error) this.#holdings.note([item], () => ({ text, state: "refused", error }));
      else sendable.push({ item, text, facts, file });
    }
    for (const batch of requestsOf(sendable)) removed.push(...(await this.#sendTogether(batch, how)));
    return removed;
  }

  async #sendTogether(lessons, { teach, exact, replace }) {
    const [items, texts] = [lessons.map(({ item }) => item), lessons.map(({ text }) => text)];
    const sent = (item, place) => ({
      text: texts[place],
      signature: signatureOf(lessons[place].facts),
      teach: teach || item.receipt?.teach,
      exact: exact || item.receipt?.exact,
    });
    await this.#holdings.note(items, (item, place) => ({ ...sent(item, place), state: "sent", version: memory.version }));
    // What is not asked for is left out, so that an earlier correction keeps it.
    const options = { teach: teach || null, exact: exact || null, replace, partial: true };
    const facts = lessons.map((lesson) => JSON.stringify(Object.fromEntries(knownFacts(lesson.facts))));
    const body = formOf({ image: lessons.map(({ file }) => file), caption: texts, facts, ...options });
    const seconds = EDIT_SECONDS + SECONDS_FOR_AN_IMAGE * lessons.length;
    const { bank_version: version, ids, skipped, errors } = await sendEdit("v1/memory/corrections", { method: "POST", body, seconds });
    for (const place of skipped) errors[place] = WAS_REMOVED;
    this.#holdings.note(items, (item, place) =>
      errors[place] ? { state: "refused", error: errors[place] } : { ...sent(item, place), state: "stored", id: ids[place], version });
    const done = (this.progress.done += errors.filter((error) => !error).length);
    notify("sent", done > 0 && `${teach ? "Taught" : "Corrected"} ${counted(done, "caption")}. The bank is at version ${version}.`);
    this.progressed();
    return skipped.map((place) => lessons[place]);
  }
}

function putBackQuestion(lessons) {
  const others = lessons.length > 1 ? ` and ${counted(lessons.length - 1, "other image")} were` : " was";
  return { title: "Put back what was removed?", text: `${lessons[0].item.name}${others} removed from the bank earlier.`, verb: "Put back" };
}

/** Split the lessons into as few requests, and so versions, as the limits on a request allow. */
function* requestsOf(lessons) {
  let [batch, bytes] = [[], 0];
  for (const lesson of lessons) {
    const size = lesson.file.size + 4 * (lesson.text.length + lesson.file.name.length + signatureOf(lesson.facts).length) + 640;
    if (batch.length === limits.images || (batch.length && bytes + size > limits.bytes - 1024)) {
      yield batch;
      [batch, bytes] = [[], 0];
    }
    batch.push(lesson);
    bytes += size;
  }
  if (batch.length) yield batch;
}
