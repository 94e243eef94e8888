// Draws masks, outlines and labels on a canvas.
const FILL_ALPHA = 110;
const OUTLINE_CSS_PIXELS = 1.5;
const FONT_CSS_PIXELS = 12;
// Successive multiples of this angle never repeat, and lie far apart.
const GOLDEN_ANGLE_DEGREES = 137.508;
// Dark enough for white text.
const LIGHTNESS_PERCENTAGES = [52, 42];

export function getClassColor(classId) {
  const lightness = LIGHTNESS_PERCENTAGES[Math.floor(classId / 3) % LIGHTNESS_PERCENTAGES.length];
  return `oklch(${lightness}% 0.17 ${(255 + classId * GOLDEN_ANGLE_DEGREES) % 360})`;
}

// `instances` are in descending order of score, each with the `mask` from `rasterizeMask`.
export function drawInstances(canvas, image, instances) {
  canvas.width = image.width;
  canvas.height = image.height;
  const context = canvas.getContext("2d");
  context.drawImage(image, 0, 0);
  // Sizes follow the canvas as it is displayed, so that text is legible on any screen.
  const pixelsPerCssPixel = canvas.width / (canvas.clientWidth || canvas.width);
  const outlineWidth = Math.max(Math.round(OUTLINE_CSS_PIXELS * pixelsPerCssPixel), 1);
  for (const { mask, classId } of instances.toReversed()) {
    if (mask.area > 0) drawMask(context, mask, getClassColor(classId), outlineWidth);
  }
  drawLabels(context, instances, FONT_CSS_PIXELS * pixelsPerCssPixel);
}

function drawMask(context, { left, top, width, height, pixels }, color, outlineWidth) {
  const isSet = (x, y) => x >= 0 && x < width && y >= 0 && y < height && pixels[y * width + x];
  const alpha = new ImageData(width, height);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      if (!isSet(x, y)) continue;
      const isInterior =
        isSet(x - outlineWidth, y) && isSet(x + outlineWidth, y) &&
        isSet(x, y - outlineWidth) && isSet(x, y + outlineWidth);
      alpha.data[4 * (y * width + x) + 3] = isInterior ? FILL_ALPHA : 255;
    }
  }
  const layer = new OffscreenCanvas(width, height).getContext("2d");
  layer.putImageData(alpha, 0, 0);
  layer.globalCompositeOperation = "source-in";
  layer.fillStyle = color;
  layer.fillRect(0, 0, width, height);
  context.drawImage(layer.canvas, left, top);
}

// Each label takes the first free position above, inside or below its box. One that has none is
// omitted, so it never covers the label of a higher score; the page lists every instance.
function drawLabels(context, instances, fontSize) {
  const height = 1.35 * fontSize;
  const padding = 0.25 * fontSize;
  const clamp = (value, maximum) => Math.max(Math.min(value, maximum), 0);
  context.font = `${fontSize}px sans-serif`;
  context.textBaseline = "middle";
  const placed = [];
  for (const { className, classId, box: [x1, y1, , y2] } of instances) {
    const width = context.measureText(className).width + 2 * padding;
    const x = clamp(x1, context.canvas.width - width);
    const isFree = (y) =>
      placed.every((other) => x >= other.x + other.width || other.x >= x + width || Math.abs(y - other.y) >= height);
    const y = [y1 - height, y1, y2].map((top) => clamp(top, context.canvas.height - height)).find(isFree);
    if (y === undefined) continue;
    placed.push({ x, y, width });
    context.fillStyle = getClassColor(classId);
    context.fillRect(x, y, width, height);
    context.fillStyle = "white";
    context.fillText(className, x + padding, y + height / 2);
  }
}
