// Renders Markdown as DOM elements. marked treats raw HTML as text. Its output is parsed in an inert document, from
// which only allowed elements are copied, so no script runs and nothing is fetched unless the user follows a link.

marked.use({breaks: true, tokenizer: {html() {}, tag() {}}});

const ALLOWED_TAGS = /^(p|br|hr|h[1-6]|blockquote|ul|li|em|strong|del|code|thead|tbody|tr)$/;

function createLink(url, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(url)) return createElement("span", {}, ...children);
  return createElement("a", {href: url, title: url, target: "_blank", rel: "noopener noreferrer"}, ...children);
}

function renderCodeBlock(block) {
  const code = block.textContent.replace(/\n$/, "");
  const language = block.firstElementChild.className.replace("language-", "");
  const copy = createElement("button", {onclick: () => copyText(code, copy)}, "Copy");
  return createElement("div", {className: "listing"},
    createElement("div", {className: "notes"}, createElement("span", {}, language), copy),
    createElement("pre", {tabIndex: 0}, code));
}

function sanitizeNode(node) {
  const tag = node.localName;
  const children = () => [...node.childNodes].map(sanitizeNode);
  switch (tag) {
    case "a": return createLink(node.getAttribute("href"), ...children());
    case "img": return createLink(node.getAttribute("src"), `Image: ${node.alt}`);
    case "input": return node.checked ? "☑" : "☐";
    case "ol": return createElement(tag, {start: node.start}, ...children());
    case "pre": return renderCodeBlock(node);
    case "table": return createElement("div", {className: "table", tabIndex: 0}, createElement(tag, {}, ...children()));
    case "th": case "td": return createElement(tag, {className: node.align}, ...children());
    default: return ALLOWED_TAGS.test(tag) ? createElement(tag, {}, ...children()) : node.textContent;
  }
}

function renderMarkdown(text) {
  try {
    return [...new DOMParser().parseFromString(marked.parse(text), "text/html").body.childNodes].map(sanitizeNode);
  } catch {  // nested too deeply for the stack
    return [createElement("div", {className: "text"}, text)];
  }
}
