import type { Session } from '../session/admission.js'
import type { LaneKey } from '../session/wire.js'
import type { LaneAddress } from './socket.js'

const CONNECT_MS = 1500

/** Where to dial the lane that the other side has offered, or else why that cannot be done. */
export function laneAddress(
  { remoteIp: host }: Session,
  port: number,
  key: LaneKey | undefined,
  roundTripMs = 0,
): LaneAddress | string {
  if (host === undefined) return 'the connection is not direct'
  if (key === undefined || port < 1 || port > 65_535) return 'there is no lane port'
  return { ...key, key: Uint8Array.from(key.key), host, port, connectMs: CONNECT_MS + 4 * roundTripMs }
}
