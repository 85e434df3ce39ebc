// Event handlers for the composer and keyboard shortcuts, and page initialization.

function resizePrompt() {
  withAutoScroll(() => {
    $("prompt").style.height = "auto";
    $("prompt").style.height = `${$("prompt").scrollHeight}px`;
  });
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("prompt").value.trim();
  if (activeController || (!text && !pendingAttachments.length)) return;
  showError("");
  sendMessage(text, pendingAttachments);
  $("prompt").value = "";
  resizePrompt();
  setPendingAttachments([]);
};
$("prompt").oninput = resizePrompt;
$("prompt").onkeydown = submitOnEnter;
$("stop").onclick = stopGeneration;
$("new-chat").onclick = startChat;
document.onkeydown = (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) stopGeneration();
};
window.onhashchange = loadChatFromUrl;

chat = createChat();
loadChatFromUrl();
loadModelInfo();
