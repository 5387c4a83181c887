// Numbers and times as the page shows them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const FEW_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const EXPONENT = new Intl.NumberFormat("en", { notation: "scientific", maximumSignificantDigits: 3 });

export function figure(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return EXPONENT.format(value).toLowerCase();
  return (size >= 100 ? WHOLE : FEW_DIGITS).format(value || 0);
}

export const range = (low, high) => `${figure(low)} to ${figure(high)}`;
export const signed = (value) => (value > 0 ? "+" : "") + figure(value);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;

/** An axis's labels, which must differ from each other however close they are. */
export function ticks(values) {
  const largest = Math.max(...values.map(Math.abs));
  const short = values.map(largest >= 1e4 && largest < 1e12 ? COMPACT.format : figure);
  return new Set(short).size === short.length ? short : values.map((it) => `${+it.toPrecision(7)}`);
}

export function duration(seconds) {
  if (seconds < 100) return `${figure(seconds)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 2e5 ? `${(seconds / 3600).toFixed(1)} h` : `${Math.round(seconds / 86400)} days`;
}

export function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  return seconds < 100 ? "just now" : `${duration(seconds)} ago`;
}
