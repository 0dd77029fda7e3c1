// The conversation, and the controls around it.

import { Api, ApiError } from "./api.js";
import { ImageTray, picture } from "./images.js";
import { element } from "./markdown.js";
import { Reply } from "./reply.js";

const RETRY_MS = 1000;
const NEAR_THE_END_PX = 60;

const byId = (id) => document.getElementById(id);
const api = new Api(askForKey);
const tray = new ImageTray(byId("images"));
let model = null;
let history = [];
let answering = null; // The AbortController of the reply under way.

function askForKey(wasRefused) {
  byId("key-note").textContent = wasRefused ? "That key was refused." : "It is kept until you close this tab.";
  byId("key").value = "";
  byId("key-dialog").showModal();
  return new Promise((resolve) => (byId("key-dialog").onclose = () => resolve(byId("key").value.trim())));
}

async function connect() {
  try {
    model = await api.model();
  } catch (error) {
    byId("model").textContent = error instanceof ApiError ? error.message : "The server does not answer.";
    setTimeout(connect, RETRY_MS);
    return;
  }
  const { device, weight_format, draft_method } = model.meta;
  const context = `${model.max_model_len.toLocaleString("en")} tokens of context`;
  const drafts = draft_method && `${draft_method} drafts`;
  byId("model").textContent = model.id;
  byId("setup").textContent = [device, weight_format, drafts, context].filter(Boolean).join(" · ");
  byId("send").disabled = false;
}

async function send(text, imageUrls) {
  const images = imageUrls.map((url) => ({ type: "image_url", image_url: { url } }));
  const asked = { role: "user", content: images.length ? [...images, { type: "text", text }] : text };
  const thisChat = history; // "New chat" may replace it before the reply ends.
  const reply = new Reply(keepingTheEndInView);
  const question = element("article", ...imageUrls.map(picture), text);
  byId("turns").append(Object.assign(question, { className: "question", dir: "auto" }), reply.node);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  setAnswering(new AbortController());
  const request = {
    model: model.id,
    messages: [...thisChat, asked],
    chat_template_kwargs: { enable_thinking: byId("think").checked },
  };
  try {
    for await (const chunk of api.chat(request, answering.signal)) reply.push(chunk);
    reply.end();
  } catch (error) {
    reply.end(error);
  }
  // A question with no answer stays out of the history, or one that was refused would have every later one refused.
  if (reply.content) thisChat.push(asked, { role: "assistant", content: reply.content });
  setAnswering(null);
}

function setAnswering(controller) {
  answering = controller;
  byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
}

function keepingTheEndInView(change) {
  const scroller = byId("scroller");
  const isAtTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
  change();
  if (isAtTheEnd) scroller.scrollTop = scroller.scrollHeight;
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = byId("message").value.trim();
  if ((!text && tray.isEmpty) || !model || answering) return;
  byId("message").value = "";
  byId("message").focus();
  send(text, tray.take());
};

document.onpaste = (event) => tray.add(event.clipboardData.files);

document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};

document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  tray.add(event.dataTransfer.files);
};

byId("message").onkeydown = (event) => {
  if (event.key === "Escape") answering?.abort();
  // In an input method, Enter picks a word.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};

byId("stop").onclick = () => answering?.abort();

byId("new").onclick = () => {
  answering?.abort();
  history = [];
  tray.take();
  byId("turns").replaceChildren();
  byId("message").focus();
};

connect();
