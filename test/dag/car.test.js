import { CarBufferReader } from '@ipld/car/buffer-reader'
import * as CarBufferWriter from '@ipld/car/buffer-writer'
import { expect, test } from 'vitest'
import { TensorSwapError } from '../../dist/errors.js'
import { decodeCar, encodeCar } from '../support/at-once.js'
import { folder, raw } from './forge.js'
import { build, expectDescribes, MODELS, refusal } from './models.js'

const contents = MODELS.safetensors()
const { manifest } = build(contents)
const car = encodeCar(manifest)

function referenceCar(roots, entries) {
  const writer = CarBufferWriter.createWriter(new ArrayBuffer(4096), { roots })
  for (const entry of entries) writer.write(entry)
  return writer.close()
}

test('a manifest comes back from its CAR, and encodes to the same bytes again', () => {
  expectDescribes(decodeCar(car), contents)
  expect(encodeCar(decodeCar(car))).toEqual(car)
})

test('@ipld/car reads the CAR, and writes the same one', () => {
  expect(CarBufferReader.fromBytes(car).getRoots().map(String)).toEqual([String(manifest.root)])
  expect(referenceCar([manifest.root], manifest.entries())).toEqual(car)
})

test('a CIDv0 root stays one', () => {
  const { cid, bytes } = folder({ a: raw('a') })
  const v0 = referenceCar([cid.toV0()], [{ cid: cid.toV0(), bytes }])
  expect(encodeCar(decodeCar(v0))).toEqual(v0)
})

test('a CAR with two roots is refused', () => {
  const two = referenceCar([manifest.root, manifest.root], manifest.entries())
  expect(() => decodeCar(two)).toThrow(refusal('BAD_MANIFEST', 'one root'))
})

test('a CAR that is cut or changed at any byte is refused', () => {
  for (let at = 0; at < car.length; at++) {
    expect(() => decodeCar(car.subarray(0, at))).toThrow(TensorSwapError)
    expect(() => decodeCar(car.with(at, car[at] ^ 1))).toThrow(TensorSwapError)
  }
})
