// Load folders with transformers.js. Requests and replies are as in serving.py.
//
// From a disk, ONNX Runtime would find any sidecar by itself. So a folder is served as a hub
// serves it, and the library gets only the files that it asks for, as in a browser.

import { once } from "node:events";
import { mkdtemp, readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { join } from "node:path";
import { createInterface } from "node:readline";
import * as transformers from "@huggingface/transformers";

const { env, AutoTokenizer, LogitsProcessor, LogitsProcessorList } = transformers;
console.log = console.info = console.error; // the library prints too

/** Return what `use` returns for the folder's name on the hub, and the graphs' files it took. */
async function served(folder, use) {
  const files = new Set();
  const server = createServer((request, response) => {
    const file = request.url.replace("/tiny/", "");
    readFile(join(folder, file)).then(
      (content) => {
        if (file.includes(".onnx")) files.add(file);
        response.writeHead(200, { "content-length": content.length }).end(content);
      },
      () => response.writeHead(404).end(),
    );
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  env.allowLocalModels = false;
  env.remoteHost = `http://127.0.0.1:${server.address().port}/`;
  env.remotePathTemplate = "{model}/";
  env.cacheDir = await mkdtemp(`${folder}-cache-`);
  try {
    return { values: await use("tiny"), files: [...files].sort() };
  } finally {
    server.close();
  }
}

/** Keeps each step's logits, and then leaves only the next of these tokens to choose. */
class Following extends LogitsProcessor {
  steps = [];

  constructor(tokens) {
    super();
    this.tokens = tokens;
  }

  _call(_, logits) {
    const token = this.tokens[this.steps.length];
    this.steps.push(Array.from(logits.data));
    logits.data.fill(-Infinity)[token] = 0;
    return logits;
  }
}

const functions = {
  embed: (folder, texts, options) =>
    served(folder, async (name) => {
      const extract = await transformers.pipeline("feature-extraction", name, options);
      return (await extract(texts, { pooling: "none" })).tolist();
    }),

  generate: (folder, kind, prompts, text, options) =>
    served(folder, async (name) => {
      const model = await transformers[kind].from_pretrained(name, options);
      const tokenizer = await AutoTokenizer.from_pretrained(name);
      const tokens = tokenizer.encode(text, { add_special_tokens: false });
      const logits = [];
      for (const prompt of prompts) {
        const [following, logits_processor] = [new Following(tokens), new LogitsProcessorList()];
        logits_processor.push(following);
        const inputs = tokenizer(prompt);
        await model.generate({ ...inputs, max_new_tokens: tokens.length, logits_processor });
        logits.push(...following.steps);
      }
      return logits;
    }),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [name, args] = JSON.parse(line);
  const reply = await functions[name](...args).then(
    (value) => ({ value }),
    (error) => ({ error: error.stack ?? String(error) }),
  );
  process.stdout.write(`${JSON.stringify(reply)}\n`);
}
