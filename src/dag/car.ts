// CAR v1 with one root has a header of fixed form. Writing it out saves the 50 ms that @ipld/car takes to import; the
// tests hold both directions to that library.

import type { CID } from 'multiformats/cid'
import { encodingLength } from 'uint8-varint'
import { forEachSliced, type Sliced } from '../slices.js'
import { addressBytes, addressOf, cidOf, readAddress, sameDigest } from './address.js'
import { ManifestCollector } from './collect.js'
import { badManifest } from './limits.js'
import type { Manifest } from './manifest.js'
import { Reader, Writer } from './protobuf.js'

/** The DAG-CBOR of `{ roots: [cid], version: 1 }`, on either side of the CID's length, a zero byte and the CID. */
const BEFORE_ROOT = Buffer.from('\xa2\x65roots\x81\xd8\x2a\x58', 'latin1')
const AFTER_ROOT = Buffer.from('\x67version\x01', 'latin1')

function headerOf(root: Uint8Array): Uint8Array {
  return Buffer.concat([BEFORE_ROOT, Uint8Array.of(root.length + 1, 0), root, AFTER_ROOT])
}

export function* encodeCar(manifest: Manifest): Sliced<Uint8Array> {
  const sections = [[headerOf(manifest.root.bytes)]]
  yield* forEachSliced(manifest.entries(), ({ cid, bytes }) => sections.push([cid.bytes, bytes]))
  const lengths = sections.map((pieces) => pieces.reduce((sum, piece) => sum + piece.length, 0))
  const car = new Writer(lengths.reduce((sum, length) => sum + encodingLength(length) + length, 0))
  for (const [i, pieces] of sections.entries()) {
    car.varint(lengths[i])
    for (const piece of pieces) car.append(piece)
    yield
  }
  return car.bytes
}

/** Trusts the file no more than a peer: every entry is hashed, and must be linked from the root. */
export function* decodeCar(bytes: Uint8Array): Sliced<Manifest> {
  const car = new Reader(bytes)
  const collector = new ManifestCollector(rootOf(car.delimited().rest()))
  while (!car.done) {
    const section = car.delimited()
    const start = section.at
    section.advance(addressBytes(bytes, start))
    const address = readAddress(bytes, start, section.at)
    const entry = section.rest()
    if (!sameDigest(address, addressOf(address.codec, entry))) {
      throw badManifest(`the entry ${cidOf(address)} does not match its hash`)
    }
    collector.add(entry)
    yield
  }
  return yield* collector.finish()
}

function rootOf(header: Uint8Array): CID {
  const root = header.subarray(BEFORE_ROOT.length + 2, -AFTER_ROOT.length)
  if (Buffer.compare(header, headerOf(root)) !== 0) throw badManifest('it is not a CAR v1 file with one root')
  return cidOf(readAddress(root, 0, root.length))
}
