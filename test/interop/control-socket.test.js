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

test('a daemon does nothing for a command of another protocol', async () => {
  const daemon = await startDaemon()
  const request = { command: 'add', order: { kind: 'share', path: folderOf({ a: '1' }) }, newSecret: false }
  const others = [PROTOCOL - 1, PROTOCOL + 1].map((protocol) => ({ command: 'control', protocol, request }))
  for (const line of others) {
    const socket = connect(daemon.socket)
    socket.write(`${JSON.stringify(line)}\n`)
    expect(JSON.parse((await textAt(socket)).trim().split('\n').at(-1))).toMatchObject(REFUSAL)
  }
  expect((await daemon.result('status')).models).toEqual([])
})

test.each([undefined, PROTOCOL + 1])('a command refuses a daemon whose protocol is %s', async (protocol) => {
  const [path, commands] = [join(scratch(), 'sock'), []]
  const server = createServer(async (socket) => {
    const [line] = await once(createInterface({ input: socket }), 'line')
    commands.push(JSON.parse(line).command)
    socket.end(`${JSON.stringify({ type: 'error', code: 'BAD_ARGUMENT', message: 'no such command', protocol })}\n`)
  })
  await once(server.listen(path), 'listening')
  onTestFinished(() => void server.close())
  const { events } = await cli(['add', folderOf({ a: '1' }), '--socket', path, '--json']).ended
  expect([events.at(-1), commands]).toMatchObject([REFUSAL, ['control']])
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
