// Every string reaches the document as a text node or an attribute, so a caption or an id is never markup.

/** `el("p.note.faint", {attribute: value}, ...children)`. Whatever is null or false is left out. */
function el(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key.startsWith("--")) node.style.setProperty(key, value);
    else if (value != null && value !== false) node.setAttribute(key, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

/** Make the buttons one tab stop, with arrow keys between them. `jump(from, way)` says where Up and Down lead. */
function rove(buttons, jump = () => null) {
  buttons.forEach((button, at) => {
    button.tabIndex = at ? -1 : 0;
    button.addEventListener("click", () => buttons.forEach((one) => (one.tabIndex = one === button ? 0 : -1)));
    button.addEventListener("keydown", (event) => {
      const sideways = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: buttons.length - 1 };
      const way = { ArrowUp: -1, ArrowDown: 1 }[event.key];
      const next = buttons[way ? jump(at, way) : sideways[event.key]];
      if (!next || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      next.focus();
      next.click();
    });
  });
}

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
const decimal = (value) => (value > 0 && value < 0.005 ? "<0.01" : value.toFixed(2));

/** The groups of items that have the same key, in the order in which they first appear. */
function grouped(items, key) {
  const groups = new Map();
  for (const item of items) groups.set(key(item), [...(groups.get(key(item)) ?? []), item]);
  return [...groups.values()];
}
