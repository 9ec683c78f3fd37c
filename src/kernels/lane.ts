// The types of the addon's lane, which runs TLS and the frame loop on a socket. `native/lane-host.cc` makes these calls.

/** What takes a lane's frames of blocks. */
export interface BlockSink {
  /** Undefined while no frame is expected. It is asked until it gives one. Without digests, no frame is verified. */
  table(): { lengths: Uint32Array; digests: Uint8Array | undefined; hashWays: number } | undefined
  /** Room for the largest payload. It comes back with its frame. */
  buffer(): Uint8Array
  /** The words are those of the heading's entries. A frame is verified if all of its blocks have matched their hashes. */
  frame(words: number[], buffer: Uint8Array, payloadBytes: number, isCoded: boolean, isVerified: boolean): void
  /** Follows the frames of one turn. The bytes may be part of a frame. It is idle if the socket has no more. */
  heard(bytes: number, isIdle: boolean): void
}

/** What takes a lane's frames for a group. */
export interface RoundSink<Frame extends { bytes: Uint8Array } = { bytes: Uint8Array }> {
  /** Room for a frame of this length. It comes back in one call of `frame` or `drop`. */
  take(length: number): Frame
  frame(frame: Frame): void
  drop(frame: Frame): void
  heard(bytes: number): void
}

export interface LaneEvents {
  open(): void
  /** The kernel has taken so many more pieces. */
  sent(count: number): void
  /** Called once, and last. The problem is empty if either end closed the lane. */
  closed(problem: string, isViolation: boolean): void
}

export const LANE_KINDS = { blocks: 0, rounds: 1, roundsOnThread: 2 }

/** No method calls the handler before it has returned. */
export interface AddonLane {
  /**
   * Queues the pieces, which the caller keeps alive and unchanged until they are counted as sent or the lane has closed.
   * Returns how many have been sent meanwhile, which `sent` does not count again.
   */
  write(pieces: Uint8Array[]): number
  /** Closes the sending half once all that is queued has gone. */
  end(): void
  destroy(): void
}

/** It takes over the descriptor of a connected socket, from which `hello` has already been read. */
export type AddonLaneClass = new (
  fd: number,
  isServer: boolean,
  identity: Uint8Array,
  key: Uint8Array,
  hello: Uint8Array,
  kind: number,
  handler: LaneEvents & (BlockSink | RoundSink),
) => AddonLane
