const provider = new URLSearchParams(location.search).get("provider") ?? "wasm";

async function download(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error(`${path} is missing. Run make_models.py.`);
  return response;
}

async function paint(ort, model, position) {
  const session = await ort.InferenceSession.create(model, { executionProviders: [provider] });
  try {
    const input = new ort.Tensor("float32", position, [position.length / 2, 2]);
    const { colour } = await session.run({ position: input });
    return Array.from(colour.data);
  } finally {
    await session.release();
  }
}

function sqnr(expected, found) {
  const energy = (values) => values.reduce((sum, value) => sum + value * value, 0);
  return 10 * Math.log10(energy(expected) / energy(expected.map((value, i) => value - found[i])));
}

function picture(colours, side) {
  const image = new ImageData(side, side);
  image.data.fill(255);
  colours.forEach((value, i) => (image.data[i + Math.floor(i / 3)] = 255 * value));
  const canvas = Object.assign(document.createElement("canvas"), { width: side, height: side });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

async function runAll() {
  const build = provider === "webgpu" ? "ort.webgpu.min.mjs" : "ort.wasm.min.mjs";
  const ort = await import(`./node_modules/onnxruntime-web/dist/${build}`);
  const { side, position, expected } = await (await download("models/sample.json")).json();
  const outputs = {};
  for (const [name, wanted] of Object.entries(expected)) {
    const model = new Uint8Array(await (await download(`models/${name}.onnx`)).arrayBuffer());
    const row = document.querySelector("tbody").insertRow();
    const show = (...cells) => cells.forEach((cell) => row.insertCell().append(cell));
    show(name, `${(model.length / 1000).toFixed(1)} kB`, picture(wanted, side));
    try {
      outputs[name] = await paint(ort, model, Float32Array.from(position));
      const db = sqnr(wanted, outputs[name]);
      show(picture(outputs[name], side), db === Infinity ? "identical" : `${db.toFixed(1)} dB`);
    } catch (error) {
      // Not every adapter has float16.
      const cell = Object.assign(row.insertCell(), { colSpan: 2, className: "failed" });
      cell.append(error.message ?? String(error));
    }
  }
  return outputs;
}

const status = document.querySelector("#status");
window.outputs = runAll(); // each model's colours, for whoever drives the page
window.outputs.then(
  (outputs) => (status.textContent = `Ran ${Object.keys(outputs).length} models on ${provider}.`),
  (error) => Object.assign(status, { textContent: error.message, className: "failed" }),
);
