// The image under a veil that is clear where the decoder looked, as in Figure 4 of the IMAP paper.

const VEIL = { side: 96, colour: [16, 22, 48], opacity: 0.6 };

/** Each region's mean attention over these words, the most attended first. */
function meanRegions(words) {
  return grouped(words.flatMap((word) => word.regions), (region) => region.index)
    .map((same) => ({ ...same[0], attention: sum(same, (region) => region.attention) / words.length }))
    .sort((one, other) => other.attention - one.attention);
}

/** `outlined` also draws the box of the most attended region. */
function attendedImage(picture, regions, outlined) {
  const boxed = regions.filter((region) => region.box);
  const stage = el("div.stage");
  const lack = (text) => fill(stage, el("div.no-picture", {}, text));
  if (!picture) return lack("No image file");
  const [left, top, right, bottom] = boxed[0]?.box ?? [];
  const edges = { "--left": left, "--top": top, "--right": right, "--bottom": bottom };
  return fill(
    stage,
    el("img", { src: picture, alt: "The captioned image", onerror: () => lack("The browser cannot show this format") }),
    boxed.length > 0 && veil(boxed),
    boxed.length > 0 && outlined && el("div.outline", edges),
  );
}

function veil(regions) {
  const { side, colour, opacity } = VEIL;
  const heat = new Float32Array(side * side);
  for (const { box, attention } of regions) {
    const across = softEdges(box[0], box[2]);
    const down = softEdges(box[1], box[3]);
    heat.forEach((_, at) => (heat[at] += attention * across[at % side] * down[Math.floor(at / side)]));
  }
  const peak = Math.max(...heat) || 1;
  const pixels = new ImageData(side, side);
  heat.forEach((value, at) => pixels.data.set([...colour, 255 * opacity * (1 - value / peak) ** 2], 4 * at));
  const canvas = el("canvas", { width: side, height: side, "aria-hidden": "true" });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

/** Near 1 from `start` to `end`, and near 0 outside. Two cells that touch add up to 1 along their border. */
function softEdges(start, end) {
  const blur = Math.min(Math.max((end - start) / 8, 0.008), 0.03);
  const past = (edge, at) => 1 / (1 + Math.exp((edge - at) / blur));
  return Array.from({ length: VEIL.side }, (_, cell) => {
    const at = (cell + 0.5) / VEIL.side;
    return (start > 0 ? past(start, at) : 1) - (end < 1 ? past(end, at) : 0);
  });
}

/** In words, for a screen reader and for regions that have no boxes. */
function regionList(regions) {
  const shown = grouped(regions, regionName)
    .map((same) => [regionName(same[0]), sum(same, (region) => region.attention)])
    .sort((one, other) => other[1] - one[1])
    .filter(([, attention], rank) => rank === 0 || (rank < 3 && attention >= 0.02));
  return el("ul.chips", { "aria-label": "The most attended regions" },
    shown.map(([name, attention]) => el("li", {}, el("b", {}, percent(attention)), " ", name)));
}

function regionName({ phrase, box, index }) {
  if (phrase || !box) return phrase || `region ${index}`;
  if ((box[2] - box[0]) * (box[3] - box[1]) > 0.9) return "whole image";
  const third = (start, end, names) => names[Math.min(2, Math.floor(1.5 * (start + end)))];
  const place = [third(box[1], box[3], ["top", "", "bottom"]), third(box[0], box[2], ["left", "", "right"])];
  return place.join(" ").trim() || "centre";
}
