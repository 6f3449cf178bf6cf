// Telling the user what has happened, and the small controls that the views share.

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

const NOTICE_SECONDS = 12;
const notices = new Map();

/** Show a message at the foot of the window, in place of the last one on this topic. An error `stays` until dismissed. */
function notify(topic, message, { failed = false, stays = failed, retry = null } = {}) {
  notices.get(topic)?.remove();
  notices.delete(topic);
  if (!message) return;
  const dismiss = () => notices.get(topic) === notice && notify(topic, null);
  const notice = el(failed ? "div.notice.warning" : "div.notice", {},
    el("p.grow", { role: failed ? "alert" : "status" }, message),
    retry && button("Try again", retry),
    el("button.link", { type: "button", onclick: dismiss }, "Dismiss"));
  notices.set(topic, notice);
  ui.notices.append(notice);
  if (!stays) setTimeout(dismiss, 1000 * NOTICE_SECONDS);
}

/** Resolves once the dialog has been closed. */
async function showDialog(dialog) {
  document.body.append(dialog);
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve));
  dialog.remove();
}

const button = (label, onclick, attributes = {}) => el("button.button", { type: "button", onclick, ...attributes }, label);
const inQuotes = (text) => ["“", el("bdi", {}, text), "”"];

/** Previous and Next, for a list of which `count` items from `first` are on show. `turn` takes the new first. */
function pager(first, count, size, total, turn) {
  const step = (label, to, possible) => button(label, () => turn(to), { disabled: !possible });
  const range = `${(first + 1).toLocaleString("en")} to ${(first + count).toLocaleString("en")} of ${total.toLocaleString("en")}`;
  return total > size && [step("Previous", first - size, first > 0), el("span.faint", {}, range), step("Next", first + size, first + size < total)];
}
