// The stored format of a conversation's turns, and its conversion to chat completion messages.
//
//   {role: "user", text, attachments: [{name, url} for an image, or {name, text}]}
//   {role: "assistant", text, reasoning, calls, results, timings, ending, failure}
//
// `calls` and `timings` are as the server sent them; `results` has a text for each call once the user has entered them.

function createAssistantTurn() {
  return {role: "assistant", text: "", reasoning: "", calls: [], results: [], timings: null, ending: null, failure: ""};
}

function applyChunk(turn, chunk) {
  const {delta = {}, finish_reason: ending} = chunk.choices?.[0] ?? {};
  turn.text += delta.content ?? "";
  turn.reasoning += delta.reasoning_content ?? "";
  for (const part of delta.tool_calls ?? []) {
    const call = turn.calls[part.index] ??= {id: part.id, type: "function", function: {name: "", arguments: ""}};
    call.function.name += part.function?.name ?? "";
    call.function.arguments += part.function?.arguments ?? "";
  }
  turn.ending = ending ?? turn.ending;
  turn.timings = chunk.timings ?? turn.timings;
}

function isEmptyTurn(turn) {
  return !turn.text && !turn.calls.length;
}

// Wraps the file in a code fence that is longer than any backtick run in its text.
function formatFileAttachment({name, text}) {
  const longest = (text.match(/`{3,}/g) ?? []).reduce((maxLength, run) => Math.max(maxLength, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text}\n${fence}`;
}

function buildUserMessage({text, attachments}) {
  const imageParts = attachments.filter(({url}) => url).map(({url}) => ({type: "image_url", image_url: {url}}));
  const fullText = [...attachments.filter(({url}) => !url).map(formatFileAttachment), text].filter(Boolean).join("\n\n");
  return {role: "user", content: imageParts.length ? [...imageParts, {type: "text", text: fullText}] : fullText};
}

function buildAssistantMessages({text, reasoning, calls, results}) {
  return [
    {role: "assistant", content: text, reasoning_content: reasoning, ...(calls.length && {tool_calls: calls})},
    ...results.map((content, index) => ({role: "tool", tool_call_id: calls[index].id, content})),
  ];
}

function buildMessages(turns) {
  return turns.flatMap((turn, index) => {
    if (turn.role === "assistant") return isEmptyTurn(turn) ? [] : buildAssistantMessages(turn);
    // Omits a user turn whose request failed without output, because it could make later requests fail too.
    const nextTurn = turns[index + 1];
    return nextTurn?.failure && isEmptyTurn(nextTurn) ? [] : [buildUserMessage(turn)];
  });
}
