// A thread that outlives a loop without end, and says which input caused it.
import { writeSync } from 'node:fs'
import { workerData } from 'node:worker_threads'

const HANG_MS = 30_000

const { state, input } = workerData
let seen
setInterval(() => {
  const [count, length] = state
  if (count === seen && length >= 0) {
    writeSync(2, `it hangs; replay it with --input '${Buffer.from(input.subarray(0, length)).toString('base64')}'\n`)
    process.kill(process.pid, 'SIGKILL')
  }
  seen = count
}, HANG_MS)
