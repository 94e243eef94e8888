// The page: reads files and the camera, and shows the instances as an overlay and a list.
import { drawInstances, getClassColor } from "./draw.mjs";
import { loadModel, rasterizeMask, segmentImage } from "./segment.mjs";

const statusLine = document.querySelector("#message");
const canvas = document.querySelector("canvas");
const instanceList = document.querySelector("ul");
const cameraButton = document.querySelector("#camera");
const video = document.querySelector("video");
// Separate lines, so that a new image does not erase the error of a model.
const modelError = document.querySelector("#model-error");
const imageError = document.querySelector("#image-error");

let model = null;
let image = null;
let lastTask = Promise.resolve();

// Tasks run one at a time, because a session does not allow concurrent runs.
function enqueueTask(inputName, errorLine, runTask) {
  lastTask = lastTask.then(runTask).catch((error) => {
    errorLine.textContent = `Cannot use ${inputName}: ${error.message ?? error}`;
  });
}

async function showFrame(source, width, height) {
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.drawImage(source, 0, 0);
  let instances = [];
  let status = "Now choose a model.";
  if (model) {
    const startTime = performance.now();
    instances = await segmentImage(model, context.getImageData(0, 0, width, height));
    const elapsedMs = Math.round(performance.now() - startTime);
    status = `${instances.length} found by ${model.fileName} in ${elapsedMs} ms.`;
  }
  for (const instance of instances) instance.mask = rasterizeMask(instance);
  drawInstances(canvas, context.canvas, instances);
  instanceList.replaceChildren(...instances.map(createListItem));
  statusLine.textContent = status;
}

function createListItem({ className, classId, score, mask }) {
  const item = document.createElement("li");
  item.textContent = `${className} ${score.toFixed(2)}, ${mask.area} px`;
  item.style.borderColor = getClassColor(classId);
  return item;
}

async function openModel(file) {
  modelError.textContent = "";
  statusLine.textContent = `Loading ${file.name}...`;
  // Released first, so that it cannot run under the name of a file that is then refused.
  await model?.session.release();
  model = null;
  try {
    model = { ...(await loadModel(new Uint8Array(await file.arrayBuffer()))), fileName: file.name };
  } finally {
    statusLine.textContent = model
      ? `${file.name} has ${model.classNames.length} classes. Now choose an image, or use the camera.`
      : "Now choose a model.";
    if (image) await showFrame(image, image.width, image.height);
  }
}

async function openImage(file) {
  imageError.textContent = "";
  stopCamera();
  image = await createImageBitmap(file).catch(() => {
    throw new Error("it is not an image that this browser can read.");
  });
  await showFrame(image, image.width, image.height);
}

function openFile(file, isModel) {
  if (isModel) enqueueTask(file.name, modelError, () => openModel(file));
  else enqueueTask(file.name, imageError, () => openImage(file));
}

function stopCamera() {
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = null;
  cameraButton.textContent = "Use the camera";
}

async function startCamera() {
  imageError.textContent = "";
  if (!navigator.mediaDevices) throw new Error("browsers allow it only on localhost or HTTPS.");
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  stopCamera();
  video.srcObject = stream;
  await video.play();
  cameraButton.textContent = "Stop the camera";
  function enqueueFrame() {
    enqueueTask("the camera", imageError, async () => {
      if (video.srcObject !== stream) return;
      await showFrame(video, video.videoWidth, video.videoHeight);
      requestAnimationFrame(enqueueFrame);
    });
  }
  enqueueFrame();
}

cameraButton.onclick = () => {
  if (video.srcObject) stopCamera();
  else enqueueTask("the camera", imageError, startCamera);
};
for (const input of document.querySelectorAll("input")) {
  input.onchange = () => {
    for (const file of input.files) openFile(file, input.id === "model");
  };
}
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  for (const file of event.dataTransfer.files) openFile(file, /\.(onnx|pth?|engine)$/i.test(file.name));
};
statusLine.textContent = "Choose a model and an image, or drop them anywhere on this page.";
