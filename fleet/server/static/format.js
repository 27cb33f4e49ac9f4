/** About four digits, or more where four would make 0.99995 look like a whole number. */
export function number(value) {
  if (typeof value !== "number") return value ?? "–";
  if (Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e9) return value.toExponential(3).replace(/\.?0+e/, "e");
  if (size >= 1e4) return String(Math.round(value));
  const rounded = [4, 5, 6, 7, 8, 9, 10].map((digits) => Number(value.toPrecision(digits)));
  return String(rounded.find((each) => !Number.isInteger(each) || size >= 100) ?? rounded[0]);
}

/** Every digit. */
export const exact = (value) => String(value ?? "–");

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return "–";
  if (seconds < 0.9995) return `${Number((1000 * Math.max(0, seconds)).toPrecision(3))} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const whole = (unit, most = Infinity) => Math.floor(seconds / unit) % most;
  if (seconds < 60) return `${whole(1)} s`;
  if (seconds < 3600) return `${whole(60)} min ${whole(1, 60)} s`;
  return seconds < 86400 ? `${whole(3600)} h ${whole(60, 60)} min` : `${whole(86400)} d ${whole(3600, 24)} h`;
}

export const lasted = (start, end) => duration((end ?? Date.now() / 1000) - start);

export function size(bytes) {
  if (bytes === null || bytes === undefined) return "–";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(power ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
export const count = (amount, noun) => `${amount.toLocaleString()} ${noun}${amount === 1 ? "" : "s"}`;
export const commit = (text) => text?.replace(/^([0-9a-f]{10})[0-9a-f]+/, "$1") ?? "–";
export const workers = (job) => (job.min_workers ? `${job.min_workers}–${job.workers}` : job.workers);

const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

/** In the browser's zone, with the date unless it is today's. */
export function clock(moment) {
  const day = DAY.format(1000 * moment);
  return `${day === DAY.format() ? "" : `${day} `}${TIME.format(1000 * moment)}`;
}
