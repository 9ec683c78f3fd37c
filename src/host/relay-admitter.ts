// Proving to a relay that a peer is of its team. This is the usual admission, under a key that opens nothing else.
import type { Admitter, Session } from '../session/admission.js'
import { deriveKey } from '../session/secrets.js'

/** It stands where a root would, and no root has these bytes. */
const ABOUT = Buffer.from('relay')

/** What a relay and a member of its team prove to each other. Without a team's key it admits nobody. */
export function relayAdmitter(teamKey: Uint8Array | undefined): Admitter {
  const keys = teamKey === undefined ? [] : [deriveKey(deriveKey(teamKey, 'team', ABOUT), 'proof', ABOUT)]
  return { keys, featuresFor: () => [] }
}

/** Keeps the session open for as long as its connection lasts, since the proof counts only that long. */
export function keepOpen({ stream }: Session, closed: () => void = () => {}): void {
  stream.listen({ message: () => stream.abort("a relay's session carries no messages"), closed })
}
