// Runs an addon's lanes on loopback, with handlers that now and then give wrong buffers or destroy their lane.
import assert from 'node:assert/strict'
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { connect, createServer } from 'node:net'

const BLOCK = Buffer.alloc(20_000, 'block')
const TABLE = {
  lengths: Uint32Array.of(BLOCK.length),
  digests: createHash('sha256').update(BLOCK).digest(),
  hashWays: 16,
}
const BLOCK_FRAME = Buffer.concat([Buffer.from('01000100204e000000000000', 'hex'), BLOCK])
const ROUND_FRAME = Buffer.concat([Buffer.from('244e0000', 'hex'), BLOCK])
const STRANGERS = [undefined, null, 1, {}, new Uint8Array(3), new Float64Array(2 ** 20), { bytes: new Uint8Array(3) }]

async function descriptors(addon, server) {
  const near = connect(server.address().port, '127.0.0.1')
  const [[far]] = await Promise.all([once(server, 'connection'), once(near, 'connect')])
  const fds = [near, far].map((socket) => addon.duplicateDescriptor(socket._handle.fd))
  for (const socket of [near, far]) socket.destroy()
  return fds
}

/** Resolves to the number of frames that this end got. */
function runEnd(addon, dice, fd, isServer, kind) {
  const pieces = Array(dice.below(80)).fill(kind === 0 ? BLOCK_FRAME : ROUND_FRAME)
  const fickle = (value) => {
    if (dice.oneIn(400)) lane.destroy()
    return dice.oneIn(400) ? dice.pick(STRANGERS) : value
  }
  let [count, lane] = [0]
  return new Promise((resolve) => {
    const handler = {
      open() {
        assert.throws(() => lane.write([dice.pick(STRANGERS.slice(0, 4))]), TypeError)
        lane.write(pieces)
        lane.end()
      },
      table: () => (dice.oneIn(10) ? { ...TABLE, digests: dice.pick(STRANGERS) } : TABLE),
      buffer: () => fickle(new Uint8Array(2 ** 21)),
      take: (length) => fickle({ bytes: new Uint8Array(length) }),
      frame: () => fickle(count++),
      drop: fickle,
      heard: fickle,
      sent: fickle,
      closed: () => resolve(count),
    }
    lane = new addon.Lane(fd, isServer, Buffer.from('lane'), TABLE.digests, new Uint8Array(0), kind, handler)
  })
}

export async function driveLanes(addon, dice, pairs) {
  const server = createServer().listen(0, '127.0.0.1')
  await once(server, 'listening')
  const counts = [0, 0, 0]
  for (let pair = 0; pair < pairs; pair++) {
    const kind = pair % counts.length
    const ends = (await descriptors(addon, server)).map((fd, side) => runEnd(addon, dice, fd, side === 1, kind))
    for (const count of await Promise.all(ends)) counts[kind] += count
  }
  server.close()
  assert(Math.min(...counts) > 0, 'a kind of lane delivered no frame')
}
