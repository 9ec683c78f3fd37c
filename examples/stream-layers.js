// Prints each layer of a model as it arrives, in computation order, and writes nothing to disk.
//
//   node examples/stream-layers.js <ticket>
import { createPeer } from 'tensorswap'

const peer = await createPeer({ listen: [] })
try {
  const model = await peer.open(process.argv[2])
  for await (const { name, tensors } of model.layers()) {
    const bytes = [...tensors.values()].reduce((sum, { data }) => sum + data.length, 0)
    console.log(`${name}: ${tensors.size} tensors, ${bytes} bytes`)
  }
} finally {
  await peer.stop()
}
