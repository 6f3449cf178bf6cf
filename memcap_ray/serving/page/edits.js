// Changing the bank: asking first, the token, and saying truthfully how an edit ended.

const EDIT_SECONDS = 60;
const READ_ONLY = `Edits are off. They need a bank that can be written to, and a server started with ${tokenVariable} set.`;

/** Kept only until the page is closed or reloaded. */
let token = "";

/** Ask in a dialog, with a field for the token if `needsToken`. Enter confirms. Resolves to whether the user did. */
function confirmed({ title, text, verb, needsToken = false, complaint = null }) {
  const field = needsToken && el("input", { type: "password", autocomplete: "off", required: "", autofocus: "" });
  const onsubmit = (event) => {
    event.preventDefault();
    if (field) token = field.value.trim();
    dialog.close("yes");
  };
  const dialog = el("dialog.panel", { "aria-label": title },
    el("form", { onsubmit },
      el("h2", {}, title),
      text && el("p", {}, text),
      complaint && el("p.notice.warning", { role: "alert" }, complaint),
      field && el("label", {}, el("span.label", {}, "The server’s token"), field),
      field && el("p.faint", {}, `It is the secret that ${tokenVariable} was set to when the server was started. Only edits need it.`),
      el("div.tools", {},
        button("Cancel", () => dialog.close()),
        el("button.button.primary", { autofocus: !field && "" }, verb))));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}

/**
 * Send an edit and return the answer, or null if the user backs out.
 * `question` is put to the user if it has a `text` to confirm, or if the token is not known.
 */
async function sendEdit(path, options, question) {
  let complaint = null;
  while (true) {
    if ((question.text || !token) && !(await confirmed({ ...question, needsToken: !token, complaint }))) return null;
    // A header holds bytes, and the server compares the token's UTF-8.
    const headers = { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` };
    try {
      return await api(path, { seconds: EDIT_SECONDS, ...options, headers });
    } catch (error) {
      if (error.status !== 401) throw error;
      [token, complaint] = ["", "That is not the server’s token."];
    }
  }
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
  const found = await askRecords({ search: id, limit: LONGEST_LIST }).catch(() => null);
  return found?.total < LONGEST_LIST && !found.records.some((one) => one.source === source && one.id === id);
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
