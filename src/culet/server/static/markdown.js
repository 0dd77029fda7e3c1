// The Markdown that chat models write, built from elements and text nodes. No text is ever parsed as HTML.

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ *([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// Spans are bounded, so that a line of marks that never close takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|#>!])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<href>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,99}\)){1,999})\)/,
    /(?:\*\*|(?<![\p{L}\d])__)(?<strong>\S.{0,999}?)(?<!\s)(?:\*\*(?!\*)|__(?![\p{L}\d]))/,
    /(?<![\p{L}\d*_])(?<mark>[*_])(?<em>[^\s*_].{0,499}?)(?<![\s*])\k<mark>(?![\p{L}\d*])/,
    /~~(?<del>\S.{0,499}?)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gu",
);

export function element(tag, ...children) {
  const node = document.createElement(tag);
  for (const child of children.flat()) node.append(child);
  return node;
}

// Blocks that have not changed are left in place, so that a selection survives while a reply grows.
export function renderMarkdown(parent, text) {
  const fresh = blocks(text.split(/\r?\n/), 0);
  const shown = [...parent.children];
  const firstChanged = shown.findIndex((node, index) => !node.isEqualNode(fresh[index] ?? null));
  const numKept = firstChanged < 0 ? shown.length : firstChanged;
  for (const node of shown.slice(numKept)) node.remove();
  for (const node of fresh.slice(numKept)) parent.append(node);
}

// Each function below takes its block's lines off the front of `lines`.
function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", lines.join("\n"))];
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push((readerOf(lines[0], lines[1]) ?? paragraph)(lines, depth));
    else lines.shift();
  }
  return nodes;
}

function readerOf(line, next = "") {
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  return line.includes("|") && TABLE_RULE.test(next) ? table : null;
}

function takeWhile(lines, belongs) {
  const end = lines.findIndex((line, index) => !belongs(line, lines[index + 1]));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function paragraph(lines) {
  return element("p", spans(takeWhile(lines, (line, next) => line.trim() && !readerOf(line, next)).join("\n")));
}

function code(lines) {
  const [, indent, fence, language] = lines.shift().match(FENCE);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const body = takeWhile(lines, (line) => !closes(line)).map((line) => unindent(line, indent.length));
  lines.shift();
  const node = element("pre", element("code", body.join("\n")));
  node.dataset.language = language.trim();
  return node;
}

function heading(lines) {
  const [, marks, text] = lines.shift().match(HEADING);
  return element(`h${marks.length}`, spans(text));
}

function rule(lines) {
  lines.shift();
  return element("hr");
}

function quote(lines, depth) {
  const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", blocks(quoted, depth + 1));
}

function list(lines, depth) {
  const [, indent, start] = lines[0].match(ITEM);
  const node = element(start ? "ol" : "ul");
  if (start) node.start = Number(start);
  const isWithin = (line) => !line.trim() || line.search(/\S/) > indent.length + 1;
  for (let item; (item = lines[0]?.match(ITEM)) && !item[2] === !start && !RULE.test(lines[0]); ) {
    const width = item[0].length;
    const body = [lines.shift().slice(width), ...takeWhile(lines, isWithin).map((line) => unindent(line, width))];
    node.append(element("li", blocks(body, depth + 1)));
  }
  return node;
}

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
  const [titles, rules] = lines.splice(0, 2).map(cells);
  const row = (tag, texts) => {
    const nodes = texts.map((text) => element(tag, spans(text)));
    nodes.forEach((node, index) => {
      if (rules[index]?.endsWith(":")) node.className = rules[index].startsWith(":") ? "centre" : "right";
    });
    return element("tr", nodes);
  };
  const rows = takeWhile(lines, (line) => line.includes("|")).map((line) => row("td", cells(line)));
  return element("table", element("thead", row("th", titles)), element("tbody", rows));
}

function unindent(line, width) {
  return line.slice(Math.min(width, line.search(/[^ ]|$/)));
}

function spans(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match.groups, depth + 1));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)].filter(Boolean);
}

function span(found, depth) {
  if (found.escaped) return found.escaped;
  if (found.code) return element("code", found.code);
  if (found.href) {
    // An image becomes a link too: loading one would tell its host what the model had put in the address.
    const link = { href: found.href, title: found.href, target: "_blank", rel: "noopener noreferrer" };
    return Object.assign(element("a", spans(found.label, depth)), link);
  }
  const tag = ["strong", "em", "del"].find((name) => found[name]);
  return element(tag, spans(found[tag], depth));
}
