import { expect, it, vi } from 'vitest'
import { LaneSender } from '../../dist/worker/lane-sender.js'

const MIB = 2 ** 20
const run = (first, count) => Array.from({ length: count }, (_, index) => first + index)

/** Resolves to each frame's kind and flags, once the sends have ended. The block `lost` cannot be read. */
async function headingsOf(sends, lost) {
  const [headings, ended] = [[], []]
  const io = {
    models: new Map([[1, { lengths: new Uint32Array(32).fill(MIB) }]]),
    holdings: new Map([[1, {}]]),
    readToSend: (_model, _holding, blocks) => (blocks.includes(lost) ? { reason: 'has shrunk' } : undefined),
  }
  const write = (bytes, done) => {
    headings.push(`${['plain', 'coded', 'pause'][bytes[0] - 1]}${bytes[1] ? ', more' : ''}`)
    queueMicrotask(done)
  }
  const sender = new LaneSender(1, write, { io, emit: ({ type }) => type === 'sent' && ended.push(type) })
  for (const blocks of sends) sender.send(1, blocks)
  await vi.waitFor(() => expect(ended.length).toBe(sends.length))
  return headings
}

it('promises another frame within a send, and across sends only if they are large', async () => {
  expect(await headingsOf([run(0, 4), run(4, 1)])).toEqual(['plain, more', 'plain', 'plain'])
  expect(await headingsOf([run(0, 8), run(8, 1)])).toEqual([...Array(4).fill('plain, more'), 'plain'])
  expect((await headingsOf([run(0, 8)])).at(-1)).toBe('plain')
})

it('takes a promise back if the blocks then cannot be read', async () => {
  expect(await headingsOf([run(0, 4)], 2)).toEqual(['plain, more', 'pause'])
  expect(await headingsOf([run(0, 8), run(8, 1)], 8)).toEqual([...Array(4).fill('plain, more'), 'pause'])
  expect(await headingsOf([run(0, 4)], 0)).toEqual([])
})
