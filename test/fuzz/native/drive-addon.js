// Calls every export of an addon with arguments that are nearly right. Usage: drive-addon ADDON SEED ROUNDS SECONDS
import assert from 'node:assert/strict'
import { closeSync, ftruncateSync, openSync, unlinkSync } from 'node:fs'
import { createRequire } from 'node:module'
import { seededBytes } from '../../support/random.js'
import { Dice } from '../mutate.js'
import { driveLanes } from './drive-lanes.js'

const [path, seed, rounds, seconds] = process.argv.slice(2)
const addon = createRequire(import.meta.url)(path)
const dice = new Dice(seed)
const NOISE = seededBytes(1 << 16, seed)
const FILE_BYTES = 8192
const fd = openSync(`${path}.mapped`, 'w+')
// A deleted file cannot get a name again, so no path that is given to nameDescriptor makes a file.
unlinkSync(`${path}.mapped`)
ftruncateSync(fd, FILE_BYTES)

/** It ends where its allocation does, so that the sanitizer sees one byte too many, and starts at any alignment. */
function view(length, Kind = dice.oneIn(8) ? SharedArrayBuffer : ArrayBuffer) {
  const bytes = new Uint8Array(new Kind(length + dice.pick([0, dice.below(32)])))
  bytes.set(NOISE.subarray(dice.below(1024)).subarray(0, bytes.length))
  return bytes.subarray(bytes.length - length)
}

function detached() {
  const bytes = view(64, ArrayBuffer)
  structuredClone(bytes.buffer, { transfer: [bytes.buffer] })
  return bytes
}

const NUMBERS = [-1, -0, 0.5, Number.NaN, Number.POSITIVE_INFINITY, 1e300, 2 ** 31, 2 ** 32, 2 ** 53 - 1, 2 ** 64]
const STRANGERS = [undefined, null, '1', 1n, {}, [1], Symbol.iterator, new ArrayBuffer(8), new Float64Array(4)]

function spoiled(value, all) {
  if (dice.oneIn(4)) return dice.pick(STRANGERS)
  // Any other small number might be a descriptor that Node is using.
  if (typeof value === 'number') return value === fd || dice.oneIn(2) ? dice.pick(NUMBERS) : value + dice.below(5) - 2
  const other = dice.pick(all.filter(ArrayBuffer.isView))
  if (other?.buffer.byteLength && dice.oneIn(2)) return new Uint8Array(other.buffer)
  return dice.pick([detached, () => view(0), () => view(Math.max(0, (value?.length ?? 0) - 1))])()
}

const size = () => dice.pick([dice.below(9), 254 + dice.below(5), dice.below(3000)])
const bytesOf = (format, count) => (format === 3 ? Math.ceil(count / 256) * 260 : count * (format === 0 ? 4 : 2))
const float = () => dice.pick([1, 0, 3, ...NUMBERS])
const weights = (length) => view(length).map((byte, at) => (at % 2 ? 0x3c - (byte & 3) : byte))

function terms(count) {
  const term = (at = dice.below(9), format = dice.below(4)) => [view(at + bytesOf(format, count)), at, format, float()]
  return Array.from({ length: dice.below(4) }, () => term()).flat()
}

const toSum = (n, at, to = dice.below(3)) => [n, float(), view(at + bytesOf(to, n)), at, to, ...terms(n)]

function toQuantise(n, at) {
  const owed = dice.oneIn(2) ? undefined : view(at + 4 * n)
  return [n, float(), view(at + bytesOf(3, n)), at, owed, float(), view(at + 4 * n), at, ...terms(n)]
}

/** The same call for each instruction set. */
const by = (name, sets, call) => Object.fromEntries(sets.map((set) => [`${name}By${set}`, call]))
const FLOAT_SETS = ['Avx512', 'Avx2', 'Neon']
const CRC32_SETS = ['Vpclmul', 'Pclmul', 'Arm']

function coded(encode, length) {
  const room = view(2 * length + 256)
  const exact = view(encode(room))
  exact.set(room.subarray(0, exact.length))
  if (dice.oneIn(2)) exact[dice.below(exact.length)] ^= 1 << dice.below(8)
  return exact
}

const lent = view(100, ArrayBuffer)
const token = addon.lend(lent)

function toHash(_, half) {
  const lengths = new Uint32Array(new ArrayBuffer(64 * half), 0, 2 * half)
  lengths.set(Array.from(lengths, size))
  const batchOf = (some) => view(some.reduce((sum, length) => sum + length, 0))
  return [lengths, view(64 * half), batchOf(lengths.subarray(0, half)), batchOf(lengths.subarray(half))]
}

/** Valid arguments for each export, given a size and an offset. */
const CALLS = {
  encodeFloats: (n) => [weights(n), 1 + dice.below(4), view(dice.below(2 * n + 256))],
  decodeFloats: (n) => [coded((room) => addon.encodeFloats(weights(n), 1 + dice.below(4), room), n), view(n)],
  discardPages: (n) => [view(n)],
  encodeDelta: (n) => [view(n), view(n), dice.below(5), view(dice.below(2 * n + 256))],
  applyDelta: (n) => [coded((room) => addon.encodeDelta(view(n), view(n), 1 << dice.below(3), room), n), view(n)],
  ...by('crc32', CRC32_SETS, (n, at) => [view(at + n), at, at + n, dice.below(2 ** 32)]),
  ...by('copyWithCrc32', CRC32_SETS, (n, at) => [view(n), view(at + n), at, dice.below(2 ** 32)]),
  updateCrc32c: (n) => [new Uint32Array(new ArrayBuffer(8)), view(n)],
  updateCrc64Nvme: (n) => [new Uint32Array(new ArrayBuffer(8)), view(n)],
  hashBlocks: toHash,
  ...by('sum', FLOAT_SETS, toSum),
  ...by('quantise', FLOAT_SETS, toQuantise),
  lend: (n) => [view(n)],
  borrow: () => [token],
  giveBack: () => [addon.borrow(token)],
  takeBack: () => [addon.lend(lent)],
  mapDescriptor: () => [fd, FILE_BYTES - dice.below(2)],
  unmap: (_, at) => [addon.mapDescriptor(fd, FILE_BYTES).subarray(at)],
  adviseHugePages: (n) => [view(n)],
  duplicateDescriptor: () => [fd],
  startWriteback: (n, at) => [fd, at, n],
  writeInTurn: (n, at) => [fd, view(n), at],
  readUncached: (n, at) => [fd, view(n), at],
  isOnlyDescriptor: () => [fd],
  nameDescriptor: () => [fd, `${path}.named`],
  limitUnsent: (n) => [fd, n + 1000],
  limitRate: (n) => [fd, n],
  preferBbr: () => [fd],
  restartBbr: () => [fd],
  tcpState: () => [fd],
}
const AFTER = {
  lend: (made) => addon.takeBack(made),
  borrow: (made) => addon.giveBack(made),
  mapDescriptor: (made) => addon.unmap(made.fill(1)),
  duplicateDescriptor: closeSync,
}

const functions = { ...addon }
for (const { name, ways, hashBlocks } of addon.hashKernels) {
  functions[`${name} x${ways}`] = hashBlocks
  CALLS[`${name} x${ways}`] = toHash
}
delete functions.Lane
if (addon.startJobQueue) {
  // A queue's threads never end, so there is one queue, and the calls are its jobs.
  const queue = addon.startJobQueue(2, () => {})
  functions.startJobQueue = (...given) => {
    const numbers = given.filter((each) => typeof each === 'number')
    const arrays = given.filter((each) => typeof each !== 'number')
    queue.add(Float64Array.from(numbers), arrays)
    while (queue.takeOutcomes().length === 0);
    return arrays
  }
  CALLS.startJobQueue = (n, at, from = dice.below(4), to = dice.below(4)) => {
    const range = (format) => [view(at + bytesOf(format, n)), at]
    const chunks = (count) => (count > 0 ? [1, view(at + 4 + n), at + 4, at] : [0])
    const feedback = to === 3 ? [float(), ...range(0), 1, ...range(0)] : []
    const pass = [n, float(), to, ...range(to), 1, from, float(), ...range(from), ...feedback]
    return [1, ...chunks(Number(dice.oneIn(4))), 1, ...pass, ...chunks(1)]
  }
}
const names = Object.keys(functions).filter((name) => typeof functions[name] === 'function')
for (const name of names) assert(name in CALLS, `${name} is exported, but has no entry in CALLS`)
const accepted = Object.fromEntries(names.map((name) => [name, 0]))
const end = Date.now() + 1000 * seconds
let tried = 0
for (; tried < rounds && Date.now() < end; tried++) {
  const name = names[tried % names.length]
  const valid = CALLS[name](size(), dice.below(9))
  const given = [...valid]
  for (let count = dice.below(3), at = 0; count > 0; count--) {
    at = dice.below(given.length)
    given[at] = spoiled(valid[at], valid)
  }
  if (name === 'takeBack' && given[0] === token) continue
  let made
  try {
    made = functions[name](...given)
  } catch (error) {
    assert(error instanceof Error)
    continue
  } finally {
    if (name === 'unmap') addon.unmap(valid[0])
  }
  accepted[name]++
  AFTER[name]?.(made)
}
for (const name of names) assert(accepted[name] > 0, `no call of ${name} was accepted`)
await driveLanes(addon, dice, 90)
console.log(JSON.stringify({ tried, accepted: Object.values(accepted).reduce((sum, count) => sum + count) }))
