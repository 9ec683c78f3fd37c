import { fileURLToPath } from 'node:url'
import { expect, it, onTestFinished } from 'vitest'
import { Child } from '../support/child.js'
import { folderOf, tensorFile } from '../support/folders.js'
import { cliShare } from '../support/peers.js'

function example(name, ...args) {
  const child = new Child([
    process.execPath,
    fileURLToPath(new URL(`../../examples/${name}`, import.meta.url)),
    ...args,
  ])
  onTestFinished(() => child.kill())
  return child.succeeded()
}

// Neither example calls process.exit, so these also show that a stopped peer lets the process end.
it('early-inference runs its first step before the last weights are asked for', async () => {
  const { stdout, stderr } = await example('early-inference.js')
  const arrived = [...stderr.matchAll(/h\d+ = bi,oi->bo .* with (\d+)%/g)].map(([, share]) => Number(share))
  expect([arrived.length, arrived[0] < 100, arrived.at(-1)]).toEqual([24, true, 100])
  const output = JSON.parse(stdout)
  expect([output.length, output.every(Number.isFinite), new Set(output).size > 4000]).toEqual([4096, true, true])
})

it('stream-layers prints layers in computation order', async () => {
  const { ticket } = await cliShare(
    folderOf({ 'm.safetensors': tensorFile({ 'h.10.a': 1, 'h.9.a': 2, 'h.9.b': 3, 'wte.weight': 4 }) }),
  )
  const { stdout } = await example('stream-layers.js', ticket)
  expect(stdout).toBe('wte: 1 tensors, 4 bytes\nh.9: 2 tensors, 5 bytes\nh.10: 1 tensors, 1 bytes\n')
})
