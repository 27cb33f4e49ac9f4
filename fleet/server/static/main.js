import { comparePage } from "./compare.js";
import { h, render } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { queuePage, usagePage } from "./lists.js";
import { address, announce, call, flash, go, param, watch } from "./live.js";
import { modelsPage } from "./models.js";
import { nodesPage } from "./nodes.js";
import { empty } from "./parts.js";

const PAGES = new Map([
  ["", jobsPage],
  ["jobs", jobsPage],
  ["job", jobPage],
  ["compare", comparePage],
  ["queue", queuePage],
  ["nodes", nodesPage],
  ["usage", usagePage],
  ["models", modelsPage],
]);
const STOPPED = "the local fleet is not running, so this is its history; `fleet up` starts it";

const main = document.querySelector("main");
let shown;
let leaving;

function route() {
  const name = location.pathname.split("/").pop();
  const key = `${name} ${param("id")}`;
  if (key === shown) return; // The page itself follows the rest of its address.
  if (shown) main.focus({ preventScroll: true });
  shown = key;
  leaving?.abort();
  leaving = new AbortController();
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = PAGES.get(link.pathname.split("/").pop()) === PAGES.get(name) ? "page" : null;
  }
  main.replaceChildren();
  (PAGES.get(name) ?? noSuchPage)(main, leaving.signal);
}

function noSuchPage(root) {
  document.title = "No such page · Fleet";
  root.append(h("h1", "No such page"), empty(h("a", { href: "./" }, "Go to the jobs")));
}

addEventListener("popstate", route);

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]:not([download])");
  if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(link.href);
});

document.querySelector("#open").onkeydown = async ({ key, target }) => {
  const text = target.value.trim();
  if (key !== "Enter" || !text) return;
  target.value = "";
  const { id } = await call("find", { text }).catch(() => ({ id: text })); // The job's page then says what is wrong.
  go(id === null ? address("./", { search: text }) : address("job", { id }));
};

document.querySelector("#sign-out").onclick = async () => {
  const response = await fetch("logout", { method: "POST", headers: { "X-Fleet-UI": "1" } }).catch(() => null);
  if (response?.ok || response?.status === 401) location.reload();
  else flash("could not sign out, so you are still signed in; try again");
};

route();
watch(
  new AbortController().signal,
  () => call("me"),
  ({ user, role }) => {
    render(document.querySelector("#me"), user && [h("strong", user), " ", h("span.muted", role)]);
    return 30000;
  },
);
watch(
  new AbortController().signal,
  () => call("fleet"),
  (fleet) => {
    announce("problems", fleet.problems);
    announce("stopped", fleet.stopped ? [STOPPED] : [], "idle");
    return 3000;
  },
);
