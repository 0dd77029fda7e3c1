// One reply as it streams: its folded reasoning, its answer and its speed.

import { element, renderMarkdown } from "./markdown.js";

const MIN_TIMED_MS = 5; // Chunks that arrive together say nothing of speed.
const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped" };

export class Reply {
  node = document.getElementById("reply").content.firstElementChild.cloneNode(true);
  content = "";
  #reasoning = "";
  #numTokens = 0;
  #sentMs = performance.now();
  #first = null; // The time and the count of tokens when the first came.
  #lastMs = null;
  #ending = null;
  #frame = null;

  // `redraw` runs a change to the page, and keeps the end in view.
  constructor(redraw) {
    this.redraw = redraw;
    this.node.ariaBusy = "true";
  }

  push({ choices: [choice], usage }) {
    const numTokens = usage?.completion_tokens ?? this.#numTokens + 1;
    if (numTokens > this.#numTokens) {
      this.#numTokens = numTokens;
      this.#lastMs = performance.now();
      this.#first ??= { ms: this.#lastMs, numTokens };
    }
    this.content += choice?.delta.content ?? "";
    this.#reasoning += choice?.delta.reasoning ?? "";
    this.#ending = choice?.finish_reason ?? this.#ending;
    // Tokens can come many times as fast as frames.
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  end(error) {
    if (error?.name === "AbortError") this.#ending = "stopped";
    else if (error) this.node.querySelector(".error").textContent = error.message;
    this.node.ariaBusy = "false";
    this.#draw();
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    const part = (selector) => this.node.querySelector(selector);
    this.redraw(() => {
      part("details").hidden = !this.#reasoning;
      part("summary").textContent = this.content || this.node.ariaBusy === "false" ? "Reasoning" : "Thinking…";
      renderMarkdown(part(".reasoning"), this.#reasoning);
      renderMarkdown(part(".answer"), this.content);
      part("footer").replaceChildren(...this.#figures().map((text) => element("span", text)));
    });
  }

  #figures() {
    const figures = [];
    if (this.#first) {
      const round = (value) => Math.round(value).toLocaleString("en");
      const [numLater, laterMs] = [this.#numTokens - this.#first.numTokens, this.#lastMs - this.#first.ms];
      if (laterMs > MIN_TIMED_MS) figures.push(`${round((1000 * numLater) / laterMs)} tok/s`);
      figures.push(`first token in ${round(this.#first.ms - this.#sentMs)} ms`);
      figures.push(`${round(this.#numTokens)} token${this.#numTokens === 1 ? "" : "s"}`);
    }
    return [...figures, ENDINGS[this.#ending]].filter(Boolean);
  }
}
