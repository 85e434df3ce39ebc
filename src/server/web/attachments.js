// Image and text file attachments for the next user message, from the file picker, paste or drag and drop.

const IMAGE_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif", "image/bmp"];
const MAX_TEXT_FILE_MIB = 16;

let pendingAttachments = [];

function renderAttachment({name, url}) {
  return url ? createElement("img", {src: url, alt: name}) : createElement("span", {className: "file", title: name}, name);
}

function setPendingAttachments(attachments) {
  pendingAttachments = attachments;
  $("attached").replaceChildren(...attachments.map((attachment) => createElement("button", {
    type: "button",
    ariaLabel: `Remove ${attachment.name}`,
    onclick() {
      setPendingAttachments(attachments.filter((other) => other !== attachment));
      $("prompt").focus();
    },
  }, renderAttachment(attachment))));
}

function readFile(file, method) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader[method](file);
  });
}

async function readImageFile(file) {
  if (!hasVision) throw new Error("This model does not support images.");
  if (!IMAGE_TYPES.includes(file.type)) throw new Error(`${file.name} is not a JPEG, PNG, WebP, GIF or BMP image.`);
  return {name: file.name, url: await readFile(file, "readAsDataURL")};
}

async function readTextFile(file) {
  if (file.size > MAX_TEXT_FILE_MIB << 20) throw new Error(`${file.name} is larger than ${MAX_TEXT_FILE_MIB} MiB.`);
  const text = await readFile(file, "readAsText");
  if (/[\0\uFFFD]/.test(text)) throw new Error(`${file.name} is not a text file in UTF-8 or UTF-16.`);
  if (!text.trim()) throw new Error(`${file.name} is empty.`);
  return {name: file.name, text: text.replace(/\r\n?/g, "\n").trimEnd()};
}

async function attachFiles(files) {
  showError("");
  for (const file of [...files]) {
    try {
      const isImage = file.type.startsWith("image/") && file.type !== "image/svg+xml";
      const attachment = await (isImage ? readImageFile(file) : readTextFile(file));
      withAutoScroll(() => setPendingAttachments([...pendingAttachments, attachment]));
    } catch (error) {
      showError(error.message);
    }
  }
}

$("attach").onclick = () => $("picker").click();
$("picker").onchange = () => {
  attachFiles($("picker").files);
  $("picker").value = "";
};
document.onpaste = ({clipboardData: pasted}) => {
  // Office programs copy a rendered image along with the text.
  if (!pasted.files.length || pasted.types.includes("text/rtf")) return true;
  if (!hasVision && pasted.files[0].type.startsWith("image/") && pasted.getData("text/plain")) return true;
  attachFiles(pasted.files);
  return false;
};
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") attachFiles(event.dataTransfer.files);
  });
}
