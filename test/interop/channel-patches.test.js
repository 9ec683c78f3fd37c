import { closeSync, existsSync, linkSync, openSync, readdirSync, readFileSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test, vi } from 'vitest'
import { PatchWriter } from '../../dist/channel/patch/patch-writer.js'
import { MessageStream } from '../../dist/session/message-stream.js'
import { canTellUse } from '../../dist/store/spare-files.js'
import { eventually } from '../daemon/start-daemon.js'
import { checkpoint, reach } from '../support/channels.js'
import { digestsOf, flipByte, folderOf, MIB } from '../support/folders.js'
import { startLocalPeer } from '../support/peers.js'
import { safetensorsFile } from '../support/safetensors.js'
import { scratch } from '../support/scratch.js'

const WEIGHTS = 'model.safetensors'
/** Of one MiB: a gap of one byte and two of bits, for each hundredth element. */
const DELTA_BYTES = (3 * MIB) / 200

/** Followers that hold the first version and know that of each other, with the lowest id first. */
async function followed(first, count, options = {}) {
  const warnings = []
  const start = () => startLocalPeer({ onWarning: (message) => warnings.push(message) })
  const [publisher, ...peers] = await Promise.all(Array.from({ length: count + 1 }, start))
  peers.sort((a, b) => (a.id < b.id ? -1 : 1))
  const { ticket } = await publisher.publish('policy', first)
  const dirs = peers.map(() => scratch())
  const followers = peers.map((peer, index) => peer.follow(ticket, { dir: dirs[index], ...options }))
  const firsts = await Promise.all(followers.map((follower) => reach(follower, 1)))
  const holders = ({ channels }) => {
    const holding = [...channels.admitters[0].sessions].filter(({ state }) => state.standing?.holds.includes(1))
    return new Set(holding.map(({ session }) => session.remoteId)).size
  }
  await eventually(() => expect([publisher, ...peers].map(holders)).toEqual(Array(count + 1).fill(count)))
  const publish = async (source) => {
    const { version } = await publisher.publish('policy', source)
    const versions = await Promise.all(followers.map((follower) => reach(follower, version)))
    for (const { path } of versions) expect(digestsOf(path)).toEqual(digestsOf(source))
    return versions
  }
  return { publisher, peers, dirs, firsts, warnings, publish }
}

/** Passes what one peer sends on its channel's sessions through `change`, which may also give nothing. */
function tamperWith(peer, change) {
  const { send } = MessageStream.prototype
  for (const { session } of peer.channels.admitters[0].sessions) {
    session.stream.send = (family, message) => {
      const changed = change(message)
      if (changed !== undefined) send.call(session.stream, family, changed)
    }
  }
}

function spyOn(...args) {
  const spy = vi.spyOn(...args)
  onTestFinished(() => spy.mockRestore())
  return spy
}

test('a follower patches before the root is known, hashes nothing again, and gets tied tensors once', async () => {
  const tied = (step) => {
    const data = readFileSync(join(checkpoint(step, 4 * MIB), WEIGHTS)).subarray(-4 * MIB)
    const tensors = ['embed', 'head'].map((name) => ({ name, dtype: 'BF16', shape: [2 * MIB], data }))
    return folderOf({ [WEIGHTS]: safetensorsFile(tensors) })
  }
  const { peers, dirs, publish } = await followed(tied(1), 1)
  const checkFile = spyOn(peers[0].pool, 'checkFile')
  const source = tied(2)
  const patching = join(dirs[0], '.tensorswap/patching')
  const tail = (path) => readFileSync(path).subarray(-8 * MIB)
  const { blocks } = PatchWriter.prototype
  let passedBytes = 0
  spyOn(PatchWriter.prototype, 'blocks').mockImplementation(async function (passed) {
    await blocks.call(this, passed)
    passedBytes += passed.lengths.reduce((sum, length) => sum + length)
    if (passedBytes < passed.size) return
    await eventually(() =>
      expect(tail(join(patching, readdirSync(patching)[0])).equals(tail(join(source, WEIGHTS)))).toBe(true),
    )
  })
  const [{ wireBytes }] = await publish(source)
  expect(passedBytes).toBeGreaterThan(8 * MIB)
  expect(wireBytes).toBeGreaterThan(4 * DELTA_BYTES)
  expect(wireBytes).toBeLessThan(4.2 * DELTA_BYTES)
  expect(checkFile).not.toHaveBeenCalled()
  expect(readdirSync(join(dirs[0], '.tensorswap')).filter((name) => !name.startsWith('lock'))).toEqual(['channel.json'])
})

test('a damaged base, a failed publish, and a follower that lies or stalls cost only time', async () => {
  const step = (number) => checkpoint(number, 4 * MIB)
  const { publisher, peers, dirs, firsts, warnings, publish } = await followed(step(1), 2)
  flipByte(join(firsts[1].path, WEIGHTS), 2 * MIB + 1001)
  const [whole, repaired] = await publish(step(2))
  expect(whole.wireBytes).toBeLessThan(4.2 * DELTA_BYTES)
  expect(repaired.wireBytes - whole.wireBytes).toBeGreaterThan(MIB / 2)
  expect(repaired.wireBytes - whole.wireBytes).toBeLessThan(1.1 * MIB)

  const isPatching = () => dirs.map((dir) => existsSync(join(dir, '.tensorswap/patching')))
  const { blocks } = PatchWriter.prototype
  const failing = spyOn(PatchWriter.prototype, 'blocks').mockImplementation(async function (passed) {
    await blocks.call(this, passed)
    await eventually(() => expect(isPatching()).toEqual([true, true]))
    throw new Error('the trainer has died')
  })
  await expect(publisher.publish('policy', step(9))).rejects.toThrow(/trainer has died/)
  failing.mockRestore()
  await eventually(() => expect(isPatching()).toEqual([false, false]))

  let withheld = 0
  tamperWith(peers[0], (message) => (message.piece ? void withheld++ : message))
  for (const { wireBytes } of await publish(step(3))) expect(wireBytes).toBeLessThan(4.2 * DELTA_BYTES)
  expect(withheld).toBeGreaterThan(0)
  expect(warnings.join()).not.toMatch(/not signed/)

  const spoiled = (piece) => ({ ...piece, deltas: piece.deltas.map((byte, at) => (at === 9 ? byte ^ 1 : byte)) })
  tamperWith(peers[0], (message) => (message.piece ? { piece: spoiled(message.piece) } : message))
  await publish(step(4))
  expect(warnings.join()).toMatch(/sent changes that the channel's key has not signed/)
})

test("a pruned version's file is written over, unless it is still open or has another name", async ({ skip }) => {
  const step = (number) => checkpoint(number, 16 * MIB)
  const { dirs, publish } = await followed(step(1), 1, { keep: 1 })
  if (!(await canTellUse(dirs[0]))) skip()
  const spare = join(dirs[0], '.tensorswap/spare')
  const next = async (number) => {
    const path = join((await publish(step(number)))[0].path, WEIGHTS)
    const { ino, birthtimeNs } = statSync(path, { bigint: true })
    await eventually(() => expect(readdirSync(spare)).toHaveLength(1))
    return { path, file: `${ino} ${birthtimeNs}` }
  }
  const second = await next(2)
  const third = await next(3)
  const fd = openSync(third.path)
  onTestFinished(() => closeSync(fd))
  const fourth = await next(4)
  expect(fourth.file).toBe(second.file)
  const link = join(scratch(), 'mine')
  linkSync(fourth.path, link)
  for (const number of [5, 6]) await publish(step(number))
  expect(readFileSync(fd).equals(readFileSync(join(step(3), WEIGHTS)))).toBe(true)
  expect(readFileSync(link).equals(readFileSync(join(step(4), WEIGHTS)))).toBe(true)
})
