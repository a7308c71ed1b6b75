// The episode browser. Text reaches the page only as text nodes, never as markup.
const runs = JSON.parse(document.getElementById("episodes").textContent);
const [filters, list, detail, count] = ["filters", "list", "detail", "count"].map((id) => document.getElementById(id));
const items = runs.flatMap((run, index) =>
  run.items.map((plays) => {
    const last = plays.at(-1), paired = plays.length > 1;
    const phase = plays.map((play) => play.phase).join(" and ");
    const change = !paired ? null : ["lost", "the same", "gained"][1 + (last.outcome === "solved") - (plays[0].outcome === "solved")];
    return { ...last, plays, paired, phase, change, index, run: run.name };
  }),
);
items.sort((a, b) => b.paired - a.paired || a.index - b.index || a.step - b.step || a.number - b.number);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

const outcome = (play) => make("span", play.outcome, play.outcome.replaceAll("_", " "));
const reward = (play) => (play.reward === null ? "" : `, reward ${+play.reward.toPrecision(3)}`);

function show(item) {
  list.querySelector("[aria-current]")?.removeAttribute("aria-current");
  item.button.setAttribute("aria-current", "true");
  list.scrollTop += Math.max(item.button.getBoundingClientRect().bottom - list.getBoundingClientRect().bottom, 0);
  const message = ([role, text, note]) => make("pre", role, text, note ? make("small", "", note) : "");
  const title = (play) => make("h3", "", `${play.phase} ${play.number}: `, outcome(play), reward(play));
  detail.replaceChildren(...item.plays.map((play) => make("article", "card", title(play), ...play.messages.map(message))));
}

const selects = ["run", "phase", "change", "outcome", "level", "kind", "step"].flatMap((key) => {
  const values = [...new Set(items.map((item) => item[key]))].filter((value) => value !== null).map(String);
  values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const select = make("select", "", new Option(`any ${key}`, ""), ...values.map((value) => new Option(value, value)));
  return values.length > 1 ? [Object.assign(select, { name: key, ariaLabel: key })] : [];
});
const search = Object.assign(make("input", ""), { type: "search", placeholder: "text", ariaLabel: "text" });
filters.append(...selects, search);

for (const item of items) {
  const about = [runs.length > 1 && item.run, `level ${item.level}`, item.kind, !item.paired && `step ${item.step}`];
  const outcomes = item.paired ? [outcome(item.plays[0]), " → ", outcome(item)] : [outcome(item)];
  const name = item.paired ? `task ${item.place + 1}` : `${item.phase} ${item.number}`;
  item.button = make("button", "", `${name}: `, ...outcomes, make("small", "", about.filter(Boolean).join(", ")));
  item.button.onclick = () => show(item);
}

function filter() {
  const text = search.value.toLowerCase();
  const says = (play) => play.messages.some((message) => message[1].toLowerCase().includes(text));
  const suits = (item) => selects.every(({ name, value }) => !value || String(item[name]) === value);
  const found = items.filter((item) => suits(item) && (!text || item.plays.some(says)));
  const [shown, stored] = [items.flatMap((item) => item.plays).length, runs.reduce((sum, run) => sum + run.total, 0)];
  count.textContent = `${found.length} listed` + (shown < stored ? `, from a sample of ${shown} of ${stored}` : "");
  list.replaceChildren(...found.map((item) => item.button));
  if (found.length) show(found.find((item) => item.change === "gained") ?? found[0]);
  else detail.replaceChildren();
}

filters.oninput = filter;
for (const button of document.querySelectorAll("[data-episode]")) {
  const { run, episode } = button.dataset;
  const item = items.find((each) => each.index === +run && each.phase === "reward" && each.number === +episode);
  button.disabled = !item;
  button.onclick = () => {
    show(item);
    detail.scrollIntoView({ block: "nearest" });
  };
}
filter();
