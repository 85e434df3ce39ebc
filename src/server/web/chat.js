// State and actions of the current conversation. The URL fragment holds its id, so a reload restores it.

let chat = null;
let activeController = null;  // the AbortController of the request in flight

function createChat(turns = []) {
  return {id: `${Date.now().toString(36)}-${Math.random().toString(36).slice(2, 8)}`, title: "", updated: 0, turns};
}

async function saveChat(record, turns = record.turns) {
  const [{text, attachments}] = record.turns;
  record.title = [...(text || attachments[0].name).slice(0, 400).replace(/\s+/g, " ")].slice(0, 80).join("");
  const fallbackId = createChat().id;
  await chatStore.put(record, [...turns], fallbackId);
  if (record.id === fallbackId && record === chat) history.replaceState(null, "", `#${fallbackId}`);
}

// Re-renders the log's articles, one per turn, from index `first` on.
function renderTurns(first) {
  for (const article of [...$("log").children].slice(first)) article.remove();
  $("log").append(...chat.turns.slice(first).map((turn) => renderArticle(turn, turn === chat.turns.at(-1))));
  $("welcome").hidden = chat.turns.length > 0;
  document.querySelector("main").scrollTop = $("log").scrollHeight;
}

function setActiveController(controller) {
  activeController = controller;
  if (document.activeElement === (activeController ? $("send") : $("stop"))) $("prompt").focus();
  $("send").hidden = Boolean(activeController);
  $("stop").hidden = !activeController;
}

function stopGeneration() {
  activeController?.abort();
  setActiveController(null);
}

async function streamResponse(assistantTurn, messages, signal, onChunk) {
  try {
    const response = await sendRequest("v1/chat/completions", {method: "POST", body: buildRequestBody(messages), signal});
    if ($("model").textContent === "Locked") loadModelInfo();
    for await (const chunk of readChunks(response)) {
      applyChunk(assistantTurn, chunk);
      onChunk();
    }
  } catch (error) {
    if (signal.aborted) assistantTurn.ending = "stopped";
    else assistantTurn.failure = error instanceof TypeError ? "The server cannot be reached." : error.message;
  }
}

// Appends an assistant turn and streams the response into it. Re-renders the turns from index `firstChanged` on.
async function generateResponse(firstChanged) {
  const targetChat = chat;
  const messages = buildMessages(targetChat.turns);
  const assistantTurn = createAssistantTurn();
  // The turn is stored as "stopped" until the stream ends, in case the page is closed first.
  saveChat(targetChat, [...targetChat.turns, {...createAssistantTurn(), ending: "stopped"}]);
  if (location.hash !== `#${targetChat.id}`) history.pushState(null, "", `#${targetChat.id}`);
  targetChat.turns.push(assistantTurn);
  renderTurns(firstChanged);
  const article = $("log").lastElementChild;
  article.ariaBusy = "true";

  const controller = new AbortController();
  setActiveController(controller);
  let frameId = 0;
  await streamResponse(assistantTurn, messages, controller.signal, () => {
    frameId ||= requestAnimationFrame(() => {
      frameId = 0;
      withAutoScroll(() => renderResponse(article, assistantTurn));
    });
  });
  cancelAnimationFrame(frameId);
  if (activeController === controller) setActiveController(null);
  if (targetChat.turns.includes(assistantTurn)) await saveChat(targetChat);
  withAutoScroll(() => renderTurn(article, assistantTurn, assistantTurn === targetChat.turns.at(-1)));
}

function sendMessage(text, attachments) {
  const previousIndex = Math.max(chat.turns.length - 1, 0);  // re-rendered to disable its tool result inputs
  chat.turns.push({role: "user", text, attachments});
  generateResponse(previousIndex);
}

function submitToolResults(assistantTurn, results) {
  assistantTurn.results = results;
  $("prompt").focus();
  generateResponse(chat.turns.indexOf(assistantTurn));
}

// Replaces `turn` and later turns with `newTurns`, then generates. Forks the conversation if that would drop user turns.
function regenerateFrom(turn, ...newTurns) {
  stopGeneration();
  const index = chat.turns.indexOf(turn);
  const dropsUserTurns = chat.turns.slice(index + 1).some(({role}) => role === "user");
  if (dropsUserTurns) chat = createChat(structuredClone(chat.turns));
  chat.turns.splice(index, Infinity, ...newTurns);
  $("prompt").focus();
  generateResponse(dropsUserTurns ? 0 : index);
}

function editTurn(turn, text) {
  if (turn.role === "user") return regenerateFrom(turn, {...turn, text});
  turn.text = text;
  renderResponse($("log").children[chat.turns.indexOf(turn)], turn);
  saveChat(chat);
}

function showChat(next) {
  stopGeneration();
  chat = next;
  renderTurns(0);
  $("prompt").focus();
}

function startChat() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  showChat(createChat());
}

async function loadChatFromUrl() {
  const id = location.hash.slice(1);
  const saved = id && await chatStore.get(id);
  if (id === location.hash.slice(1)) showChat(saved || createChat());
}
