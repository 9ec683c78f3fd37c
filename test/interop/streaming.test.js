import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { beforeAll, describe, expect, it } from 'vitest'
import { Child } from '../support/child.js'
import { sha256 } from '../support/folders.js'
import { snapshot } from '../support/hub.js'
import { cliGet, cliShare, startPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { python } from '../support/tools.js'

const reference = (request) => python(new URL('./streaming.py', import.meta.url), request)

describe('real GPT-2', () => {
  let [path, expected] = []
  beforeAll(() => {
    path = join(snapshot('openai-community/gpt2', ['model.safetensors']), 'model.safetensors')
    expected = reference({ job: 'read', paths: [path] })
  })

  it("streams every tensor as Python's safetensors reads it, layer by layer", async () => {
    const model = await (await startPeer()).open((await cliShare(path)).ticket)
    const [streamed, layers] = [{}, []]
    for await (const { name, dtype, shape, data } of model.stream()) streamed[name] = [dtype, shape, sha256(data)]
    expect(streamed).toEqual(expected)
    for await (const { name } of model.layers()) layers.push(name)
    expect(layers).toEqual(['wte', 'wpe', ...Array.from({ length: 12 }, (_, layer) => `h.${layer}`), 'ln_f'])
    await expect(model.tensor('lm_head.weight')).rejects.toMatchObject({ code: 'NOT_FOUND' })
  })

  it('gives the slices that NumPy gives', async () => {
    const model = await (await startPeer()).open((await cliShare(path)).ticket)
    for (const [name, dim, start, end] of [
      ['wte.weight', 0, 25_000, 50_257],
      ['h.3.mlp.c_fc.weight', 1, 768, 1536],
      ['h.0.attn.bias', 2, 5, 6],
    ]) {
      const { shape, data } = await model.tensor(name, { slice: { dim, start, end } })
      expect([shape, sha256(data)]).toEqual(reference({ job: 'slice', path, name, dim, start, end }))
    }
  })

  it('gives a quarter of its layers as files that Python reads, for at most their own bytes plus 2%', async () => {
    const out = scratch()
    const { wireBytes } = await cliGet((await cliShare(path)).ticket, out, ['--layers', '3-5'])
    const index = JSON.parse(readFileSync(join(out, 'pick-model.safetensors.index.json')))
    const picked = reference({
      job: 'read',
      paths: [...new Set(Object.values(index.weight_map))].map((file) => join(out, file)),
    })
    expect(picked).toEqual(Object.fromEntries(Object.entries(expected).filter(([name]) => /^h\.[345]\./.test(name))))
    expect(Object.keys(index.weight_map).sort()).toEqual(Object.keys(picked).sort())
    expect(wireBytes).toBeLessThanOrEqual(1.02 * index.metadata.total_size)
  })
})

it("the early-inference example gives NumPy's output", async () => {
  const path = join(scratch(), 'model.safetensors')
  const expected = reference({ job: 'infer', path })
  const example = fileURLToPath(new URL('../../examples/early-inference.js', import.meta.url))
  const output = JSON.parse(
    (await new Child([process.execPath, example, (await cliShare(path)).ticket]).succeeded()).stdout,
  )
  expect(output).toHaveLength(expected.length)
  const scale = Math.max(...expected.map(Math.abs))
  expect(scale).toBeGreaterThan(0.01)
  expect(Math.max(...output.map((value, index) => Math.abs(value - expected[index])))).toBeLessThan(1e-5 * scale)
})
