// The messages that the exchange reads and writes. src/swarm/wire.proto encodes them, and docs/formats/protocol.md
// says what each means.

/** Block numbers, as `encodeRuns` packs them. */
export interface Runs {
  runs: Uint8Array<ArrayBuffer>
}

/** The body of each kind of message. */
export interface MessageBodies {
  manifestRequest: boolean
  have: Runs
  lost: Runs & { reason: string }
  spread: Runs
  want: Runs & { priority: number; msLeft?: number; order: number; rerank: boolean }
  cancel: Runs
  leaving: boolean
  release: boolean
  morePeers: boolean
}

export type MessageKind = keyof MessageBodies

/** A message of one kind, such as `{ leaving: true }`. */
export type Message = { [Kind in MessageKind]: Pick<MessageBodies, Kind> }[MessageKind]

/** Where a peer can be dialled. The exchange only compares addresses as text and passes them on. */
export interface PeerAddresses {
  id?: string
  addresses: readonly unknown[]
}
