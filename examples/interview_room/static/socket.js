// A WebSocket that connects again by itself.

const CLOSE_CODES = { 4404: "gone", 4410: "deleted" };
const RETRY_MS = 500;
// The backend sends something every 3 s. A browser can take minutes to notice a dead connection.
const SILENCE_MS = 10_000;

export class Socket {
  #page = crypto.getRandomValues(new Uint32Array(4)).join("-");
  #handlers;
  #socket;
  #timer;
  // Whether a view has come over the present connection.
  online = false;

  // The handlers are onView(view, isFirst), onOffline() and onClosed(how).
  constructor(handlers) {
    this.#handlers = handlers;
    this.#connect();
    // Another link differs only in its fragment, so the browser would not load it.
    addEventListener("hashchange", () => location.reload());
  }

  send(message) {
    if (this.online) this.#socket.send(message);
  }

  close() {
    clearTimeout(this.#timer);
    this.online = false;
    this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
  }

  #connect() {
    this.#socket = new WebSocket(`${location.origin.replace("http", "ws")}${location.pathname}/socket`);
    this.#socket.onopen = () => this.#socket.send(JSON.stringify({ key: location.hash.slice(1), page: this.#page }));
    this.#socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    this.#socket.onclose = ({ code }) => {
      if (!CLOSE_CODES[code]) return this.#retry();
      this.close();
      this.#handlers.onClosed(CLOSE_CODES[code]);
    };
    this.#watch();
  }

  #receive(view) {
    this.#watch();
    if (view === null) return;
    const isFirst = !this.online;
    this.online = true;
    this.#handlers.onView(view, isFirst);
  }

  #watch() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#retry(), SILENCE_MS);
  }

  #retry() {
    this.close();
    this.#timer = setTimeout(() => this.#connect(), RETRY_MS);
    this.#handlers.onOffline();
  }
}
