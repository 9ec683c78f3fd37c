// An installed client outlives upgrades. So the lines that are sent are the samples', and replies may only gain fields.
import { on } from 'node:events'
import { closeSync, ftruncateSync, openSync, readSync, writeSync } from 'node:fs'
import { connect } from 'node:net'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { expect, it, onTestFinished } from 'vitest'
import { FAMILIES } from '../../src/bridge/families.js'
import { startDaemon } from '../daemon/start-daemon.js'
import { folderOf } from '../support/folders.js'
import { cli } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { fieldsOf, foundIn, masked, Samples, unmasked } from './guard.js'
import { MODEL } from './scenario.js'

const samples = new Samples('sockets')

/** `values` are what differs from run to run. `say` resolves to the reply's result. */
function talkOn(socket, values) {
  onTestFinished(() => void socket.destroy())
  const lines = on(
    createInterface({ input: socket.on('error', () => {}) }).on('error', () => {}),
    'line',
    { close: ['close'] },
  )
  const send = (name, message) =>
    socket.write(`${unmasked(samples.get(name, masked(JSON.stringify(message), values)), values)}\n`)
  const receive = async () => {
    const reply = JSON.parse((await lines.next()).value[0])
    return ['progress', 'alive', 'warning'].includes(reply.type) ? receive() : reply
  }
  const say = async (name, message, type = 'result') => {
    send(name, message)
    const reply = await receive()
    expect(reply, name).toMatchObject({ type })
    const fields = fieldsOf(reply).filter((field) => !/gpus|fastPaths/.test(field))
    expect(fields, name).toEqual(expect.arrayContaining(samples.get(`reply to ${name}`, fields)))
    return reply.result
  }
  const call = (name, args, type) => say(name, { id: 1, call: name.split(' ')[0], args }, type)
  return { send, receive, say, call }
}

/** Shared memory, as a client without memfd makes it. */
async function attach({ call }, folder, name) {
  const file = `tensorswap-${seededBytes(16, name).toString('hex')}`
  const fd = openSync(join(folder, file), 'w+')
  onTestFinished(() => closeSync(fd))
  ftruncateSync(fd, 4096)
  const read = (offset, length) => {
    const bytes = new Uint8Array(length)
    readSync(fd, bytes, 0, length, offset)
    return bytes
  }
  return { fd, read, ...(await call(`memory.attach for ${name}`, { name: file })) }
}

it("answers every request on the daemon's socket, and the bridge's calls for weights and channels", async () => {
  const { home } = await startDaemon()
  const values = { source: folderOf(MODEL), dir: scratch() }
  const open = () => talkOn(connect(join(home, 'sock')), values)
  const ask = (command, request, type) => open().say(command, { command: command.split(' ')[0], ...request }, type)
  const { source: path } = values
  const { ticket, root } = await ask('add', { order: { kind: 'share', path }, newSecret: false })
  values.ticket = ticket
  await ask('add to fetch', { order: { kind: 'fetch', model: ticket, dir: values.dir }, newSecret: false })
  expect(await ask('publish', { name: 'a', path, number: 3, metadata: { step: '9' } })).toMatchObject({ version: 3 })
  expect((await ask('status')).models).toMatchObject([{ root }, { root }])
  expect((await ask('peers', { model: root })).model.isHeld).toBe(true)
  expect(await ask('rmChannel', { name: 'a' })).toBe('a')
  await ask('rmChannel that fails', { name: 'a' }, 'error')

  const client = open()
  const { call } = client
  await client.say('bridge', { command: 'bridge', protocol: 1 }, 'ready')
  const memory = await attach(client, home, 'weights')
  const { handle } = await call('weights.open', { model: ticket })
  expect((await call('weights.list', { handle })).tensors).toHaveLength(2)
  const flow = await call('weights.tensor', { handle, name: 'layers.1.w', slice: { dim: 0, start: 2, end: 6 } })
  await call('weights.fill', { handle: flow.handle, memory: memory.handle, offset: 0, bytes: 4096 })
  expect([...memory.read(0, 4)]).toEqual([...seededBytes(9, 'layers.1.w').subarray(2, 6)])
  await call('weights.stream', { handle, order: ['layers.1.w'] })
  await call('weights.file', { handle, path: 'config.json' })
  await call('handle.close', { handle })
  await call('weights.list that fails', { handle }, 'error')

  const channel = await call('channel.open', { name: 'b' })
  values.channel = channel.ticket
  await call('channel.publish', { handle: channel.handle, path })
  const draft = await call('channel.draft', { handle: channel.handle, metadata: { step: '2' } })
  folderOf({ a: '1' }, draft.path)
  expect((await call('channel.commit', { handle: draft.handle })).version).toBe(2)
  const follower = await call('channel.follow', { ticket: channel.ticket })
  await call('channel.wait', follower)
  expect(await call('channel.poll', follower)).toMatchObject({ version: 2, metadata: { step: '2' } })
  await call('channel.drain', { handle: channel.handle })
  client.send('channel.wait for nothing', { id: 2, call: 'channel.wait', args: follower })
  client.send('cancel', { cancel: 2 })
  expect((await client.receive()).id).toBe(2)
  expect(await ask('rm', { root })).toHaveLength(2)
})

it("answers the bridge's calls for groups", async () => {
  const values = {}
  const startWorker = async () => {
    const folder = scratch()
    const child = cli(['bridge', '3'], { stdio: ['pipe', 'pipe', 'pipe', 'pipe'], env: { TMPDIR: folder } })
    const client = talkOn(child.process.stdio[3], values)
    await client.say('bridge with options', { command: 'bridge', protocol: 1, options: { max_memory: '64M' } }, 'ready')
    const memory = await attach(client, folder, 'a group')
    const staging = (await client.call('group.stage', { memory: memory.handle })).handle
    return { ...client, ...memory, staging }
  }
  const [first, second] = await Promise.all([startWorker(), startWorker()])
  const { ticket } = await first.call('group.create', { minWorkers: 1, onFailure: 'continue' })
  values.ticket = ticket
  const { handle: worker } = await first.call('group.join', { ticket })
  const { staging } = first
  writeSync(first.fd, Float32Array.of(1, 2), 0, 8, 0)
  const tensors = [{ name: 'w', dtype: 'F32', shape: [2] }]
  await first.call('group.reduce', {
    worker,
    staging,
    tensors,
    inputs: [{ offset: 0, length: 8 }],
    results: [{ offset: 64, length: 8 }],
    weight: 3,
  })
  expect([...new Float32Array(first.read(64, 8).buffer)]).toEqual([3, 6])

  await second.call('group.join', { ticket })
  const joining = second.call('group.sync of a joiner', { worker })
  // The running worker is asked for its state at the first sync after the group has heard of the joiner.
  let sync = null
  while (sync === null) {
    first.send('group.sync', { id: 2, call: 'group.sync', args: { worker } })
    sync = (await first.receive()).result
  }
  await first.call('group.supply', { sync: sync.handle, staging, spans: [{ offset: 0, length: 8 }] })
  await second.call('group.take', { sync: (await joining).handle, staging, spans: [{ offset: 128, length: 8 }] })
  expect([...new Float32Array(second.read(128, 8).buffer)]).toEqual([1, 2])
  await second.call('group.leave', { worker })
})

it('has a sample of every request and call, and has lost none', async () => {
  const calls = await Promise.all(
    Object.entries(FAMILIES).map(async ([family, load]) =>
      Object.keys((await load()).calls).map((name) => `${family}.${name}`),
    ),
  )
  const names = [...calls.flat(), ...foundIn('src/daemon', '.ts', /(?<!typeof \S*)\bcommand(?::| [=!]==) '(\w+)'/g)]
  const sampled = samples.entries().map(([name]) => name.split(' ')[0])
  expect(names.filter((name) => !sampled.includes(name))).toEqual([])
  expect(samples.unread()).toEqual([])
})
