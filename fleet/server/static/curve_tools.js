// The controls above charts. The address holds their values.

import { h, render } from "./dom.js";
import { go, here, onMove, param } from "./live.js";
import { chooser } from "./parts.js";

const WEIGHTS = ["0.6", "0.9", "0.99"];

export const styleChoosers = () => [
  chooser("Scale", "scale", [
    ["", "linear"],
    ["log", "log"],
  ]),
  chooser("Smoothing", "smooth", [["", "none"], ...WEIGHTS.map((weight) => [weight, weight])]),
];

/** What those choosers ask of a drawing. */
export const style = () => ({
  log: param("scale") === "log",
  smoothing: WEIGHTS.includes(param("smooth")) ? Number(param("smooth")) : 0,
});

export function curveTools(signal) {
  const oninput = ({ target }) => go(here({ metric: target.value || null }), { replace: true });
  const filter = h("input", { type: "search", placeholder: "Filter metrics", "aria-label": "Filter metrics", oninput });
  const choices = h("div.tools");
  const axes = [
    ["", "steps"],
    ["time", "time"],
  ];
  const draw = () => {
    filter.value = param("metric") ?? "";
    render(choices, chooser("Against", "x", axes), styleChoosers());
  };
  draw();
  onMove(signal, draw);
  return h("div.tools", { hidden: true }, filter, choices);
}
