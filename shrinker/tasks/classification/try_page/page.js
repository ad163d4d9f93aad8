const find = (selector) => document.querySelector(selector);
const settings = JSON.parse(find("#settings").textContent);
const { width, height, classes } = settings;
const canvas = Object.assign(find("canvas"), { width, height });
const RUNTIME = "./onnxruntime-web/dist";
const TIMING_MS = 600;
const MOST_TURNS = 50;
const SHOWN_CLASSES = 3;
const LISTED_CLASSES = 12;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function say(text, isProblem = false) {
  find("#status").textContent = text;
  find("#status").classList.toggle("problem", isProblem);
}

const sizeOf = (bytes) => (bytes < 1e6 ? `${Math.round(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);

class DownloadFailure extends Error {
  constructor(name, cause = "Check the connection") {
    super(`The download of ${name} failed. ${cause}, and try again.`);
  }
}

const downloads = new Map(); // so that another try fetches only what is missing

async function download(address, name) {
  if (downloads.has(address)) return downloads.get(address);
  const fail = () => Promise.reject(new DownloadFailure(name));
  const progress = find("progress");
  progress.removeAttribute("value");
  say(`Downloading ${name}…`);
  const response = await fetch(address).catch(fail);
  if (response.status === 404) {
    throw new DownloadFailure(name, "The file is missing. Repeat the command that made this folder");
  }
  // A network that wants a login answers with its own page.
  if (!response.ok || response.headers.get("Content-Type")?.startsWith("text/html")) return fail();
  // The length of a compressed answer is not that of the file.
  const total = response.headers.has("Content-Encoding") ? 0 : Number(response.headers.get("Content-Length"));
  const reader = response.body.getReader();
  const chunks = [];
  let received = 0;
  for (;;) {
    const { done, value } = await reader.read().catch(fail);
    if (done) break;
    chunks.push(value);
    received += value.length;
    if (total) progress.value = received / total;
    say(`Downloading ${name}: ${sizeOf(received)}${total ? ` of ${sizeOf(total)}` : ""}`);
  }
  downloads.set(address, new Uint8Array(await new Blob(chunks).arrayBuffer()));
  return downloads.get(address);
}

let failedImports = 0;

async function loadRuntime() {
  const binary = await download(`${RUNTIME}/ort-wasm-simd-threaded.wasm`, "the runtime");
  // A browser remembers that an import failed, so the next try needs another address.
  const ort = await import(`${RUNTIME}/ort.wasm.bundle.min.mjs?try=${failedImports}`).catch(() => {
    failedImports++;
    throw new DownloadFailure("the runtime");
  });
  Object.assign(ort.env.wasm, { numThreads: 1, wasmBinary: binary });
  return ort;
}

async function loadModel(ort, { title, file }) {
  const bytes = await download(file, file);
  const size = sizeOf(bytes.length);
  find("progress").removeAttribute("value");
  say(`Starting ${file}…`);
  const session = await ort.InferenceSession.create(bytes).catch((error) => {
    throw new Error(`${file} does not run in this browser (${error.message ?? error}).`);
  });
  const run = async (pixels) => {
    const outputs = await session.run({ images: new ort.Tensor("float32", pixels, [1, 3, height, width]) });
    return Array.from(outputs[session.outputNames[0]].data);
  };
  const facts = element("p", size);
  const predictions = element("ol");
  return { size, run, facts, predictions, card: element("article", element("h2", title), facts, predictions) };
}

async function loadModels() {
  if (location.protocol === "file:") {
    throw new Error(
      "A browser runs no model from a file on disk. For a run's folder, use: python start.py try FOLDER. " +
      "For the course's site, use: python -m http.server --directory FOLDER"
    );
  }
  find("progress").hidden = false;
  try {
    const ort = await loadRuntime();
    const models = [];
    for (const model of settings.models) models.push(await loadModel(ort, model));
    find("#models").append(...models.map((model) => model.card));
    downloads.clear();
    return models;
  } finally {
    find("progress").hidden = true;
  }
}

// Returns the photo cropped like the job's images, on white, with the channels first and values from 0 to 1.
async function framedPixels(file) {
  const photo = await createImageBitmap(file);
  const scale = Math.min(photo.width / width, photo.height / height);
  const [across, down] = (settings.squeezed ? [photo.width, photo.height] : [scale * width, scale * height])
    .map((side) => Math.max(1, Math.round(side * settings.fraction)));
  const options = { resizeWidth: width, resizeHeight: height, resizeQuality: "high" };
  const framed = await createImageBitmap(photo, (photo.width - across) / 2, (photo.height - down) / 2, across, down, options);
  const context = Object.assign(canvas.getContext("2d", { willReadFrequently: true }), { fillStyle: "white" });
  context.fillRect(0, 0, width, height);
  context.drawImage(framed, 0, 0);
  const { data } = context.getImageData(0, 0, width, height); // RGBA, pixel by pixel
  const area = width * height;
  const pixels = new Float32Array(3 * area);
  for (let channel = 0; channel < 3; channel++) {
    for (let pixel = 0; pixel < area; pixel++) pixels[channel * area + pixel] = data[4 * pixel + channel] / 255;
  }
  return pixels;
}

// Returns each model's median time in milliseconds. The models take turns, so that a busy moment slows both.
async function medianTimes(models, pixels) {
  const times = models.map(() => []);
  const started = performance.now();
  do {
    for (const [index, model] of models.entries()) {
      const before = performance.now();
      await model.run(pixels);
      times[index].push(performance.now() - before);
    }
  } while (performance.now() - started < TIMING_MS && times[0].length < MOST_TURNS);
  return times.map((turns) => turns.sort((a, b) => a - b)[Math.floor(turns.length / 2)]);
}

// Returns the classes with the highest softmax probabilities.
function topClasses(logits) {
  const largest = logits.reduce((a, b) => Math.max(a, b));
  const weights = logits.map((logit) => Math.exp(logit - largest));
  const sum = weights.reduce((a, b) => a + b);
  const predictions = weights.map((weight, label) => (
    { label, name: classes[label] ?? `class ${label}`, percent: (100 * weight) / sum }
  ));
  return predictions.sort((a, b) => b.percent - a.percent).slice(0, SHOWN_CLASSES);
}

function row({ name, percent }) {
  const bar = element("i");
  bar.style.width = `${percent}%`;
  return element("li", element("span", name), element("span", `${percent.toFixed(1)}%`), bar);
}

async function classify(models, file) {
  for (const model of models) {
    model.predictions.replaceChildren();
    model.facts.textContent = model.size;
  }
  canvas.width = width; // clears it
  say("Classifying…");
  const pixels = await framedPixels(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read. Try a JPEG or a PNG.`);
  });
  const predictions = [];
  for (const model of models) predictions.push(topClasses(await model.run(pixels)));
  const times = await medianTimes(models, pixels);
  for (const [index, model] of models.entries()) {
    model.predictions.replaceChildren(...predictions[index].map(row));
    model.facts.textContent = `${model.size}, ${times[index].toFixed(1)} ms`;
  }
  const [[first], [second]] = predictions;
  const ratio = times[0] / times[1];
  const verdict = first.label === second.label ? `Both say ${first.name}.` : `They differ: ${first.name} and ${second.name}.`;
  const speed = ratio >= 1 ? `${ratio.toFixed(1)} times as fast` : `${(1 / ratio).toFixed(1)} times slower`;
  say(Math.min(...times) ? `${verdict} The compressed model is ${speed} here.` : verdict);
}

let models;
let lastPhoto;
let queue = Promise.resolve(); // so that one photo is classified at a time

// Loads the models if that has not been done, and classifies the photo if there is one.
async function respond(photo) {
  find("button").hidden = true;
  try {
    models ??= await loadModels();
    if (photo) await classify(models, photo);
    else say("Ready for a photo.");
  } catch (error) {
    say(error.message ?? String(error), true);
    find("button").hidden = !(error instanceof DownloadFailure);
  }
}

function enqueue(photo) {
  queue = queue.then(() => respond(photo));
}

function take(file) {
  if (!file) return;
  lastPhoto = file;
  enqueue(file);
}

// The site has a switch between light and dark, which overrides the system's choice.
function followTheme(site) {
  const follow = () => {
    const { theme } = site.dataset;
    document.documentElement.style.colorScheme = ["light", "dark"].includes(theme) ? theme : "";
  };
  new MutationObserver(follow).observe(site, { attributeFilter: ["data-theme"] });
  follow();
}

find("button").addEventListener("click", () => enqueue(lastPhoto));
find("input").addEventListener("change", ({ target }) => {
  take(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
});
addEventListener("paste", (event) => take(event.clipboardData.files[0]));
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") take(event.dataTransfer.files[0]);
  });
}
if (classes.length <= LISTED_CLASSES) find("#classes").textContent = classes.join(", ");
if (frameElement) {
  // On the site's front page, the runtime is fetched only for those who try it.
  find("h1").remove();
  say("");
  followTheme(frameElement.ownerDocument.body);
  new ResizeObserver(() => (frameElement.style.height = `${document.body.offsetHeight}px`)).observe(document.body);
} else {
  enqueue();
}
