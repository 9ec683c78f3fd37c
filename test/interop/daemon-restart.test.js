// The daemon runs in this process here, which spares a process for each command.
import { EventEmitter, getEventListeners } from 'node:events'
import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test, vi } from 'vitest'
import { askDaemon, serveControl } from '../../dist/daemon/control-socket.js'
import { Daemon } from '../../dist/daemon/daemon.js'
import { eventually } from '../daemon/start-daemon.js'
import { folderOf, MIB } from '../support/folders.js'
import { startLocalPeer, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

async function start(folder, prepare = () => {}) {
  const peer = await startLocalPeer({ home: folder, waitMs: 600_000 }, { isDaemon: true })
  prepare(peer)
  const daemon = new Daemon(peer, folder, () => {})
  onTestFinished(() => daemon.stop())
  await daemon.restore()
  const add = (order) => daemon.add(order, false, () => {})
  const states = () => daemon.status().models.map(({ state }) => state)
  return { peer, daemon, add, states, stop: () => daemon.stop().then(() => peer.stop()) }
}

test('a restart checks a few models at a time, and repairs that wait for a peer hold nobody up', async () => {
  const [folder, sharer] = [scratch(), await startPeer()]
  const first = await start(folder)
  for (let count = 0; count < 5; count++) {
    const { ticket } = await sharer.share(folderOf({ a: `fetched ${count}` }))
    writeFileSync(join((await first.add({ kind: 'fetch', model: ticket })).path, 'a'), 'damaged')
  }
  for (let count = 0; count < 20; count++) await first.add({ kind: 'share', path: folderOf({ a: `${count}` }) })
  await Promise.all([first.stop(), sharer.stop()])

  let [running, most] = [0, 0]
  const second = await start(folder, (peer) => {
    const share = peer.share.bind(peer)
    vi.spyOn(peer, 'share').mockImplementation((...args) => {
      most = Math.max(most, ++running)
      return share(...args).finally(() => running--)
    })
  })
  await eventually(() => expect(second.daemon.phase).toBe('ready'))
  expect(second.states()).toEqual([...Array(5).fill('fetching'), ...Array(20).fill('held')])
  expect(most).toBeLessThanOrEqual(4)
})

test('what a folder held is served again after a restart, until the add that replaces it has succeeded', async () => {
  const [folder, dir] = [scratch(), scratch()]
  const first = await start(folder)
  await first.add({ kind: 'fetch', model: (await (await startPeer()).share(folderOf({ a: '1' }))).ticket, dir })
  const source = await ScriptedPeer.start({ a: seededBytes(2 * MIB, 1) }, { allowance: 0 })
  const adding = expect(first.add({ kind: 'fetch', model: source.ticket, dir })).rejects.toThrow(/is stopping/)
  await eventually(() => expect(first.daemon.status().models[1]?.totalBytes).toBe(2 * MIB))
  await Promise.all([first.stop(), adding])

  source.held.clear()
  const second = await start(folder)
  await eventually(() => expect(second.states()).toEqual(['held', 'fetching']))
  source.allow()
  await eventually(() => expect(second.daemon.status().models).toMatchObject([{ state: 'held', totalBytes: 2 * MIB }]))
})

test("a model that is on no list is shown and can be removed, and the user's paths cannot", async () => {
  const folder = folderOf({ 'models/bafylost/weights.bin': 'weights', 'notes/a': 'mine' })
  const { daemon } = await start(folder)
  expect(await daemon.copies()).toEqual([{ kind: 'model', path: join(folder, 'models/bafylost'), bytes: 7 }])
  for (const path of ['../notes', join(folder, 'notes'), ''])
    await expect(daemon.remove(path)).rejects.toMatchObject({ code: 'NOT_FOUND' })
  expect((await daemon.remove('bafylost')).left).toEqual([join(folder, 'models/bafylost/weights.bin')])
  await daemon.remove('bafylost', true)
  expect([await daemon.copies(), readFileSync(join(folder, 'notes/a'), 'utf8')]).toEqual([[], 'mine'])
})

test("a channel that the daemon serves is no mere copy, but its folder's path removes it too", async () => {
  const { daemon } = await start(scratch())
  await daemon.channels.publish({ name: 'policy', path: folderOf({ a: '1' }) })
  expect(await daemon.copies()).toEqual([])
  await daemon.remove(daemon.channels.paths[0])
  expect([daemon.status().channels, await daemon.copies()]).toEqual([[], []])
})

test('add tells its caller what was left out or moved aside, and a request leaves no listener', async () => {
  const [folder, dir] = [scratch(), scratch()]
  const { peer, daemon } = await start(folder)
  const [socket, { signal }] = [join(folder, 'sock'), new AbortController()]
  const lent = { peer, keptFolder: join(folder, 'kept'), warnings: new EventEmitter() }
  onTestFinished(await serveControl(socket, daemon, lent))
  const add = (order) => askDaemon(socket, { command: 'add', order, newSecret: false }, signal)
  const { ticket, warnings } = await add({ kind: 'share', path: folderOf({ a: '1', '.env.local': 'A=1' }) })
  expect(warnings).toEqual([expect.stringContaining('.env.local')])
  await add({ kind: 'fetch', model: ticket, dir })
  folderOf({ a: 'edited' }, dir)
  expect((await add({ kind: 'fetch', model: ticket, dir })).warnings).toEqual([expect.stringContaining('moved to')])
  expect(getEventListeners(signal, 'abort')).toEqual([])
})
