// A worker whose two lanes send each other frames until it is stopped. It posts a message after so many frames.
import { createServer } from 'node:net'
import { parentPort, workerData } from 'node:worker_threads'
import { addon } from '../../dist/kernels/addon.js'
import { descriptorOf } from '../../dist/lane/socket.js'
import { adoptLane, dialLane, laneKey } from '../../dist/lane/tls.js'

const MAX_FRAMES = 100_000
const [seed, identity] = [Buffer.alloc(32), 'busy']
let count = 0

function keepBusy(open) {
  const send = () => {
    const frame = Buffer.alloc(200_000)
    frame.writeUInt32LE(frame.length)
    if (count < MAX_FRAMES) socket.write([frame], () => {})
  }
  const frame = () => {
    if (++count === workerData.frames) parentPort.postMessage(count)
    send()
  }
  const sink = { take: (length) => ({ bytes: new Uint8Array(length) }), frame, drop() {}, heard() {} }
  const socket = open({ kind: workerData.kind, sink, open: () => [send(), send(), send()], closed() {} })
}

const server = createServer((tcp) =>
  tcp.once('data', (hello) => {
    const fd = addon.duplicateDescriptor(descriptorOf(tcp))
    tcp.destroy()
    keepBusy((handler) => adoptLane({ fd, hello, identity }, seed, handler))
    if (workerData.frames === 0) parentPort.postMessage(0)
  }),
).listen(0, '127.0.0.1', () => {
  const address = { host: '127.0.0.1', port: server.address().port, identity, key: laneKey(seed, identity) }
  keepBusy((handler) => dialLane({ ...address, connectMs: 10_000 }, handler))
})
