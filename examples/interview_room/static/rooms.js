// The backend's calls about rooms. Each rejects if the backend does not answer in time.

const PATIENCE_MS = 8000;

function call(method, path, key, body) {
  const headers = { Authorization: `Bearer ${key}` };
  return fetch(path, { method, headers, body, signal: AbortSignal.timeout(PATIENCE_MS) });
}

export const listRooms = (lobbyKey) => call("GET", "/rooms", lobbyKey);
export const createRoom = (lobbyKey, room) => call("POST", "/rooms", lobbyKey, JSON.stringify(room));

// Whether the room is known to be gone.
export async function deleteRoom(recruiterKey) {
  const response = await call("DELETE", "/room", recruiterKey).catch(() => null);
  return [204, 404].includes(response?.status);
}

export function expiry({ running, expires_at }, words) {
  return (running ? words.spared : words.expiry)(new Date(expires_at * 1000));
}
