// The lists of a daemon, a publisher and a follower, each read by the code that reads it at a start.
import assert from 'node:assert/strict'
import { mkdirSync, readdirSync, readlinkSync, rmSync, writeFileSync } from 'node:fs'
import { mkdir, writeFile } from 'node:fs/promises'
import { hostname } from 'node:os'
import { dirname, join } from 'node:path'
import { StateFolder } from '../../../dist/channel/folder.js'
import { FollowerFolder } from '../../../dist/channel/follower-folder.js'
import { readPublisherState } from '../../../dist/channel/publish/publisher-folder.js'
import { idOf, ownChannel, signVersion, spellVersion } from '../../../dist/channel/record.js'
import { DaemonFolder } from '../../../dist/daemon/folder.js'
import { readChannels, readHoldings } from '../../../dist/daemon/lists.js'
import { takes } from '../../../dist/daemon/orders.js'
import { RecordFile } from '../../../dist/store/record-file.js'
import { SignedEntry } from '../../../dist/team/wire.js'
import { jsonwise } from '../mutate.js'
import { json, MANIFEST, SECRET } from './samples.js'

const ROOT = String(MANIFEST.root)
const CHANNEL = ownChannel(SECRET)
const { signal } = new AbortController()
const signed = (number) => spellVersion(signVersion(CHANNEL, { number, root: MANIFEST.root, metadata: {} }))
const ENTRY = SignedEntry.encode({ body: Buffer.from('{"lacks":["b"]}'), signature: new Uint8Array(4) })
const entries = [Buffer.from(ENTRY).toString('base64')]
const HOLDINGS = [
  { order: { kind: 'share', path: '/a', include: ['*'], public: true }, path: '/a', root: ROOT, wasHeld: true },
  { order: { kind: 'fetch', model: ROOT, exclude: ['b'] }, path: `/moved/${ROOT}`, root: ROOT, entries },
  { order: { kind: 'fetch', model: ROOT, dir: '/b', tensors: ['w'] }, path: '/b', root: ROOT, stamps: ['1:2:3:4 a'] },
  { order: { kind: 'hub', name: 'hf://org/name' }, name: 'hf://org/name', path: 'hf://org/name', place: 'p', entries },
]

function stored(path, seed, check) {
  const read = async (bytes) => {
    await mkdir(dirname(path), { recursive: true })
    await writeFile(path, bytes).then(check)
  }
  return { read, seeds: [json(seed)], mutate: jsonwise, codes: ['DAMAGED', 'UNSUPPORTED_FORMAT'], cost: 4 }
}

export const DAEMON_LISTS = {
  'daemon-holdings'(dir) {
    const [file, models] = [new RecordFile(join(dir, 'holdings.json')), join(dir, 'models')]
    return stored(file.path, { format: 1, holdings: HOLDINGS }, async () => {
      for (const record of await readHoldings(file, models)) {
        const { order, path } = record
        assert.equal(typeof path, 'string')
        assert.equal(typeof takes(record, 'a'), 'boolean')
        if (order.kind === 'fetch' && order.dir === undefined) assert.equal(dirname(path), models)
      }
    })
  },
  'daemon-channels'(dir) {
    const file = new RecordFile(join(dir, 'channels.json'))
    return stored(file.path, { format: 1, channels: [{ name: 'a' }, { name: 'b', keyFile: '/key' }] }, async () => {
      for (const { name, keyFile = '' } of await readChannels(file))
        assert.deepEqual([typeof name, typeof keyFile], ['string', 'string'])
    })
  },
  'daemon-host'(dir) {
    const path = join(dir, 'daemons', 'other', 'host.json')
    const target = stored(path, { format: 1, host: `not-${hostname()}`, machine: '0f' }, async () => {
      const folder = await DaemonFolder.claim(dir, signal)
      await folder.release()
      assert.deepEqual([dirname(folder.path), readdirSync(join(dir, 'daemons'))], [join(dir, 'daemons'), ['other']])
    })
    // Whatever another host has stored, this one starts.
    return { ...target, codes: [], cost: 10 }
  },
  'publisher-state'(dir) {
    const versions = [2, 3].map((number) => ({ signed: signed(number), folder: String(number).repeat(16) }))
    const target = stored(
      join(dir, 'channel.json'),
      { format: 1, name: 'a', highest: 3, keep: 2, versions },
      async () => {
        const folder = await StateFolder.lock(dir, signal, String)
        const { highest, keep, copies } = await readPublisherState(folder, CHANNEL).finally(() => folder.close())
        assert(Number.isSafeInteger(highest) && keep >= 1)
        for (const copy of copies) assert(copy.record.number <= highest && dirname(join(dir, copy.folder)) === dir)
      },
    )
    return { ...target, cost: 10 }
  },
  'follower-state'(dir) {
    const record = { format: 1, channel: idOf(CHANNEL), seen: signed(4), versions: [signed(2), signed(3)], handled: 2 }
    const own = join(dir, 'versions', '1', 'notes')
    const target = stored(join(dir, '.tensorswap', 'channel.json'), record, async () => {
      rmSync(join(dir, 'current'), { force: true })
      const shelf = await FollowerFolder.open(dir, CHANNEL, { signal, overwrite: false, onWarning: () => {} })
      await shelf.tidy([]).finally(() => shelf.close())
      const numbers = shelf.versions.map(({ number }) => number)
      if (numbers.length > 0) assert.equal(readlinkSync(join(dir, 'current')), `versions/${Math.max(...numbers)}`)
      assert(Number.isSafeInteger(shelf.handled))
      assert.deepEqual(readdirSync(dirname(own)), ['notes'])
    })
    mkdirSync(dirname(own), { recursive: true })
    writeFileSync(own, 'mine')
    return { ...target, codes: [...target.codes, 'BAD_PATH'], cost: 20 }
  },
}
