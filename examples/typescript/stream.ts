// One interview of PCM audio, over as many gRPC streams as it takes. See "Resuming" in docs/interviews.md.

import { EventEmitter, once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import type { ProtoGrpcType } from "./generated/vivad.js";
import type { Checkpoint__Output as Checkpoint } from "./generated/vivad/v1/Checkpoint.js";
import type { StreamInterviewRequest as Request } from "./generated/vivad/v1/StreamInterviewRequest.js";
import type { StreamInterviewResponse__Output as Response } from "./generated/vivad/v1/StreamInterviewResponse.js";

// These options match the generated types. The 64-bit fields count bytes and requests, so numbers hold them exactly.
const PROTO = fileURLToPath(new URL("../../../proto/vivad/v1/vivad.proto", import.meta.url));
const definition = loadSync(PROTO, { longs: Number, enums: String, defaults: true, oneofs: true });
const { InferenceService } = (grpc.loadPackageDefinition(definition) as unknown as ProtoGrpcType).vivad.v1;

const CHANNEL: grpc.ChannelOptions = {
  "grpc.max_receive_message_length": -1, // a long answer can pass the default of 4 MiB
  "grpc.keepalive_time_ms": 20_000, // pings find a host that vanished
  "grpc.use_local_subchannel_pool": 1, // each attempt connects at once, with no back-off of gRPC's own
};
const LOST = [grpc.status.UNAVAILABLE, grpc.status.CANCELLED, grpc.status.INTERNAL, grpc.status.UNKNOWN];
// At 16 kHz these are 4 and 35 minutes. A microphone cannot wait, so back-pressure begins only past the first.
const BUFFER_BYTES = 8 * 2 ** 20;
const LIMIT_BYTES = 64 * 2 ** 20;

/** `place` is the offset of the audio's first byte, or another request's number. */
type Kept = { place: number; request: Omit<Request, "audio"> & { audio?: Buffer } };
type Options = { server: string; apiKey: string; retries: number; start: Request["start"] };

export class Interview {
  hasEnded = false;
  private kept: Kept[] = []; // what a new stream would need, in order
  private checkpoint?: Checkpoint;
  private audioBytes = 0;
  private requests = 0;
  private call?: grpc.ClientDuplexStream<Request, Response>; // the stream, from `started` until it breaks
  private readonly signals = new EventEmitter();

  constructor(private readonly options: Options) {}

  /** Sends anything but audio. */
  send(request: Omit<Request, "start" | "audio">): void {
    this.write({ place: this.requests++, request });
  }

  async sendAudio(audio: Buffer): Promise<void> {
    const keptBytes = () => this.audioBytes - (this.checkpoint?.audioOffset ?? 0);
    while (keptBytes() > BUFFER_BYTES && (!this.call || this.call.writableNeedDrain)) await once(this.signals, "room");
    if (keptBytes() > LIMIT_BYTES) throw new Error("the open answer is too long to keep for resuming");
    this.write({ place: this.audioBytes, request: { audio } });
    this.audioBytes += audio.length;
  }

  /** Ends the open answer, and then the events. Nothing more is sent. */
  end(): void {
    this.hasEnded = true;
    this.call?.end();
  }

  /** The events of an unbroken interview, except that an unfinished reply's `text` starts again after `started`. */
  async *events(): AsyncGenerator<Response> {
    let failures = 0;
    let cutOffAnswer: Response | undefined;
    for (;;) {
      try {
        for await (const response of this.stream()) {
          if (response.answer) cutOffAnswer = response.cutOff ? response : undefined;
          if (response.cutOff) continue; // the next stream gives the whole of it
          if (response.answer ?? response.segment) failures = 0;
          yield response;
        }
        return;
      } catch (error) {
        const delayMs = retryDelayMs(error, failures);
        if (delayMs === undefined || failures++ >= this.options.retries) {
          if (cutOffAnswer) yield cutOffAnswer;
          throw error;
        }
        console.error(`(trying again in ${delayMs.toFixed()} ms: ${(error as Error).message})`);
        await sleep(delayMs);
      }
    }
  }

  private async *stream(): AsyncGenerator<Response> {
    const { server, apiKey, start } = this.options;
    const security = server.startsWith("https://") ? grpc.credentials.createSsl() : grpc.credentials.createInsecure();
    const client = new InferenceService(server.replace(/^https?:\/\/|\/$/g, ""), security, CHANNEL);
    const metadata = new grpc.Metadata();
    if (apiKey) metadata.set("authorization", `Bearer ${apiKey}`);
    const call = client.streamInterview(metadata);
    call.on("drain", () => this.signals.emit("room"));
    call.on("error", () => undefined); // the loop throws it, but `cancel` can bring another afterwards
    try {
      call.write({ start: { ...start, resumable: true, checkpoint: this.checkpoint } });
      for await (const response of call as AsyncIterable<Response>) {
        if (response.checkpoint && !response.cutOff) this.moveTo(response.checkpoint);
        if (response.started) {
          this.call = call;
          for (const { request } of this.kept) call.write(request);
          if (this.hasEnded) call.end();
          this.signals.emit("room");
        }
        yield response;
      }
    } finally {
      this.call = undefined;
      call.cancel();
      client.close();
    }
  }

  private write(entry: Kept): void {
    if (this.hasEnded) return;
    this.kept.push(entry);
    this.call?.write(entry.request);
  }

  private moveTo(checkpoint: Checkpoint): void {
    const { audioOffset, requestsRead, pendingRequests } = (this.checkpoint = checkpoint);
    this.kept = this.kept.flatMap(({ place, request }) => {
      if (!request.audio) return place >= requestsRead || pendingRequests.includes(place) ? [{ place, request }] : [];
      const audio = request.audio.subarray(Math.max(audioOffset - place, 0));
      return audio.length > 0 ? [{ place: Math.max(audioOffset, place), request: { audio } }] : [];
    });
  }
}

/** Undefined for an error that a retry cannot cure. Jitter keeps clients from all coming back together. */
function retryDelayMs(error: unknown, failures: number): number | undefined {
  const { code, metadata } = error as Partial<grpc.ServiceError>;
  const pushbackMs = Number(metadata?.get("grpc-retry-pushback-ms")[0]);
  const jitter = 1 + Math.random() / 4;
  if (code === grpc.status.RESOURCE_EXHAUSTED && pushbackMs >= 0) return pushbackMs * jitter;
  return LOST.some((lost) => lost === code) ? Math.min(250 * 2 ** failures, 4000) * jitter : undefined;
}
