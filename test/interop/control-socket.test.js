import { once } from 'node:events'
import { existsSync, readFileSync, renameSync, rmSync, statSync } from 'node:fs'
import { connect, createServer } from 'node:net'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { expect, onTestFinished, test } from 'vitest'
import { PROTOCOL } from '../../dist/bridge/messages.js'
import { SocketListener } from '../../dist/daemon/socket-file.js'
import { eventually, startDaemon } from '../daemon/start-daemon.js'
import { folderOf } from '../support/folders.js'
import { cli } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

const REFUSAL = { code: 'UNSUPPORTED_FORMAT', message: expect.stringContaining('restart the daemon') }
const textAt = async (socket) => (await socket.setEncoding('utf8').toArray()).join('')

const HELLO = JSON.stringify({ command: 'bridge', protocol: PROTOCOL })

/** Sends the lines in one write, and gives the first error or result that comes back. */
async function answerTo(path, ...lines) {
  const socket = connect(path)
  socket.write(`${lines.join('\n')}\n`)
  onTestFinished(() => void socket.destroy())
  for await (const line of createInterface({ input: socket })) {
    if (['error', 'result'].includes(JSON.parse(line).type)) return JSON.parse(line)
  }
}

test('a daemon does nothing for a client of another protocol', async () => {
  const daemon = await startDaemon()
  const args = { order: { kind: 'share', path: folderOf({ a: '1' }) }, newSecret: false }
  const add = JSON.stringify({ id: 0, call: 'daemon.add', args })
  for (const protocol of [PROTOCOL - 1, PROTOCOL + 1])
    expect(await answerTo(daemon.socket, JSON.stringify({ command: 'bridge', protocol }), add)).toMatchObject(REFUSAL)
  expect((await daemon.result('status')).models).toEqual([])
})

test('a command shows the refusal of a daemon of another protocol', async () => {
  const path = join(scratch(), 'sock')
  const server = createServer(async (socket) => {
    await once(createInterface({ input: socket }), 'line')
    socket.end(`${JSON.stringify({ type: 'error', code: 'UNSUPPORTED_FORMAT', message: 'restart the daemon' })}\n`)
  })
  await once(server.listen(path), 'listening')
  onTestFinished(() => void server.close())
  const { events } = await cli(['add', folderOf({ a: '1' }), '--socket', path, '--json']).ended
  expect(events.at(-1)).toMatchObject(REFUSAL)
})

test('a daemon refuses malformed lines and requests, and quotes none of them', async () => {
  const daemon = await startDaemon()
  const call = (name, args) => [HELLO, `{"id":0,"call":"daemon.${name}","args":${args}}`]
  const cases = [
    [['null'], 'PROTOCOL_ERROR'],
    [['{"command":private'], 'PROTOCOL_ERROR'],
    [['{"id":0,"call":"daemon.status"}'], 'PROTOCOL_ERROR'],
    [[HELLO, 'private'], 'PROTOCOL_ERROR'],
    [[HELLO, '{"call":"daemon.status"}'], 'PROTOCOL_ERROR'],
    [call('add', 'null'), 'PROTOCOL_ERROR'],
    [call('add', `{"order":${'['.repeat(20_000)}${']'.repeat(20_000)}}`), 'PROTOCOL_ERROR'],
    [call('format', '{}'), 'PROTOCOL_ERROR'],
    [call('add', '{}'), 'BAD_ARGUMENT'],
    [call('add', '{"order":{"kind":"fetch","model":"private","dir":1}}'), 'BAD_ARGUMENT'],
    [call('publish', '{"name":"private"}'), 'BAD_ARGUMENT'],
  ]
  for (const [lines, code] of cases) {
    const message = expect.not.stringContaining('private')
    expect(await answerTo(daemon.socket, ...lines), lines.join().slice(0, 99)).toMatchObject({ code, message })
  }
})

test('only the hello is held to 4 MiB', async () => {
  const { socket } = await startDaemon()
  const status = '{"id":0,"call":"daemon.status"}'.padEnd(5 * 2 ** 20)
  expect((await answerTo(socket, HELLO, status)).type).toBe('result')
})

test('a daemon puts a deleted socket back, and removes it when it stops', async () => {
  const daemon = await startDaemon()
  rmSync(daemon.socket)
  await daemon.child.until(({ stderr }) => stderr.includes('has been put back'))
  expect([(await daemon.result('status')).peerId, statSync(daemon.socket).mode & 0o777]).toEqual([daemon.peerId, 0o600])
  await daemon.child.kill('SIGTERM')
  expect(existsSync(daemon.socket)).toBe(false)
})

test("a socket comes back with its folder, and waits while another's file or socket has its place", async () => {
  const [folder, warnings] = [join(scratch(), 'run'), []]
  const path = join(folder, 'sock')
  const listen = async (at, answer) => {
    const listener = new SocketListener(
      at,
      (socket) => socket.on('error', () => {}).end(answer),
      (text) => warnings.push(text),
    )
    await listener.start()
    onTestFinished(() => listener.close())
  }
  const warned = (pattern) => eventually(() => expect(warnings.at(-1)).toMatch(pattern))
  await listen(path, 'first')
  renameSync(join(folderOf({ sock: 'mine' }), 'sock'), path)
  await warned(/is in the way/)
  expect(readFileSync(path, 'utf8')).toBe('mine')

  const [other, elsewhere] = [
    createServer((socket) => socket.on('error', () => {}).end('second')),
    join(folder, 'other'),
  ]
  await once(other.listen(elsewhere), 'listening')
  onTestFinished(() => void other.close())
  renameSync(elsewhere, path)
  await warned(/another daemon is listening/)
  expect(await textAt(connect(path))).toBe('second')

  rmSync(folder, { recursive: true })
  await warned(/has been put back/)
  expect(await textAt(connect(path))).toBe('first')
})
