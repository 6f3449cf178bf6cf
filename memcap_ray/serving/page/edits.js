// Changing the bank: asking first, and saying truthfully how an edit ended.

const EDIT_SECONDS = 60;

function whyReadOnly() {
  if (memory.captionOnly) return `This token can only caption. To edit, sign in with the one in ${tokenVariable}.`;
  return `Edits are off. They need a bank that can be written to, and a server started with ${tokenVariable} set.`;
}

/** Ask in a dialog, in which Enter confirms. `choice` is shown under the text. Resolves to whether the user confirmed. */
async function confirmed({ title, text, verb, choice = null }) {
  const dialog = el("dialog.panel", { "aria-label": title },
    el("h2", {}, title),
    el("p", {}, text),
    choice,
    el("div.tools", {},
      button("Cancel", () => dialog.close()),
      el("button.button.primary", { autofocus: "", onclick: () => dialog.close("yes") }, verb)));
  await showDialog(dialog);
  return dialog.returnValue === "yes";
}

/** Send an edit and return the answer. A `question` is put to the user first, and null means that they backed out. */
async function sendEdit(path, options, question = null) {
  if (question && !(await confirmed(question))) return null;
  return api(path, { seconds: EDIT_SECONDS, ...options });
}

/** What to say of an edit that failed. `what` names it, as in "The correction of a.png". */
function editFailure(what, error) {
  if (!error.passing) return `${what} was refused: ${error.message}`;
  return `${what} may or may not have been made: ${error.message}. Sending it again is safe.`;
}

/** Remove a record, once the user agrees. Whatever came of it, `refresh` then shows what the bank holds. */
async function removeRecord({ source, id, kind, caption }, refresh) {
  const [topic, noun] = [`remove ${source} ${id}`, kind === "correction" ? kind : "example"];
  const question = {
    title: `${removalLabel(kind)}?`,
    text: [inQuotes(caption), ` (${id}, in ${source}) leaves every version of the bank, so Undo cannot bring it back.`],
    verb: kind === "correction" ? "Withdraw" : "Remove",
  };
  try {
    const removal = await sendEdit(recordPath(source, id), { method: "DELETE" }, question);
    if (!removal) return;
    notify(topic, [`Removed the ${noun} `, inQuotes(caption), ` in version ${removal.bank_version}.`]);
  } catch (error) {
    const gone = error.status === 404 || (error.passing && (await isAbsent(source, id)));
    if (gone) notify(topic, [`The ${noun} `, inQuotes(caption), " is no longer in the bank."]);
    else notify(topic, editFailure(`The removal of ${id}`, error), { failed: true });
  }
  await refresh();
}

async function isAbsent(source, id) {
  const listing = await askRecords({ search: id, limit: LONGEST_LIST }).catch(() => null);
  return listing?.total < LONGEST_LIST && !listing.records.some((record) => record.source === source && record.id === id);
}

/** A field for a caption. Enter calls `submit`, and Shift with Enter breaks the line. */
function captionField(label, submit) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  };
  const placeholder = "The caption that it should have";
  return el("textarea", { rows: 1, dir: "auto", maxlength: limits.caption, required: "", "aria-label": label, placeholder, onkeydown });
}
