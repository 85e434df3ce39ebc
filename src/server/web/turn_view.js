// Renders a turn as an <article> in the log. The actions of its buttons are in chat.js.

function formatStats({timings, ending}) {
  const parts = [];
  if (timings?.predicted_n) {
    const cached = timings.cache_n ?? 0;
    parts.push(`${timings.predicted_n} ${timings.predicted_n === 1 ? "token" : "tokens"}`,
               `${timings.predicted_per_second?.toFixed(1)} tokens/s`,
               `${cached} of ${cached + timings.prompt_n} cached`);
  }
  if (ending === "length") parts.push("cut off at the token limit");
  if (ending === "stopped") parts.push("stopped");
  return parts.join(" · ");
}

// Renders the elements that change while a response streams.
function renderResponse(article, turn) {
  article.querySelector("details").hidden = !turn.reasoning;
  article.querySelector(".reasoning").textContent = turn.reasoning;
  article.querySelector(".answer").replaceChildren(...renderMarkdown(turn.text));
  article.querySelector(".speed").textContent = formatStats(turn);
}

// The page executes no tools: the user enters the result of each call.
function renderToolCalls(form, turn, needsToolResults) {
  form.replaceChildren(...turn.calls.map(({function: {name, arguments: values}}, index) =>
    createElement("div", {className: "call"},
      createElement("small", {}, "Tool call"), createElement("b", {}, name), createElement("pre", {}, values),
      createElement("input", {
        placeholder: "Result", ariaLabel: `Result of ${name}`, value: turn.results[index] ?? "",
        disabled: !needsToolResults,
      }))));
  if (!needsToolResults || !turn.calls.length) return;
  const label = turn.calls.length > 1 ? "Send the results" : "Send the result";
  form.append(createElement("button", {className: "primary"}, label));
  form.onsubmit = (event) => {
    event.preventDefault();
    submitToolResults(turn, [...form.querySelectorAll("input")].map(({value}) => value));
  };
}

function openEditor(article, turn) {
  const form = cloneTemplate("editor");
  const textArea = Object.assign(form.querySelector("textarea"), {value: turn.text, onkeydown: submitOnEnter});
  const close = () => {
    form.remove();
    article.querySelector(".edit").focus();
  };
  form.querySelector(".primary").textContent = turn.role === "user" ? "Send" : "Save";
  form.querySelector(".cancel").onclick = close;
  form.onkeydown = (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();  // otherwise Escape would also stop the generation
    close();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (!textArea.value.trim() && !turn.attachments?.length) return;
    close();
    editTurn(turn, textArea.value.trim());
  };
  article.append(form);
  textArea.style.height = `min(${textArea.scrollHeight + 26}px, 60dvh)`;
  textArea.focus();
}

function renderTurn(article, turn, isLast) {
  const findElement = (selector) => article.querySelector(selector);
  const copy = findElement(":scope > .notes .copy");
  copy.hidden = !turn.text;
  copy.onclick = () => copyText(turn.text, copy);
  findElement(".edit").onclick = () => openEditor(article, turn);
  if (turn.role === "user") {
    findElement(".attachments").replaceChildren(...turn.attachments.map(renderAttachment));
    findElement(".said").textContent = turn.text;
    return;
  }
  renderResponse(article, turn);
  renderToolCalls(findElement(".calls"), turn, isLast && !turn.results.length);
  findElement(".error").textContent = turn.failure;
  findElement(".edit").hidden = !turn.text;
  findElement(".again").onclick = () => regenerateFrom(turn);
  article.ariaBusy = "false";
}

function renderArticle(turn, isLast) {
  const article = cloneTemplate(turn.role === "user" ? "question" : "reply");
  renderTurn(article, turn, isLast);
  return article;
}
