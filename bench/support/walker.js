// Usage: walker.js <ticket> <home> stream|layers. Prints how many tensors and bytes the library's loop gave.
import { createPeer } from '../../dist/index.js'

const [ticket, home, loop] = process.argv.slice(2)
const peer = await createPeer({ home, listen: [], compress: 'off' })
const model = await peer.open(ticket)
const walked = { event: 'walked', tensors: 0, bytes: 0 }
for await (const item of model[loop]()) {
  for (const { data } of item.tensors?.values() ?? [item]) {
    walked.tensors++
    walked.bytes += data.length
  }
}
await peer.stop()
console.log(JSON.stringify(walked))
