// The list of stored conversations: opening, exporting and deleting them.

const EXPORT_VERSION = 1;

function exportChat({title, updated, turns}) {
  const content = {version: EXPORT_VERSION, title, updated: new Date(updated), messages: buildMessages(turns)};
  const href = URL.createObjectURL(new Blob([JSON.stringify(content, null, 2)], {type: "application/json"}));
  const fileName = `${title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "Conversation"}.json`;
  createElement("a", {href, download: fileName}).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function deleteChat({id, title}) {
  if (!confirm(`Delete “${title}”?`)) return;
  if (id === chat.id) {
    chat.turns.length = 0;  // so that a response in flight does not save the conversation again
    startChat();
  }
  await chatStore.delete(id);
  await renderChatList();
  $("chats").querySelector("button").focus();
}

function renderChatRow(record) {
  const row = cloneTemplate("chat-row");
  const timestamp = new Date(record.updated).toLocaleString([], {dateStyle: "medium", timeStyle: "short"});
  const link = Object.assign(row.querySelector("a"), {href: `#${record.id}`, onclick: () => $("chats").close()});
  link.append(record.title, createElement("small", {}, timestamp));
  if (record.id === chat.id) link.ariaCurrent = "page";
  Object.assign(row.querySelector(".export"), {ariaLabel: `Export ${record.title}`, onclick: () => exportChat(record)});
  Object.assign(row.querySelector(".delete"), {ariaLabel: `Delete ${record.title}`, onclick: () => deleteChat(record)});
  return row;
}

async function renderChatList() {
  const records = await chatStore.getAll() ?? [];
  $("chat-list").replaceChildren(...records.sort((a, b) => b.updated - a.updated).map(renderChatRow));
  $("no-chats").hidden = records.length > 0;
}

$("open-chats").onclick = async () => {
  await renderChatList();
  $("chats").showModal();
};
$("chats").onclick = ({clientX}) => {
  if (clientX > $("chats").offsetWidth) $("chats").close();
};
