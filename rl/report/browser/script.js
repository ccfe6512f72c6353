// The episode browser. views.py writes its data. Stored text enters the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const { runs, sources, texts, episodes } = JSON.parse(byId("data").textContent);
const form = byId("filters"), fields = form.elements;
const PAGE_ROWS = 50, PART = "reward/", SAMPLED = ["thinking", "reply", "call"];
const opened = new Map(); // What the reader has folded or unfolded stays so for the next episode.
let found = [], chosen, page = 0, sought = null;

for (const episode of episodes) {
  episode.source = sources[episode.source];
  episode.kind = "set" in episode ? `evaluation: ${texts[episode.set]}` : episode.source.kind;
  episode.turns = episode.turns.map(([at, reward, tokens, cut, blocks]) => (
    { at, reward, tokens, cut, blocks: blocks.map(([kind, heading, text]) => ({ kind, heading, text })) }
  ));
  episode.numbers = new Map(episode.info.map(([name, value]) => [texts[name], value]));
  episode.ends = episode.parents ? [...episode.parents.keys()].filter((at) => !episode.parents.includes(at)) : [];
}

const OUTCOMES = new Map([
  ["cut", (one) => one.cut],
  ["failed", (one) => "failure" in one],
  ["neither cut nor failed", (one) => !one.cut && !("failure" in one)],
  ["called a tool", (one) => one.calls > 0],
  ["called no tool", (one) => one.calls === 0],
  ["malformed call", (one) => one.mistaken],
  ["branched", (one) => one.ends.length > 1],
  ["trained on", (one) => one.trained],
  ["not trained on", (one) => "group" in one && !one.trained],
  ...distinct(episodes.map((one) => one.stop)).map((stop) => [`stop: ${texts[stop]}`, (one) => one.stop === stop]),
]);

function distinct(values) {
  return [...new Set(values)];
}

/** `look` is a tag and its classes, as in CSS. Children that are strings become text. */
function make(look, ...children) {
  const [tag, ...classes] = look.split("."), element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

function figure(value) {
  return value == null ? "none" : String(Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(4)));
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** A stored text, with what is sought marked. */
function sample(text) {
  const pieces = sought ? texts[text].split(sought) : [texts[text]];
  return make("samp", pieces.map((piece, n) => (n % 2 ? make("mark", piece) : piece)));
}

function rewardOf(episode) {
  return (fields.part.value ? episode.numbers.get(fields.part.value) : episode.reward) ?? null;
}

function textsOf(episode) {
  const blocks = episode.turns.flatMap((turn) => turn.blocks);
  const sampled = blocks.filter((block) => SAMPLED.includes(block.kind));
  const own = sampled.flatMap((block) => (block.kind === "call" ? [block.heading, block.text] : [block.text]));
  if (fields.scope.value) return own;
  const values = [...episode.task, ...episode.labels].map(([, value]) => value);
  return [...own, ...blocks.map((block) => block.text), ...values, episode.system, episode.failure];
}

function isWithin(value, low, high) {
  if (low.value === "" && high.value === "") return true;
  return value !== null && !(value < low.valueAsNumber) && !(value > high.valueAsNumber);
}

function filter() {
  const { run, kind, first, last, least, most, outcome, text, order } = fields;
  sought = text.value ? new RegExp(`(${text.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
  const holds = sought && texts.map((one) => sought.test(one));
  found = episodes.filter((one) => (
    (!run.value || one.source.run === Number(run.value)) && ["", one.kind, one.source.kind].includes(kind.value)
    && isWithin(one.source.step, first, last) && isWithin(rewardOf(one), least, most)
    && (!outcome.value || OUTCOMES.get(outcome.value)(one)) && (!sought || textsOf(one).some((at) => holds[at]))
  ));
  const newest = (a, b) => b.source.step - a.source.step;
  // An episode with no reward comes last, either way.
  const byReward = (sign) => (a, b) => (rewardOf(a) === null) - (rewardOf(b) === null) || sign * (rewardOf(a) - rewardOf(b));
  const best = byReward(-1), oldest = (a, b) => newest(b, a);
  const [major, minor] = { newest: [newest, best], oldest: [oldest, best], best: [best, newest], worst: [byReward(1), newest] }[order.value];
  found.sort((a, b) => major(a, b) || minor(a, b) || a.line - b.line);
  choose(found[0]);
}

function tags(episode) {
  const names = ["cut", "failed", "malformed call", "branched"].filter((name) => OUTCOMES.get(name)(episode));
  return names.map((name) => [make("span.tag", name), " "]);
}

function row(episode) {
  const { step, run } = episode.source, last = episode.turns.at(-1);
  const said = last?.blocks.findLast((block) => SAMPLED.includes(block.kind))?.text ?? episode.failure;
  const facts = [runs.length > 1 && runs[run], counted(episode.length, "turn"), episode.calls && counted(episode.calls, "call")];
  const element = make(
    "tr",
    make("td", String(step), make("small", episode.kind.replace("evaluation", "eval"))),
    make("td", figure(rewardOf(episode))),
    make("td", make("samp", texts[said]?.slice(0, 200)), make("small", tags(episode), facts.filter(Boolean).join(" · "))),
  );
  element.tabIndex = episode === chosen || !found.includes(chosen) ? 0 : -1;
  element.ariaCurrent = episode === chosen;
  element.onclick = () => choose(episode, true);
  element.onkeydown = (event) => {
    const move = { ArrowUp: -1, ArrowDown: 1, Enter: 0 }[event.key];
    if (move === undefined) return;
    event.preventDefault();
    choose(found[found.indexOf(episode) + move] ?? episode, true);
  };
  return element;
}

/** Opens an episode, and turns the list to its page. A group's other episodes may not be in the list. */
function choose(episode, hasFocus = false) {
  chosen = episode;
  if (!episode || found.includes(episode)) page = Math.floor(Math.max(found.indexOf(episode), 0) / PAGE_ROWS);
  const start = page * PAGE_ROWS, shown = found.slice(start, start + PAGE_ROWS);
  const range = found.length > PAGE_ROWS ? `. Showing ${start + 1} to ${start + shown.length}` : "";
  byId("count").textContent = `${found.length.toLocaleString("en")} of ${counted(episodes.length, "episode")}${range}`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = start + PAGE_ROWS >= found.length;
  byId("rows").replaceChildren(...shown.map(row));
  if (hasFocus) byId("rows").children[shown.indexOf(episode)].focus();
  else if (episode === shown[0]) byId("rows").closest("div").scrollTop = 0;
  byId("episode").replaceChildren(episode ? details(episode) : make("p", "No episode on this page passes these filters."));
  byId("episode").scrollTop = 0;
}

function folded(title, content, isOpen) {
  const summary = make("summary", title), element = make("details", summary, content);
  summary.onclick = () => { opened.set(title, !element.open); };
  element.open = opened.get(title) ?? isOpen;
  return element;
}

function table(pairs) {
  return make("table", pairs.map(([name, value]) => make("tr", Object.assign(make("th", name), { scope: "row" }), make("td", value))));
}

function details(episode) {
  const { source } = episode, numbers = [...episode.numbers].map(([name, value]) => [name, figure(value)]);
  const facts = [
    runs.length > 1 && runs[source.run], "set" in episode && `set: ${texts[episode.set]}`, `stop: ${texts[episode.stop]}`, counted(episode.length, "turn"),
    "tokens" in episode && counted(episode.tokens, "token"), `seed ${texts[episode.seed]}`,
    "group" in episode && (episode.trained ? "trained on" : "not trained on"), episode.picked && "stored for its group's high reward",
  ];
  const parts = numbers.filter(([name]) => name.startsWith(PART)).map(([name, value]) => [name.slice(PART.length), value]);
  if ("penalty" in episode) parts.push(["overlong penalty, in the advantage only", figure(episode.penalty)]);
  const others = [...numbers.filter(([name]) => !name.startsWith(PART)), ...episode.labels.map(([name, label]) => [texts[name], sample(label)])];
  return make(
    "div",
    make("h3", `Reward ${figure(episode.reward)}, in ${source.title} `, tags(episode)),
    make("p.aside", facts.filter(Boolean).join(" · ")),
    make("p.aside", `${source.file}, line ${episode.line} of ${source.stored}`),
    "failure" in episode && make("div.note", "The environment failed:", sample(episode.failure)),
    siblings(episode),
    parts.length && folded("Parts of the reward", table(parts), true),
    episode.task.length && folded("Task", table(episode.task.map(([name, value]) => [texts[name], sample(value)])), true),
    others.length && folded("Info", table(others), others.length <= 4),
    "system" in episode && folded("System prompt", sample(episode.system), texts[episode.system].length <= 400),
    conversation(episode),
  );
}

/** The episodes that it was compared with. */
function siblings(episode) {
  const group = episodes.filter((one) => "group" in one && one.source === episode.source && one.group === episode.group);
  const buttons = group.sort((a, b) => a.line - b.line).map((one) => (
    Object.assign(make("button", figure(one.reward)), { ariaCurrent: one === episode, onclick: () => choose(one) })
  ));
  return group.length > 1 && [make("h4", `Rewards in group ${episode.group} `, make("small", "those on this page")), make("div.siblings", buttons)];
}

function conversation(episode) {
  const turns = make("div.turns"), branch = make("select", new Option("all turns, as they were played", ""));
  episode.ends.forEach((end, n) => branch.add(new Option(`branch ${n + 1}, which ends at turn ${end + 1}`, end)));
  branch.ariaLabel = "Branch";
  branch.onchange = () => {
    const line = [];
    for (let at = branch.value ? Number(branch.value) : null; at !== null; at = episode.parents[at]) line.unshift(at);
    turns.replaceChildren(make("div", turnsOf(episode, branch.value ? line : [...Array(episode.length).keys()])));
  };
  branch.onchange();
  return [episode.ends.length > 1 && make("h4", `${episode.ends.length} branches `, branch), turns];
}

function turnsOf(episode, places) {
  const held = new Map(episode.turns.map((turn) => [turn.at, turn]));
  return places.map((at, n) => {
    const turn = held.get(at), parent = episode.parents?.[at];
    if (!turn) {
      const last = places.findLast((place) => !held.has(place));
      return (n === 0 || held.has(places[n - 1])) && make("p.skipped", `turns ${at + 1} to ${last + 1} are left out`);
    }
    const isFork = n > 0 && parent !== undefined && parent !== places[n - 1];
    const facts = [turn.tokens !== null && counted(turn.tokens, "token"), `reward ${figure(turn.reward)}`];
    return [
      isFork && make("p.fork", parent === null ? "a new prompt" : `goes on from turn ${parent + 1}`),
      make("h4", `Turn ${at + 1} `, make("small", facts.filter(Boolean).join(" · "), " ", turn.cut && make("span.tag", "cut at the token limit"))),
      turn.blocks.map((block) => make(`div.block.${block.kind}`, make("small", texts[block.heading]), sample(block.text))),
    ];
  });
}

runs.forEach((name, index) => fields.run.add(new Option(name, index)));
for (const kind of distinct(episodes.flatMap((one) => [one.source.kind, one.kind])).sort()) fields.kind.add(new Option(kind, kind));
for (const [name, test] of OUTCOMES) if (episodes.some(test)) fields.outcome.add(new Option(name, name));
for (const name of distinct(episodes.flatMap((one) => [...one.numbers.keys()]))) {
  if (name.startsWith(PART)) fields.part.add(new Option(name.slice(PART.length), name));
}
fields.part.hidden = fields.part.length === 1;
const steps = sources.map((one) => one.step).sort((a, b) => a - b);
[fields.first.placeholder, fields.last.placeholder] = [steps[0], steps.at(-1)];
form.oninput = filter;
form.onreset = () => { setTimeout(filter); }; // The fields are cleared only after this event.
form.onsubmit = (event) => event.preventDefault();
byId("previous").onclick = () => choose(found[(page - 1) * PAGE_ROWS]);
byId("next").onclick = () => choose(found[(page + 1) * PAGE_ROWS]);
filter();
