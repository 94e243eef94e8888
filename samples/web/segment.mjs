// Runs a file from `segexport --standalone` with onnxruntime-web.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

const EXPORT_HINT = "Make one with: segexport model.pt --standalone";
const LENGTH_DELIMITED_WIRE_TYPE = 2;
const METADATA_FIELD_NUMBER = 14;
const MASK_THRESHOLD = 0.5;

// Yields [field number, bytes] for each length-delimited field of a protobuf message.
function* iterateByteFields(message) {
  let offset = 0;
  function readVarint() {
    let value = 0;
    for (let scale = 1; ; scale *= 128) {
      const byte = message[offset++];
      value += (byte & 127) * scale;
      if (!(byte & 128)) return value;
    }
  }
  while (offset < message.length) {
    const tag = readVarint();
    const lengthOrValue = readVarint();
    if (tag % 8 !== LENGTH_DELIMITED_WIRE_TYPE) continue;
    yield [tag >> 3, message.subarray(offset, offset + lengthOrValue)];
    offset += lengthOrValue;
  }
}

// onnxruntime-web does not expose a model's metadata, so this reads it from the file.
function readClassNames(modelBytes) {
  const decoder = new TextDecoder();
  for (const [fieldNumber, entry] of iterateByteFields(modelBytes)) {
    if (fieldNumber !== METADATA_FIELD_NUMBER) continue;
    const [key, value] = Array.from(iterateByteFields(entry), ([, text]) => decoder.decode(text));
    if (key !== "names") continue;
    // A Python literal: {0: 'person', 1: "child's chair"}
    const matches = value.matchAll(/\d+: (['"])((?:\\.|.)*?)\1/g);
    return Array.from(matches, (match) => match[2].replace(/\\(['"\\])/g, "$1"));
  }
  return [];
}

// Returns { session, classNames }. Throws if `modelBytes` is not a standalone file.
export async function loadModel(modelBytes) {
  const session = await ort.InferenceSession.create(modelBytes).catch((error) => {
    throw new Error(`it does not load as an ONNX model (${error.message ?? error}). ${EXPORT_HINT}`);
  });
  const isStandalone =
    session.inputNames.join() === "image" && session.outputNames.join() === "boxes,scores,classes,masks";
  if (!isStandalone) {
    await session.release();
    throw new Error(`it is an ONNX model, but not a standalone one. ${EXPORT_HINT}`);
  }
  return { session, classNames: readClassNames(modelBytes) };
}

// Returns the instances in an ImageData, in descending order of score. `box` is x1, y1, x2, y2 in
// pixels, and `probabilities` has maskSize x maskSize samples that span it.
export async function segmentImage({ session, classNames }, { data, width, height }) {
  const rgb = new Uint8Array(3 * width * height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    for (let channel = 0; channel < 3; channel++) rgb[3 * pixel + channel] = data[4 * pixel + channel];
  }
  const image = new ort.Tensor("uint8", rgb, [height, width, 3]);
  const { boxes, scores, classes, masks } = await session.run({ image });
  const maskSize = masks.dims[1];
  return Array.from(classes.data, (classId, index) => ({
    classId,
    className: classNames[classId] ?? `class${classId}`,
    score: scores.data[index],
    box: Array.from(boxes.data.subarray(4 * index, 4 * (index + 1))),
    probabilities: masks.data.subarray(index * maskSize ** 2, (index + 1) * maskSize ** 2),
    maskSize,
  }));
}

// Returns the pixels whose centres lie between `start` and `stop`, and for each of them the
// preceding mask sample and the bilinear weight of the next one.
function sampleAxis(start, stop, maskSize) {
  const first = Math.ceil(start - 0.5);
  const samples = Array.from({ length: Math.ceil(stop - 0.5) - first }, (_, offset) => {
    const fraction = (first + offset + 0.5 - start) / (stop - start);
    const position = Math.min(Math.max(fraction * maskSize - 0.5, 0), maskSize - 1);
    const index = Math.min(Math.floor(position), maskSize - 2);
    return { index, weight: position - index };
  });
  return { first, samples };
}

// Returns an instance's binary mask: `pixels` is width x height, with its corner at `left`, `top`.
export function rasterizeMask({ box: [x1, y1, x2, y2], probabilities, maskSize }) {
  const { first: left, samples: columns } = sampleAxis(x1, x2, maskSize);
  const { first: top, samples: rows } = sampleAxis(y1, y2, maskSize);
  const interpolate = (from, to, weight) => from + weight * (to - from);
  const pixels = new Uint8Array(columns.length * rows.length);
  let offset = 0;
  let area = 0;
  for (const row of rows) {
    for (const column of columns) {
      const above = row.index * maskSize + column.index;
      const below = above + maskSize;
      const upper = interpolate(probabilities[above], probabilities[above + 1], column.weight);
      const lower = interpolate(probabilities[below], probabilities[below + 1], column.weight);
      if (interpolate(upper, lower, row.weight) > MASK_THRESHOLD) {
        pixels[offset] = 1;
        area++;
      }
      offset++;
    }
  }
  return { left, top, width: columns.length, height: rows.length, pixels, area };
}
