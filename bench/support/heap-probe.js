// Loaded with --import and --expose-gc. At SIGUSR2, each thread collects its garbage and the process prints what is left.
import { BroadcastChannel, isMainThread } from 'node:worker_threads'

function liveBytes() {
  // The second waits for the first to have freed its buffers.
  globalThis.gc()
  globalThis.gc()
  const { heapUsed, arrayBuffers } = process.memoryUsage()
  return heapUsed + arrayBuffers
}

const threads = new BroadcastChannel('heap-probe')
let [workers, answers] = [0, []]

function printIfAnswered() {
  if (answers.length <= workers) return
  console.log(JSON.stringify({ event: 'heap', bytes: answers.reduce((sum, bytes) => sum + bytes) }))
  answers = []
}

threads.onmessage = ({ data }) => {
  if (!isMainThread) return data === 'ask' && threads.postMessage(liveBytes())
  answers.push(data)
  printIfAnswered()
}
threads.unref()

if (isMainThread) {
  process.on('worker', (worker) => {
    workers++
    worker.once('exit', () => workers--)
  })
  process.on('SIGUSR2', () => {
    threads.postMessage('ask')
    answers.push(liveBytes())
    printIfAnswered()
  })
}
