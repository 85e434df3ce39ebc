// DOM helpers. All content is created with these functions or textContent, so text is never parsed as HTML.

const $ = (id) => document.getElementById(id);

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function cloneTemplate(id) {
  return $(id).content.firstElementChild.cloneNode(true);
}

function showError(message) {
  $("notice").textContent = message;
}

// Calls `update` and scrolls to the bottom, unless the user has scrolled up.
function withAutoScroll(update) {
  const main = document.querySelector("main");
  const isAtBottom = main.scrollHeight - main.scrollTop - main.clientHeight < 40;
  update();
  if (isAtBottom) main.scrollTop = main.scrollHeight;
}

// A phone has no Shift+Enter, so there Enter starts a new line.
function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

async function copyText(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {  // navigator.clipboard requires a secure context
    const textArea = document.body.appendChild(createElement("textarea", {value: text, readOnly: true}));
    textArea.select();
    document.execCommand("copy");
    textArea.remove();
    button.focus();
  }
  button.textContent = "Copied";
  setTimeout(() => button.textContent = "Copy", 1500);
}
