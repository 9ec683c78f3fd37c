// Lets a test send and receive messages of any feature, without naming their family.
import { existsSync, readdirSync } from 'node:fs'

const source = new URL('../../src/', import.meta.url)
/** The folders of src/ that declare messages. */
export const WIRE_FOLDERS = readdirSync(source).filter((name) => existsSync(new URL(`${name}/wire.proto`, source)))

const modules = await Promise.all(WIRE_FOLDERS.map((folder) => import(`../../dist/${folder}/wire.js`)))
const families = modules.flatMap(Object.entries).flatMap(([name, type]) => (/.Message$/.test(name) ? [type] : []))

function encodeKind([kind, body]) {
  for (const family of families) {
    const bytes = family.encode({ [kind]: body })
    if (bytes.length > 0) return [bytes]
  }
  if (body === undefined) return []
  throw new Error(`no wire.proto has a message called ${kind}`)
}

/** A family that has the kinds of all the others. */
export const AnyMessage = {
  encode: (message) => Buffer.concat(Object.entries(message).flatMap(encodeKind)),
  decode: (bytes) => Object.assign({}, ...families.map((family) => family.decode(bytes))),
}

const WholeMessage = { decode: (bytes) => ({ whole: AnyMessage.decode(bytes) }) }

/** Hands every message of a MessageStream to `onMessage`, as in `{ ping: 1 }`. A later call replaces this one. */
export function listenToAll(stream, onMessage, onClosed) {
  stream.on(WholeMessage, { whole: onMessage })
  stream.listen(onClosed)
}
