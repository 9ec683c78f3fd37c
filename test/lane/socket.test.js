import { once } from 'node:events'
import { connect, createServer } from 'node:net'
import { setImmediate as turn } from 'node:timers/promises'
import { expect, it, onTestFinished } from 'vitest'
import { failUnless } from '../../dist/lane/socket.js'

async function dial() {
  const server = createServer((socket) => socket.resume().on('error', () => {})).listen(0, '127.0.0.1')
  await once(server, 'listening')
  // The loop's timers come next, and its sockets after them.
  await turn()
  const socket = connect(server.address().port, '127.0.0.1')
  onTestFinished(() => void [socket.destroy(), server.close()])
  return socket
}

it('keeps a connection that was made while its thread was blocked past the limit', async () => {
  const socket = await dial()
  await new Promise((begun) => process.nextTick(begun))
  failUnless(socket, 'connect', 10, 'no answer')
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 200)
  await once(socket, 'connect')
  await turn()
  expect(socket.destroyed).toBe(false)
})

it('ends a connection whose event does not come', async () => {
  const socket = await dial()
  failUnless(socket, 'secure', 10, 'the handshake did not end')
  expect((await once(socket, 'error'))[0].message).toBe('the handshake did not end')
})
