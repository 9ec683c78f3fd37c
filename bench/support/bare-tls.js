// Two processes send each other some bytes over a bare lane, and drop them: the least that a round
// over lanes can take. Usage: bare-tls.js <bytes> <rounds> [port]. Without a port it listens, and prints its own.
import '../../dist/promise-shim.js'
import { once } from 'node:events'
import { createServer } from 'node:net'
import { addon } from '../../dist/kernels/addon.js'
import { descriptorOf } from '../../dist/lane/socket.js'
import { adoptLane, dialLane, laneKey } from '../../dist/lane/tls.js'

const [bytes, rounds, port] = process.argv.slice(2).map(Number)
const [seed, identity, piece] = [Buffer.alloc(32), 'bare', Buffer.alloc(256 * 1024)]
const opened = Promise.withResolvers()
let [received, onReceived] = [0, () => {}]
piece.writeUInt32LE(piece.length)
const room = { bytes: Buffer.alloc(piece.length) }
const frame = () => {
  received += piece.length
  onReceived()
}
const sink = { take: () => room, frame, drop() {}, heard() {} }
const handler = { kind: 'rounds', sink, open: opened.resolve, closed: opened.reject }

async function accept() {
  const server = createServer().listen(0, '127.0.0.1')
  await once(server, 'listening')
  console.log(JSON.stringify({ event: 'listening', port: server.address().port }))
  const [tcp] = await once(server, 'connection')
  const [hello] = await once(tcp, 'data')
  const fd = addon.duplicateDescriptor(descriptorOf(tcp))
  tcp.destroy()
  server.close()
  return adoptLane({ fd, hello, identity }, seed, handler)
}

const address = { host: '127.0.0.1', port, identity, key: laneKey(seed, identity), connectMs: 5000 }
const socket = port ? dialLane(address, handler) : await accept()
await opened.promise
const times = []
for (let round = 1; round <= rounds; round++) {
  const startedAt = performance.now()
  for (let sent = 0; sent < bytes; sent += piece.length) await new Promise((done) => socket.write([piece], done))
  await new Promise((done) => {
    onReceived = () => received >= round * bytes && done()
    onReceived()
  })
  times.push(performance.now() - startedAt)
}
console.log(JSON.stringify({ event: 'times', times }))
socket.end()
