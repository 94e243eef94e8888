const getElement = (id) => document.getElementById(id);
const form = getElement("form");
const fileInput = getElement("file");
const tokenInput = getElement("token");
const optionInputs = [...form.querySelectorAll("[data-option]")];
let abortController = new AbortController();

// URLs are relative, so that the page also works under a proxy's path prefix.
function buildSegmentUrl(extraParameters = {}) {
  const url = new URL("segment", location.href);
  const options = optionInputs
    .map((input) => [input.name, input.value.trim()])
    .filter(([, value]) => value);
  url.search = new URLSearchParams([...options, ...Object.entries(extraParameters)]);
  return url;
}

async function sendRequest(url, init = {}) {
  const headers = tokenInput ? { Authorization: `Bearer ${tokenInput.value.trim()}` } : {};
  const response = await fetch(url, { ...init, headers });
  if (!response.ok) {
    const problem = await response.json().catch(() => ({ detail: response.statusText }));
    throw new Error(`${problem.detail} (HTTP ${response.status})`);
  }
  return response;
}

function showError(error) {
  getElement("error").textContent = error?.message ?? "";
  getElement("error").hidden = !error;
}

function quoteForShell(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

function showCommand() {
  const fileName = fileInput.files[0]?.name ?? "photo.jpg";
  const authorization = tokenInput ? '-H "Authorization: Bearer $SEGSERVE_TOKEN" ' : "";
  const body = quoteForShell(`@${fileName}`);
  const url = quoteForShell(buildSegmentUrl().href);
  getElement("command").textContent = `curl ${authorization}--data-binary ${body} ${url}`;
  getElement("copy").textContent = "Copy";
}

async function showModel() {
  const model = await (await sendRequest("model")).json();
  const names = Object.values(model.classes);
  const listedNames = names.slice(0, 10).join(", ") + (names.length > 10 ? ", …" : "");
  getElement("model").textContent = `Classes (${names.length}): ${listedNames}`;
  for (const input of optionInputs) {
    input.placeholder = formatDefault(input.name, model.defaults[input.name]);
  }
}

function formatDefault(name, value) {
  if (Array.isArray(value)) {
    return value.join({ imgsz: "x", sample_range: ":" }[name] ?? ",");
  }
  if (value instanceof Object) {
    return Object.entries(value).map((entry) => entry.join("=")).join(",");
  }
  return value ?? "";
}

function setResultVisible(isVisible) {
  for (const element of document.querySelectorAll("[data-result]")) {
    element.hidden = !isVisible;
  }
}

function showResult(file, record, overlay) {
  const count = record.instances.length;
  const limitNote = record.truncated ? ", limited by max_det" : "";
  getElement("status").textContent =
    `${count} ${count === 1 ? "instance" : "instances"} in ${file.name}${limitNote}`;
  URL.revokeObjectURL(getElement("overlay").src);
  getElement("overlay").src = URL.createObjectURL(overlay);
  const tableBody = getElement("instances");
  tableBody.replaceChildren();
  for (const { name, confidence, area, box } of record.instances) {
    const row = tableBody.insertRow();
    for (const text of [name, confidence.toFixed(2), area, box.map(Math.round).join(", ")]) {
      row.insertCell().textContent = text;
    }
  }
  setResultVisible(true);
}

async function segmentImage() {
  // A late response must not replace that of a newer request.
  abortController.abort();
  abortController = new AbortController();
  const { signal } = abortController;
  const [file] = fileInput.files;
  showCommand();
  showError(null);
  setResultVisible(false);
  getElement("status").textContent = file ? `Segmenting ${file.name}…` : "Choose an image first.";
  if (!file) return;
  try {
    const init = { method: "POST", body: file, signal };
    const record = await (await sendRequest(buildSegmentUrl({ masks: "none" }), init)).json();
    // The server draws the overlay, because a browser cannot display every format that it reads.
    const overlay = await (await sendRequest(buildSegmentUrl({ format: "overlay" }), init)).blob();
    showResult(file, record, overlay);
  } catch (error) {
    if (signal.aborted) return;
    getElement("status").textContent = `No result for ${file.name}`;
    showError(error);
  }
}

function copyCommand() {
  getSelection().selectAllChildren(getElement("command"));
  // navigator.clipboard does not exist over plain HTTP, except on localhost.
  const isCopied = document.execCommand("copy");
  getElement("copy").textContent = isCopied ? "Copied" : "Press Ctrl+C";
}

form.addEventListener("input", showCommand);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  segmentImage();
});
fileInput.addEventListener("change", segmentImage);
tokenInput?.addEventListener("change", () => {
  showError(null);
  showModel().catch(showError);
});
getElement("copy").addEventListener("click", copyCommand);
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  fileInput.files = event.dataTransfer.files;
  segmentImage();
});

showCommand();
if (!tokenInput) showModel().catch(showError);
