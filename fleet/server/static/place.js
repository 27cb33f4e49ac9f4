// Back and Forward return to where the reader was, although a page's content arrives only later.

const TRIES = 6;
let returning = history.state && { ...history.state, tries: TRIES };

history.scrollRestoration = "manual";

/** Store the place in the current entry of the history. */
export function rememberPlace() {
  const link = document.activeElement.closest("main a[href]")?.href;
  history.replaceState({ top: scrollY, link }, "");
  returning = null;
}

/** Call it whenever more of the page has been drawn. */
export function restorePlace() {
  if (!returning) return;
  const link = [...document.querySelectorAll("main a[href]")].find((each) => each.href === returning.link);
  link?.focus(); // This also scrolls a table that has a scroll bar of its own.
  scrollTo(0, returning.top);
  const isBack = Math.abs(scrollY - returning.top) < 1 && (link || !returning.link);
  if (isBack || --returning.tries === 0) returning = null;
}

addEventListener("popstate", ({ isTrusted, state }) => {
  if (isTrusted) returning = state && { ...state, tries: TRIES };
});
addEventListener("beforeunload", rememberPlace);
for (const input of ["wheel", "pointerdown", "keydown"]) addEventListener(input, () => (returning = null));
