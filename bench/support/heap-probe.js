// Loaded with --import and --expose-gc. At SIGUSR2, each thread collects its garbage and the process prints what is left.
import { BroadcastChannel, isMainThread } from 'node:worker_threads'

const ANSWER_MS = 300

function liveBytes() {
  globalThis.gc()
  return process.memoryUsage().heapUsed
}

const threads = new BroadcastChannel('heap-probe')
let workerBytes = 0
threads.onmessage = ({ data }) => {
  if (isMainThread) workerBytes += data
  else if (data === 'ask') threads.postMessage(liveBytes())
}
threads.unref()

if (isMainThread) {
  process.on('SIGUSR2', () => {
    workerBytes = 0
    threads.postMessage('ask')
    const mainBytes = liveBytes()
    setTimeout(() => console.log(JSON.stringify({ event: 'heap', mainBytes, workerBytes })), ANSWER_MS)
  })
}
