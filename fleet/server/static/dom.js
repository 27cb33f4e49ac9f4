// Building pages. Strings only ever become text nodes and attributes, and the server's policy forbids parsing markup.

const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -~])?|[\x00-\x08\x0b-\x1f\x7f-\x9f]/g;
const HANDLERS = ["onclick", "onchange", "oninput", "onscroll", "onpointerenter", "onpointerleave"];

export const plain = (text) => String(text).replace(ESCAPES, "");

const present = (value) => value !== null && value !== undefined && value !== false;
const nodes = (children) =>
  children
    .flat(Infinity)
    .filter(present)
    .map((child) => (child instanceof Node ? child : new Text(plain(child))));

/** An element, as in h("td.number", { title }, child, ...). The attributes may be left out. */
export function h(kind, ...rest) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(rest[0]?.constructor === Object ? rest.shift() : {})) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (present(value)) set(element, name, value === true ? "" : value);
  }
  element.append(...nodes(rest));
  return element;
}

/** Fleet's messages put commands in backticks. */
export const withCode = (text) => text.split(/`([^`\n]+)`/).map((part, place) => (place % 2 ? h("code", part) : part));

/**
 * Make `parent` hold `children`, touching only what differs, so that focus, selection and scrolling survive.
 * A child with a `data-key`, such as a job's row, keeps its element when others come and go around it.
 */
export function render(parent, ...children) {
  const [wanted, focused] = [nodes(children), document.activeElement];
  const key = (node) => node?.dataset?.key;
  const keys = new Set(wanted.map(key));
  const keyed = new Map();
  for (const old of [...parent.children].filter(key)) {
    if (keys.has(key(old))) keyed.set(key(old), old);
    else old.remove();
  }
  wanted.forEach((fresh, place) => {
    const there = parent.childNodes[place] ?? null;
    const old = key(fresh) ? keyed.get(key(fresh)) : !key(there) && there;
    keyed.delete(key(fresh));
    if (old !== there || !old) parent.insertBefore(old || fresh, there);
    if (!old) return;
    if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Element) update(old, fresh);
    else if (old.data !== fresh.data) old.data = fresh.data;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true }); // It was moved.
}

function update(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) set(old, name, value);
  for (const name of HANDLERS) old[name] = fresh[name];
  if (old.type === "checkbox") old.checked = fresh.checked;
  const chosen = fresh.value;
  render(old, [...fresh.childNodes]);
  if (old instanceof HTMLSelectElement && old.value !== chosen) old.value = chosen;
}

function set(element, name, value) {
  if (name === "style")
    element.style.cssText = value; // The policy refuses the attribute itself.
  else element.setAttribute(name, value);
}
