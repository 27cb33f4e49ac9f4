import { jobPage } from "./job.js";
import { jobsPage, nodesPage, queuePage } from "./lists.js";
import { address, announce, call, go, param, watch } from "./live.js";

const PAGES = { "": jobsPage, queue: queuePage, nodes: nodesPage, job: jobPage };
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
    link.ariaCurrent = link.pathname === location.pathname ? "page" : null;
  }
  main.replaceChildren();
  PAGES[name](main, leaving.signal);
}

addEventListener("popstate", route);

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]:not([download])");
  if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(link.href);
});

document.querySelector("#open").onkeydown = ({ key, target }) => {
  if (key !== "Enter" || !target.value.trim()) return;
  go(address("job", { id: target.value.trim() }));
  target.value = "";
};

route();
watch(
  new AbortController().signal,
  () => call("fleet"),
  (fleet) => {
    announce("problems", fleet.problems);
    announce("stopped", fleet.stopped ? [STOPPED] : [], "idle");
    return 3000;
  },
);
