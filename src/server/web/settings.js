// The Settings dialog, and the request body built from its values.

function parseTools() {
  if (!$("tools").value.trim()) return undefined;
  try {
    const parsed = JSON.parse($("tools").value);
    return [parsed.tools ?? parsed].flat().map((tool) => tool.function ? tool : {type: "function", function: tool});
  } catch (error) {
    throw new Error(`The tools in Settings are not a JSON list: ${error.message}`);
  }
}

function buildRequestBody(messages) {
  const readNumber = (id) => $(id).value === "" ? undefined : Number($(id).value);
  const system = $("system").value.trim();
  return JSON.stringify({
    model: $("models")?.value,
    messages: system ? [{role: "system", content: system}, ...messages] : messages,
    tools: parseTools(),
    temperature: readNumber("temperature"),
    max_tokens: readNumber("max-tokens"),
    stream: true,
    timings_per_token: true,
  });
}

for (const field of $("settings").querySelectorAll("input, textarea")) {
  field.value = accessSetting("localStorage", field.id);
  field.addEventListener("input", () => accessSetting("localStorage", field.id, field.value));
}
$("tools").addEventListener("input", () => {
  try {
    parseTools();
    $("tools").setCustomValidity("");
  } catch (error) {
    $("tools").setCustomValidity(error.message);
  }
});
$("open-settings").onclick = () => $("settings").showModal();
