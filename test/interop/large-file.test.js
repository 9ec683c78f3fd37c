import { execFileSync } from 'node:child_process'
import { rmSync } from 'node:fs'
import { join } from 'node:path'
import { beforeAll, describe, expect, it } from 'vitest'
import { MIB } from '../support/folders.js'
import { IS_LONG } from '../support/long.js'
import { cliShare, startPeer } from '../support/peers.js'
import { writeWeights } from '../support/weights.js'
import { expectExactCopy, WAYS } from './ways.js'

describe.runIf(IS_LONG)('a 5 GiB file', () => {
  const source = join(process.env.TMPDIR ?? '/tmp', `tensorswap-test-large-${process.pid}`)
  beforeAll(() => {
    const tensors = Object.entries({ first: 6, huge: 4.5 * 2 ** 30, last: 2 ** 29 })
    writeWeights(join(source, 'model.safetensors'), tensors)
    return () => rmSync(source, { recursive: true })
  })

  it.each(Object.keys(WAYS))('arrives byte-identical %s', (way) => expectExactCopy(source, way))

  it('has a tensor past the limit of an array, which comes in chunks and slices', async () => {
    const path = join(source, 'model.safetensors')
    const model = await (await startPeer()).open((await cliShare(source)).ticket)
    if (process.versions.node.startsWith('20.')) {
      await expect(model.tensor('huge')).rejects.toMatchObject({
        code: 'TOO_LARGE',
        message: expect.stringContaining('chunks()'),
      })
    }
    const tail = execFileSync('bash', ['--norc', '-c', `tail -c ${2 ** 29 + 1000} "$0" | head -c 1000`, path])
    const { data } = await model.tensor('huge', { slice: { dim: 0, start: 2.25 * 2 ** 30 - 500, end: 2.25 * 2 ** 30 } })
    expect(Buffer.from(data)).toEqual(tail)
    let last
    for await (const chunk of model.chunks('huge')) {
      expect(chunk.offset).toBe(last === undefined ? 0 : last.offset + MIB)
      last = chunk
    }
    expect([last.offset + MIB, Buffer.from(last.data.subarray(-1000))]).toEqual([4.5 * 2 ** 30, tail])
  })
})
