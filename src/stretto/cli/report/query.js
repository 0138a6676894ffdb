// Sorts and filters the runs by the values in `columns`. A run that has no value in a column has null there.

const CONDITION = /("[^"]*"|[^\s<>=!"]+)\s*(<=|>=|!=|==?|<|>)\s*("[^"]*"|\S*)|("[^"]*"|\S+)/g;
const COMPARISONS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const collator = new Intl.Collator("en", { numeric: true });
const varying = [...columns.keys()].filter((name) => new Set(columns.get(name)).size > 1);

const toNumber = (value) => (String(value).trim() === "" ? NaN : Number(value ?? NaN));
const lower = (value) => String(value).toLowerCase();
const unquote = (text) => text.replace(/^"(.*)"$/s, "$1");

// Numbers come first, by value, and then text.
function compareValues(a, b) {
  const [x, y] = [toNumber(a), toNumber(b)];
  if (!isNaN(x) && !isNaN(y)) return x - y || 0;
  return isNaN(x) - isNaN(y) || collator.compare(a, b);
}

function sortRuns(name, reversed) {
  const values = columns.get(name) ?? allRuns;
  const missing = (run) => values[run] === null;
  return [...allRuns].sort((a, b) => missing(a) - missing(b) || (reversed ? -1 : 1) * compareValues(values[a], values[b]));
}

// The end of a name is enough, such as `lr` for `optimizers.0.groups.0.lr`, if it can have only one meaning.
function findColumn(name) {
  const exact = [...columns.keys()].filter((full) => lower(full) === lower(name));
  const ends = (full) => [".", " "].some((separator) => lower(full).endsWith(separator + lower(name)));
  const found = [exact, varying.filter(ends), [...columns.keys()].filter(ends)].find((names) => names.length);
  if (!found) throw new SyntaxError(`No setting or column is called "${name}". "Sort by" lists those that differ.`);
  if (new Set(found.map((full) => JSON.stringify(columns.get(full)))).size > 1) {
    throw new SyntaxError(`"${name}" has several meanings. Write one of ${found.map((full) => `"${full}"`).join(", ")}.`);
  }
  return columns.get(found[0]);
}

function parseCondition([, name, operator, operand, word]) {
  if (word) return (run) => lower(data.runs[run].name).includes(lower(unquote(word)));
  const values = findColumn(unquote(name));
  const text = operand.replace(/,$/, "");
  if (!text) return () => true; // It is still being typed.
  if (operator in COMPARISONS) {
    if (isNaN(toNumber(text))) throw new SyntaxError(`${name}${operator} needs a number, not "${text}".`);
    return (run) => COMPARISONS[operator](toNumber(values[run]), toNumber(text));
  }
  const wanted = text.startsWith('"') ? [unquote(text)] : text.split("|");
  const equals = (value, other) => value !== null && (toNumber(value) === toNumber(other) || lower(value) === lower(other));
  return (run) => wanted.some((other) => equals(values[run], other)) !== (operator === "!=");
}

// Gives the runs that meet every condition, and a message for each condition that had to be left out.
function filterRuns(runs, filter) {
  const mistakes = [];
  for (const match of filter.replace(/[“”]/g, '"').matchAll(CONDITION)) {
    try {
      runs = runs.filter(parseCondition(match));
    } catch (error) {
      if (!(error instanceof SyntaxError)) throw error;
      mistakes.push(`${match[0]} is ignored. ${error.message}`);
    }
  }
  return { listed: runs, mistakes };
}
