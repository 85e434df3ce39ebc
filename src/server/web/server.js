// The HTTP client: API key, server-sent events and model selection.

let apiKey = accessSetting("sessionStorage", "key");
let hasVision = false;

// Resolves to whether a key was entered.
function promptForApiKey() {
  const dialog = $("unlock");
  $("key-error").textContent = apiKey ? "The server did not accept that key." : "";
  $("key").value = dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => {
    if (dialog.returnValue) apiKey = accessSetting("sessionStorage", "key", $("key").value.trim());
    resolve(Boolean(dialog.returnValue));
  }, {once: true}));
}

// Routes are relative, so that the page also works under a proxy's prefix.
async function sendRequest(route, options = {}) {
  for (;;) {
    const headers = {"Content-Type": "application/json", ...(apiKey && {Authorization: `Bearer ${apiKey}`})};
    const response = await fetch(route, {...options, headers});
    if (response.ok) return response;
    if (response.status === 401 && await promptForApiKey()) continue;
    const body = await response.json().catch(() => null);
    throw Object.assign(new Error(body?.error?.message ?? `Status ${response.status}`), {status: response.status});
  }
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let partialLine = ""; ;) {
    const {value, done} = await reader.read();
    if (done) throw new Error("The connection closed before the response was complete.");
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function setVisionSupport(supportsImages) {
  hasVision = supportsImages;
  $("vision-hint").hidden = !hasVision;
}

// A server with several models loads the selected model on its first request.
function renderModelMenu(models) {
  const menu = createElement("select", {id: "models", ariaLabel: "Model"});
  menu.append(...models.map(({id}) => new Option(id, id, false, id === accessSetting("localStorage", "model"))));
  const applySelection = () => setVisionSupport(models[menu.selectedIndex].architecture.input_modalities.includes("image"));
  menu.addEventListener("change", () => (accessSetting("localStorage", "model", menu.value), applySelection()));
  $("model").replaceChildren(menu);
  applySelection();
}

async function loadModelInfo() {
  try {
    const models = (await (await sendRequest("v1/models")).json()).data;
    if (models[0].status) return renderModelMenu(models);
    const props = await (await sendRequest("props")).json();
    $("model").textContent = props.model_alias ?? props.model_path.split("/").pop();
    setVisionSupport(Boolean(props.modalities?.vision));
  } catch (error) {
    $("model").textContent = {401: "Locked", 503: "Loading the model…"}[error.status] ?? "Not connected";
    if (error.status !== 401) setTimeout(loadModelInfo, 1000);
  }
}
