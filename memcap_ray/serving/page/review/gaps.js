// The gaps that the server marks in a caption where it is unsure, and filling them from left to right.

const PAUSE_AT_END = /[,;:，；：、،؛]$/u;
const PAUSE_AT_START = /^[,;:，；：、،؛]\s*/u;
const CLOSING_AT_START = /^(?:[,;:，；：、،؛.。।!?！？)\]]|$)/u;

/** The caption with its first gaps filled by `fills`, in which empty text leaves a gap out. */
function filledCaption(answer, fills) {
  const gaps = markedGaps(answer);
  const characters = [...answer.caption]; // the server counts code points
  let text = characters.slice(0, gaps[0]?.start).join("");
  gaps.forEach((gap, at) => {
    const [fill, after] = [fills[at] ?? GAP_MARK, characters.slice(gap.end, gaps[at + 1]?.start).join("")];
    text = fill ? text + fill + after : closedUp(text, after, at === gaps.length - 1);
  });
  const lostCapital = fills[0] === "" && gaps[0].start === 0 && /^\p{Lu}/u.test(gaps[0].text);
  return lostCapital ? text.trim().replace(/^\p{Ll}(?!\S*\p{Lu})/u, (letter) => letter.toUpperCase()) : text.trim();
}

/** Join what stood on the two sides of a gap, with no space or comma left over. */
function closedUp(before, after, isLast) {
  const [left, right] = [before.trimEnd(), after.trimStart()];
  if (!left) return right.replace(PAUSE_AT_START, "");
  if ((right || isLast) && CLOSING_AT_START.test(right)) return left.replace(PAUSE_AT_END, "") + right;
  return left === before ? left + after : before + right;
}
