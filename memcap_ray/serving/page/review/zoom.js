// An image from its own file, as large as the window and larger, for reading a label.

const LEAST_MAGNIFICATION = 2.5;
const CONVERTED_SIDE = 1024;

/** `file` may be missing, and then the card's `picture` is all there is. */
function zoom({ name, text, picture }, file) {
  const address = file && URL.createObjectURL(file);
  const image = el("img", { src: address ?? picture, alt: name });
  const lens = el("div.lens", { tabindex: 0, autofocus: "" }, image);
  const toggle = button("Magnify", () => magnify(0.5, 0.5), { "aria-pressed": "false" });

  /** Toggle between the whole image and a larger one whose middle is at these shares of its width and height. */
  function magnify(across, down) {
    const fit = Math.min(lens.clientWidth / image.naturalWidth, lens.clientHeight / image.naturalHeight);
    const magnified = lens.classList.toggle("magnified");
    toggle.ariaPressed = String(magnified);
    lens.style.setProperty("--width", `${image.naturalWidth * Math.max(1, LEAST_MAGNIFICATION * fit)}px`);
    lens.scrollTo(across * image.width - lens.clientWidth / 2, down * image.height - lens.clientHeight / 2);
    lens.focus();
  }

  function onPoint({ offsetX, offsetY }) {
    // The image lies in the middle of its element, with empty bands on two sides.
    const scale = Math.min(image.width / image.naturalWidth, image.height / image.naturalHeight);
    const share = (offset, side, natural) => 0.5 + (offset - side / 2) / (natural * scale);
    magnify(share(offsetX, image.width, image.naturalWidth), share(offsetY, image.height, image.naturalHeight));
  }

  /** The server reads formats that the browser cannot, such as TIFF. */
  async function convert() {
    const answer = await askCaption(file, { thumbnail: CONVERTED_SIDE }).catch(() => null);
    image.src = answer?.thumbnail ?? picture;
  }

  const dialog = el("dialog.zoom", { "aria-label": name }, lens,
    el("div.tools", {},
      el("div.grow", {}, el("p.quote", { dir: "auto" }, text), el("p.faint", {}, name)),
      toggle,
      button("Close", () => dialog.close())));
  image.addEventListener("click", onPoint);
  image.addEventListener("error", convert, { once: true });
  lens.addEventListener("keydown", (event) => {
    if (event.key.toLowerCase() === "z") magnify(0.5, 0.5);
  });
  showDialog(dialog).then(() => address && URL.revokeObjectURL(address));
}
