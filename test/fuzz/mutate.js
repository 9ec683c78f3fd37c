// Each mutator takes bytes and dice, and returns other bytes. Those that know a format mostly keep to it.
import { seededRandom } from '../support/random.js'

export class Dice {
  constructor(seed) {
    this.random = seededRandom(seed)
  }

  below(count) {
    return Math.floor(this.random() * count)
  }

  oneIn(count) {
    return this.below(count) === 0
  }

  pick(items) {
    return items[this.below(items.length)]
  }
}

const EDGES = [0, 1, 2, 127, 128, 255, 256, 65_535, 2 ** 20, 2 ** 20 + 1, 2 ** 31 - 1, 2 ** 31, 2 ** 32 - 1]
const COUNTS = [...EDGES, 2 ** 32, 2 ** 40, 2 ** 53 - 1, 2 ** 53, 2 ** 63]
/** Enough to overflow a stack, and to show a cost that is quadratic. */
const MANY = 20_000
const WORDS = [
  ...'\0\n\r\t "\'\\/.,:;-*?[]{}!@%=+#09aZé\u2028\ufeff😀',
  ...'.. ... -> %00 %ff %2e%2e \\u0000 \\ud800 1e999 -1 0.5 null __proto__ constructor'.split(' '),
  '9'.repeat(400),
]
const VALUES = [
  null,
  true,
  false,
  -1,
  0.5,
  '',
  'x',
  '__proto__',
  [],
  {},
  [null],
  [[]],
  { toString: 0 },
  { length: 1e9 },
]

function spliced(bytes, at, count, ...pieces) {
  return Buffer.concat([bytes.subarray(0, at), ...pieces, bytes.subarray(at + count)])
}

function repeated(bytes, dice) {
  const times = dice.oneIn(20) ? Math.ceil((3 * MANY) / (bytes.length + 1)) : 2
  return Buffer.alloc(bytes.length * times, bytes.length > 0 ? bytes : 0)
}

export function bytewise(bytes, dice) {
  // Counts and lengths gather at the two ends.
  const near = dice.below(Math.min(bytes.length, 32))
  const at = dice.pick([near, Math.max(0, bytes.length - 1 - near), dice.below(bytes.length), dice.below(bytes.length)])
  const span = 1 + dice.below(16)
  const edge = Buffer.from(Uint32Array.of(dice.pick(EDGES)).buffer)
  return dice.pick([
    () => spliced(bytes, at, 1, Buffer.of(bytes[at] ^ (1 << dice.below(8)))),
    () => spliced(bytes, at, 1, Buffer.of(bytes[at] + dice.pick([-1, 1]))),
    () => spliced(bytes, at, dice.below(2), Buffer.of(dice.below(256))),
    () => spliced(bytes, at - (at % 4), 4, edge),
    () => spliced(bytes, at, 2, edge.subarray(0, 2)),
    () => spliced(bytes, at, dice.oneIn(4) ? bytes.length : span),
    () => spliced(bytes, at, span, repeated(bytes.subarray(at, at + span), dice)),
    () => spliced(bytes, at, span, bytes.subarray(dice.below(bytes.length)).subarray(0, span)),
  ])()
}

export function textwise(bytes, dice) {
  if (dice.oneIn(3)) return bytewise(bytes, dice)
  const word = Buffer.from(dice.pick(WORDS))
  return spliced(bytes, dice.below(bytes.length + 1), dice.below(3), dice.oneIn(4) ? repeated(word, dice) : word)
}

function otherValue(value, dice) {
  if (typeof value === 'object' && value !== null && Object.keys(value).length > 0 && !dice.oneIn(8)) {
    const entries = Object.entries(value)
    const at = dice.below(entries.length)
    if (dice.oneIn(10)) entries.splice(at, 1)
    else if (dice.oneIn(9)) entries.push([otherValue(entries[at][0], dice), entries[at][1]])
    else entries[at][1] = otherValue(entries[at][1], dice)
    return Array.isArray(value) ? entries.map(([, item]) => item) : Object.fromEntries(entries)
  }
  if (dice.oneIn(3)) return dice.pick([...VALUES, [value]])
  if (typeof value === 'string') return textwise(Buffer.from(value), dice).toString()
  return typeof value === 'number' && dice.oneIn(2) ? value + dice.pick([-1, 1]) : dice.pick(COUNTS)
}

export function jsonwise(bytes, dice) {
  if (dice.oneIn(5)) return textwise(bytes, dice)
  try {
    const text = JSON.stringify(otherValue(JSON.parse(bytes), dice))
    return Buffer.from(dice.oneIn(50) ? text.replace(/\[\]|null/, '['.repeat(MANY) + ']'.repeat(MANY)) : text)
  } catch {
    return textwise(bytes, dice)
  }
}

export function varint(value) {
  const bytes = []
  let rest = BigInt(value)
  for (; rest >= 128n; rest >>= 7n) bytes.push(Number(rest & 127n) | 128)
  return Buffer.of(...bytes, Number(rest))
}

export const delimited = (bytes) => Buffer.concat([varint(bytes.length), bytes])

/** Protobuf's fields as `{ start, valueAt, end, type }`, and none if it is not protobuf. */
export function fieldsOf(bytes) {
  const fields = []
  let at = 0
  const read = () => {
    let value = 0
    for (let shift = 0; at < bytes.length; shift += 7) {
      value += (bytes[at] & 127) * 2 ** shift
      if (bytes[at++] < 128) return value
    }
    return Number.NaN
  }
  while (at < bytes.length) {
    const [start, type, tagEnd] = [at, read() % 8, at]
    const length = type === 2 ? read() : ({ 1: 8, 5: 4 }[type] ?? (type === 0 ? 0 * read() : Number.NaN))
    if (!(at + length <= bytes.length)) return []
    fields.push({ start, tagEnd, valueAt: at, end: at + length, type })
    at += length
  }
  return fields
}

/** Changes one field at any depth, and mends the lengths around it. */
export function protowise(bytes, dice) {
  const field = dice.pick(fieldsOf(bytes))
  if (field === undefined || dice.oneIn(10)) return (bytes[0] === 0x7b ? jsonwise : bytewise)(bytes, dice)
  const { start, tagEnd, valueAt, end, type } = field
  if (dice.oneIn(10)) return spliced(bytes, start, end - start)
  if (dice.oneIn(10)) return spliced(bytes, start, end - start, repeated(bytes.subarray(start, end), dice))
  if (dice.oneIn(10)) return spliced(bytes, start, tagEnd - start, varint(8 * dice.below(42) + type))
  const value = {
    0: () => varint(dice.oneIn(2) ? dice.pick(COUNTS) : dice.below(8)),
    1: () => Buffer.from(Float64Array.of(dice.pick([Number.NaN, -1, 0.5, 1 / 0, ...COUNTS])).buffer),
    2: () => delimited(protowise(bytes.subarray(valueAt, end), dice)),
    5: () => Buffer.alloc(4, dice.below(256)),
  }[type]()
  return spliced(bytes, tagEnd, end - tagEnd, value)
}

/** Several byte strings as one input, which `protowise` can take apart. */
export const listOf = (items) => Buffer.concat(items.flatMap((item) => [Buffer.of(10), delimited(item)]))
export const itemsOf = (bytes) => fieldsOf(bytes).map(({ valueAt, end }) => bytes.subarray(valueAt, end))

/** Pieces of sizes that follow from the bytes, as a socket might cut them. */
export function* piecesOf(bytes) {
  for (let at = 0, size = 0; at < bytes.length; at += size) {
    size = 1 + (bytes[at] % 7) + (at >> 2)
    yield bytes.subarray(at, at + size)
  }
}
