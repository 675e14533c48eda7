// An interview with no button. It reads 16 kHz mono PCM from standard input, until that ends or nobody answers.

import { parseArgs } from "node:util";
import { Interview } from "./stream.js";

const INSTRUCTIONS = "You are a job interviewer. Quote the answer's main point, and ask one short follow-up question.";
const FIRST_QUESTION = "Tell me about your work.";
const jsonSchema = JSON.stringify({
  type: "object",
  properties: {
    quote: { type: "string", "x-quote-from": "answer", "x-quote-unit": "sentence" },
    question: { type: "string", minLength: 1, maxLength: 160 },
  },
  required: ["quote", "question"],
  additionalProperties: false,
});

const questions: string[] = []; // a question's id is its place here
const turns = new Map<number, { question?: string; answer: string; quote?: string }>(); // by the answer's index

function ask(live: Interview, question: string): void {
  const chat = [...turns.values(), { question, answer: "" }].flatMap((turn) => [
    { role: "assistant", content: turn.question },
    { role: "user", content: turn.answer }, // vivad fills in the last one
  ]);
  const messages = [{ role: "system", content: INSTRUCTIONS }, ...chat];
  live.send({ reply: { request: { messages, jsonSchema, sampling: { temperature: 0 } } } });
  live.send({ putQuestion: { id: String(questions.length) } });
  questions.push(question);
  console.error(`Q: ${question}`);
}

async function converse(live: Interview): Promise<void> {
  ask(live, FIRST_QUESTION);
  for await (const { answerIndex, answer, reopened, noSpeech, reply } of live.events()) {
    const turn = turns.get(answerIndex);
    if (answer?.transcript?.text) {
      // An answer that reopened comes again, whole, under the same index.
      turns.set(answerIndex, { question: questions[Number(answer.id)], answer: answer.transcript.text });
      console.error(`A: ${answer.transcript.text}`);
    } else if (reopened) {
      console.error("(the answer goes on)"); // a question that was put since is void
    } else if (noSpeech) {
      live.end();
    } else if (reply?.failed) {
      throw new Error(`no next question: ${reply.failed.message}`);
    } else if (reply?.done && turn) {
      if (reply.done.finishReason !== "FINISH_REASON_STOP") throw new Error("the next question was cut short");
      // The other offsets count code points, which `slice` does not.
      const [citation] = reply.done.citations;
      turn.quote = citation && turn.answer.slice(citation.sentenceStartUtf16, citation.sentenceEndUtf16);
      if (!live.hasEnded) ask(live, (JSON.parse(reply.done.text) as { question: string }).question);
    }
  }
}

async function listen(live: Interview): Promise<void> {
  for await (const audio of process.stdin as AsyncIterable<Buffer>) await live.sendAudio(audio);
  live.end();
}

function open(): Interview {
  const text = (fallback: string) => ({ type: "string", default: fallback }) as const;
  const options = { server: text("127.0.0.1:50051"), retries: text("10"), "no-speech-ms": text("10000") };
  const { values } = parseArgs({ options });
  const count = (name: keyof typeof options) => {
    if (!/^\d{1,9}$/.test(values[name])) throw new Error(`--${name} must be a whole number of up to 9 digits`);
    return Number(values[name]);
  };
  const apiKey = process.env.VIVAD_API_KEY?.trim() ?? "";
  if (/[^ -~]/.test(apiKey)) throw new Error("VIVAD_API_KEY must be printable ASCII"); // gRPC's error may quote it
  const format = { encoding: "ENCODING_PCM_S16LE", sampleRate: 16000 } as const;
  const start = { format, turnDetection: { noSpeechMs: count("no-speech-ms") } };
  return new Interview({ server: values.server, apiKey, retries: count("retries"), start });
}

try {
  const live = open();
  const conversation = converse(live);
  await Promise.race([conversation, listen(live).then(() => conversation)]);
} catch (error) {
  console.error(`error: ${(error as Error).message}`);
  process.exitCode = 1;
}
// Standard input may still be open, so the process has to be ended.
process.stdout.write([...turns.values()].map((turn) => JSON.stringify(turn) + "\n").join(""), () => process.exit());
