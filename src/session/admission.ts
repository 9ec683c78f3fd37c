import { TensorSwapError } from '../errors.js'
import type { ConnectionFacts, PeerStream } from '../host/peer-stream.js'
import { MessageStream } from './message-stream.js'
import { includesProof, proofOf } from './secrets.js'
import { AdmissionMessage, type Hello } from './wire.js'

/** Raise it with any change to the wire that the last release would misread. Unlike peers then refuse each other. */
const PROTOCOL_VERSION = 2
const HELLO_MS = 10_000
const GOODBYE_MS = 2000

/** A stream of messages to a peer that has not yet been admitted. */
export interface PeerLink extends ConnectionFacts {
  stream: MessageStream
}

export function linkOf({ raw, release, ...facts }: PeerStream): PeerLink {
  const stream = new MessageStream(raw)
  void stream.gone.then(release)
  return { ...facts, stream }
}

/** A link on which both sides have proved a secret. */
export interface Session extends PeerLink {
  /** The optional features that both sides have. */
  features: ReadonlySet<string>
  /** What the other side said of itself in its hello. */
  remote: { isNeedy: boolean; isRouter: boolean }
}

/** Something that peers are admitted to by proving a secret: a model, a team, a channel, a group or a relay. */
export interface Admitter {
  /** A proof key for each secret that admits. */
  readonly keys: Uint8Array[]
  /** Whether this side wants blocks and has no peer to get them from. A full peer makes room for such a one. */
  readonly isNeedy?: boolean
  /** The optional features that this side offers to that peer. */
  featuresFor?(peerId: string): string[]
}

/** It is the same for a missing model and for a wrong secret, so that a stranger cannot learn what a peer holds. */
export class Refusal extends TensorSwapError {
  readonly isRouter: boolean

  constructor(isRouter: boolean) {
    super('REFUSED', 'it does not share this model, or has a different secret for it')
    this.isRouter = isRouter
  }
}

/** The other side has proved the secret, but speaks another version of the protocol. */
export class VersionMismatch extends TensorSwapError {
  constructor(theirs: number) {
    super('UNSUPPORTED_FORMAT', describeVersions(theirs, PROTOCOL_VERSION))
  }
}

function describeVersions(remote: number, local: number): string {
  const older = remote < local ? 'that peer' : 'this one'
  return `it speaks version ${remote} of the protocol, and this peer version ${local}; upgrade TensorSwap on ${older}`
}

/** Ends the session if the versions differ. The goodbye is worded for the other side, which shows it to its user. */
function refuseOtherVersion(stream: MessageStream, { version = 1 }: Hello): VersionMismatch | undefined {
  if (version === PROTOCOL_VERSION) return undefined
  stream.send(AdmissionMessage, { goodbye: { reason: describeVersions(PROTOCOL_VERSION, version) } })
  // The other side is left to close. If the stream closed first, that would hide the goodbye's reason from its user.
  const timer = setTimeout(() => stream.close('it speaks another version'), GOODBYE_MS).unref()
  stream.listen(() => clearTimeout(timer))
  return new VersionMismatch(version)
}

/** Returns the features that it offers. */
function sendHello(link: PeerLink, admitter: Admitter, proofs: Hello['proofs']): string[] {
  const features = admitter.featuresFor?.(link.remoteId) ?? []
  const needy = admitter.isNeedy ?? false
  link.stream.send(AdmissionMessage, {
    hello: { proofs, features, needy, router: link.isRouter, version: PROTOCOL_VERSION },
  })
  return features
}

function sessionOf(link: PeerLink, ours: string[], { features, needy, router }: Hello): Session {
  const shared = new Set(ours.filter((feature) => features.includes(feature)))
  return { ...link, features: shared, remote: { isNeedy: needy, isRouter: router } }
}

/** The dialer's side. It names no root: only a peer that has the secret can tell what is asked for. */
export async function requestAdmission(link: PeerLink, admitter: Admitter): Promise<Session> {
  const { stream, localId, remoteId } = link
  const proofs = admitter.keys.map((key) => proofOf(key, 'dialer', localId, remoteId))
  const features = sendHello(link, admitter, proofs)
  const { hello, goodbye } = await stream.first(AdmissionMessage, HELLO_MS)
  if (hello && admitter.keys.some((key) => includesProof(hello.proofs, proofOf(key, 'listener', localId, remoteId)))) {
    const mismatch = refuseOtherVersion(stream, hello)
    if (mismatch !== undefined) throw mismatch
    return sessionOf(link, features, hello)
  }
  stream.close('refused')
  throw new Refusal(goodbye?.router ?? false)
}

/** The listener's side. Undefined if the dialer was turned away. */
export async function answerAdmission<Found extends Admitter>(
  link: PeerLink,
  admitters: () => Found[],
): Promise<[Found, Session] | undefined> {
  const { stream, localId, remoteId } = link
  const { hello } = await stream.first(AdmissionMessage, HELLO_MS)
  for (const admitter of admitters()) {
    const key =
      hello && admitter.keys.find((key) => includesProof(hello.proofs, proofOf(key, 'dialer', remoteId, localId)))
    if (hello === undefined || key === undefined) continue
    const features = sendHello(link, admitter, [proofOf(key, 'listener', remoteId, localId)])
    if (refuseOtherVersion(stream, hello) !== undefined) return undefined
    link.admitted()
    return [admitter, sessionOf(link, features, hello)]
  }
  stream.send(AdmissionMessage, { goodbye: { reason: 'refused', router: link.isRouter } })
  stream.close('refused')
  return undefined
}
