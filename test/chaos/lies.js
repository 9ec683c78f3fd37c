// Has this process's peer flip a bit in what it sends, while the file LIE_SWITCH exists. Its lanes must be off.
import '../../dist/promise-shim.js'
import { existsSync } from 'node:fs'
import { Kind } from '../../dist/collective/envelope.js'
import { MessageStream } from '../../dist/session/message-stream.js'

/** Past any heading. */
const PAYLOAD_AT = 2000

function flipped(bytes, at = bytes.length - 1) {
  const copy = Uint8Array.from(bytes)
  copy[at] ^= 1
  return copy
}

function lie(falsify) {
  const { send } = MessageStream.prototype
  MessageStream.prototype.send = function (family, message) {
    const lie = existsSync(process.env.LIE_SWITCH) && falsify(message)
    if (lie) console.log(JSON.stringify({ event: 'lied', about: Object.keys(lie)[0] }))
    send.call(this, family, lie || message)
  }
}

export function lieAboutModels() {
  lie(({ frames, version, piece, manifestPart: part }) => {
    if (frames?.length > PAYLOAD_AT) return { frames: flipped(frames, PAYLOAD_AT) }
    if (version) return { version: { ...version, signature: flipped(version.signature) } }
    if (piece?.deltas.length > 0) return { piece: { ...piece, deltas: flipped(piece.deltas) } }
    if (part) return { manifestPart: { ...part, entries: part.entries.map((entry) => flipped(entry)) } }
  })
}

/** A worker is trusted for its values and its state, so it only spoils chunks after their checksums. */
export function lieAboutChunks() {
  lie(({ frames }) => {
    const isChunk = frames?.length > PAYLOAD_AT && frames[4] === Kind.chunk && frames[3] === 0 && frames[5] < 2
    return isChunk && { frames: flipped(frames, PAYLOAD_AT) }
  })
}
