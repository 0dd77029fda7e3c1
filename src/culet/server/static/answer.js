// Asks the model for the answer to a conversation's last shown turn, and writes it into that turn as it streams.

import { chat, countDrafts } from "./api.js";
import { shownTurns } from "./conversation.js";
import { formatCount } from "./dom.js";
import { kindFault, sizeFault, toContentPart } from "./files.js";

const MIN_TIMED_MS = 5; // Chunks that arrive together say nothing of speed.

export const chosenName = ({ names }, { model }) => (names.includes(model) ? model : names[0]);

// Never rejects: how it ended is in the answer.
export async function fetchAnswer(conversation, connection, signal, onProgress) {
  const turns = shownTurns(conversation);
  const { answer, files } = turns.at(-1);
  const stopped = new Promise((_, reject) => (signal.onabort = reject));
  try {
    const model = await Promise.race([connection.refresh(), stopped]);
    const request = await buildRequest(turns, conversation.settings, model);
    const drafts = () => model.setup.draft_method && countDrafts(signal).catch(() => null);
    const before = await drafts();
    await stream(answer, chat(request, signal), onProgress);
    const after = await drafts();
    if (before && after?.drafted > before.drafted) {
      answer.figures.draftsAccepted = (after.accepted - before.accepted) / (after.drafted - before.drafted);
    }
  } catch (error) {
    answer.ending = signal.aborted ? "stopped" : "failed";
    if (signal.aborted) return;
    answer.error = explain(error, files, connection.model);
    connection.poll();
  }
}

// Every turn that is shown goes in, answered or not.
async function buildRequest(turns, settings, model) {
  const unreadable = turns.at(-1).files.map((file) => kindFault(file, model));
  const blobs = turns.flatMap(({ files }) => files.map(({ blob }) => blob));
  const fault = unreadable.find(Boolean) ?? sizeFault(blobs, model);
  if (fault) throw new Error(`${fault} Edit a message to remove a file.`);

  const messages = settings.system ? [{ role: "system", content: settings.system }] : [];
  for (const { text, files, answer } of turns) {
    const parts = await Promise.all(files.map(toContentPart));
    messages.push({ role: "user", content: parts.length ? [...parts, { type: "text", text }] : text });
    if (answer.text) messages.push({ role: "assistant", content: answer.text });
  }
  const thinking = model.can_think && { chat_template_kwargs: { enable_thinking: Boolean(settings.think) } };
  return { model: chosenName(model, settings), messages, ...settings.sampling, ...thinking };
}

async function stream(answer, chunks, onProgress) {
  const { figures } = answer;
  const sentMs = performance.now();
  let first = null; // The time and the count of tokens when the first came.
  let finishReason = null;
  for await (const { choices, usage } of chunks) {
    answer.text += choices[0]?.delta.content ?? "";
    answer.reasoning += choices[0]?.delta.reasoning ?? "";
    finishReason ??= choices[0]?.finish_reason;
    if (usage.completion_tokens > (figures.tokens ?? 0)) {
      const [ms, tokens] = [performance.now(), usage.completion_tokens];
      first ??= { ms, tokens };
      Object.assign(figures, { tokens, promptTokens: usage.prompt_tokens, firstTokenMs: first.ms - sentMs });
      if (ms - first.ms > MIN_TIMED_MS) figures.tokensPerSecond = (1000 * (tokens - first.tokens)) / (ms - first.ms);
    }
    onProgress();
  }
  answer.ending = finishReason === "length" ? "length" : "complete";
}

// The API names a file by its place in the request, and advises programmers.
function explain({ message, code, param }, files, model) {
  if (param === "max_tokens") {
    return "The token limit does not fit the model's context beside this chat. Lower or clear it in Settings.";
  }
  if (code === "context_length_exceeded") {
    const fault = `This chat does not fit the model's context of ${formatCount(model.max_model_len)} tokens.`;
    return `${fault} Shorten or delete a message, or start a new chat.`;
  }
  const file = files[param?.match(/\.content\[(\d+)\]/)?.[1]];
  return file ? `${message.replace(param, () => file.name)} Edit the message to remove it.` : message;
}
