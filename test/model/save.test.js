import {
  cpSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs'
import { rename } from 'node:fs/promises'
import { join } from 'node:path'
import { describe, expect, it, vi } from 'vitest'
import { parseHeader } from '../../dist/safetensors/index.js'
import { awkwardModel, digestsOf, flipByte, folderOf, MIB, sha256, tensorFile } from '../support/folders.js'
import { openShared, startPeer } from '../support/peers.js'
import { seededBytes } from '../support/random.js'
import { safetensorsFile } from '../support/safetensors.js'
import { scratch } from '../support/scratch.js'

vi.mock('node:fs/promises', async (original) => {
  const real = await original()
  return { ...real, rename: vi.fn(real.rename) }
})

const failure = (code, message) => ({ code, message: expect.stringMatching(message) })

async function saveInto(out, files, { open, save } = {}) {
  const { model, source, peer } = await openShared(files, { open })
  const result = await model.save(out, save)
  await model.close()
  return { ...result, source, warnings: peer.warnings }
}

describe('saving', () => {
  it('gives the same bytes and the same root, fetches a repeated block once, and leaves only its record', async () => {
    const { source, share, model, peer } = await openShared(awkwardModel())
    const [out, progress] = [join(scratch(), 'new/folder'), []]
    const result = await model.save(out, { onProgress: (each) => progress.push(each) })
    expect(digestsOf(out)).toEqual(digestsOf(source))
    expect(result).toMatchObject({
      root: share.root,
      bytes: share.bytes,
      wireBytes: share.bytes - 2 * MIB - 4097,
      reusedBytes: 0,
    })
    expect([progress[0].doneBytes, progress.at(-1)]).toEqual([0, { doneBytes: share.bytes, totalBytes: share.bytes }])
    expect(readdirSync(join(out, '.tensorswap')).sort()).toEqual([`${share.root}.car`, 'state.json'])
    expect((await peer.share(out)).root).toBe(share.root)
  })

  it('moves an index of 25 MB, whose manifest is larger than any message', async () => {
    const weightMap = Object.fromEntries(
      Array.from({ length: 2500 }, (_, at) => [`${'w'.repeat(10_000)}${at}`, 'a.safetensors']),
    )
    const out = scratch()
    const { source, bytes } = await saveInto(out, {
      'model.safetensors.index.json': JSON.stringify({ weight_map: weightMap }),
      'a.safetensors': tensorFile({ w: 9 }),
    })
    expect(bytes).toBeGreaterThan(25e6)
    expect(digestsOf(out)).toEqual(digestsOf(source))
  })

  it('moves more files than a thread keeps open', async () => {
    const out = scratch()
    const { source } = await saveInto(
      out,
      Object.fromEntries(Array.from({ length: 300 }, (_, at) => [`d${at % 7}/f${at}`, seededBytes(at, at)])),
    )
    expect(digestsOf(out)).toEqual(digestsOf(source))
  })

  it('serves what it has saved once the origin is gone, and copies it for a second save', async () => {
    const { source, sharer, share, model, peer } = await openShared(awkwardModel())
    await model.save(scratch())
    await sharer.stop()
    const [second, third] = [scratch(), scratch()]
    expect(await model.save(second)).toMatchObject({ wireBytes: 0, reusedBytes: share.bytes })
    await (await (await startPeer({ peers: peer.addrs })).open(share.ticket)).save(third)
    expect([digestsOf(second), digestsOf(third)]).toEqual([digestsOf(source), digestsOf(source)])
  })

  it('does not copy from a model that it holds under another secret', async () => {
    const files = { 'weights.bin': seededBytes(MIB, 1) }
    const { model, peer } = await openShared(files)
    await peer.share(folderOf(files))
    expect(await model.save(scratch())).toMatchObject({ wireBytes: MIB, reusedBytes: 0 })
  })

  it('fails with the error of a callback as its cause', async () => {
    const [{ model }, cause] = [await openShared({ a: '1' }), new Error('mine')]
    const onProgress = () => {
      throw cause
    }
    await expect(model.save(scratch(), { onProgress })).rejects.toMatchObject({ code: 'INTERNAL', cause })
  })

  it('can be aborted, and then holds no lock', async () => {
    const { model } = await openShared(awkwardModel())
    const [out, controller] = [scratch(), new AbortController()]
    await expect(
      model.save(out, { signal: controller.signal, onProgress: () => controller.abort() }),
    ).rejects.toMatchObject({ code: 'ABORTED' })
    expect(digestsOf(out)).toEqual({})
    expect(readdirSync(join(out, '.tensorswap')).filter((name) => name.startsWith('lock'))).toEqual([])
  })
})

describe('saving again', () => {
  it('fetches nothing and rewrites nothing if all is well, even where the files were only copied in', async () => {
    const out = folderOf(awkwardModel())
    const { ino } = statSync(join(out, 'model.safetensors'))
    const { wireBytes, reusedBytes, bytes } = await saveInto(out, awkwardModel())
    expect([wireBytes, reusedBytes, statSync(join(out, 'model.safetensors')).ino]).toEqual([0, bytes, ino])
  })

  it('repairs a damaged, a grown and a deleted file with only the blocks that are gone', async () => {
    const files = { a: seededBytes(4 * MIB, 1), b: seededBytes(100, 2), c: seededBytes(200, 3) }
    const out = scratch()
    await saveInto(out, files)
    flipByte(join(out, 'a'), MIB + 1)
    writeFileSync(join(out, 'b'), 'more', { flag: 'a' })
    rmSync(join(out, 'c'))
    const { source, wireBytes } = await saveInto(out, files)
    expect([wireBytes, digestsOf(out)]).toEqual([MIB + 200, digestsOf(source)])
  })

  const OLD = {
    'model.safetensors': tensorFile({ a: MIB, b: 2 * MIB }),
    'notes.txt': 'old',
    'gone/deep/file': 'x',
    shifts: 'a file',
  }
  const NEW = {
    'model-1.safetensors': tensorFile({ b: 2 * MIB }),
    'model-2.safetensors': tensorFile({ c: 500, a: MIB }),
    'shifts/inner': 'a folder',
    gone: 'a file',
  }

  it("upgrades: it reuses moved tensors, removes the old version's files, and keeps what the user made or changed", async () => {
    const out = scratch()
    await saveInto(out, OLD)
    folderOf({ 'notes.txt': 'edited', mine: 'mine' }, out)
    const { source, wireBytes, warnings, root } = await saveInto(out, NEW)
    expect(digestsOf(out)).toEqual({ ...digestsOf(source), 'notes.txt': sha256('edited'), mine: sha256('mine') })
    expect(wireBytes).toBeLessThan(1000)
    expect(warnings).toContainEqual(expect.stringMatching(/notes.txt is not in this version, but is kept/))
    expect(readdirSync(join(out, '.tensorswap')).sort()).toEqual([`${root}.car`, 'state.json'])
  })

  it('leaves the old version whole until the journal is written, and finishes the switch at the next run', async () => {
    const before = scratch()
    const old = digestsOf((await saveInto(before, OLD)).source)
    const { source, model, peer } = await openShared(NEW)
    const real = rename.getMockImplementation()
    let journals = 0
    for (let allowed = 0; ; allowed++) {
      const out = scratch()
      cpSync(before, out, { recursive: true })
      let count = 0
      rename.mockImplementation((...paths) =>
        count++ < allowed ? real(...paths) : Promise.reject(new Error('power cut')),
      )
      const error = await model.save(out).then(
        () => undefined,
        (thrown) => thrown,
      )
      rename.mockImplementation(real)
      if (error === undefined) break
      if (existsSync(join(out, '.tensorswap/journal.json'))) {
        journals++
        await expect(peer.share(out)).rejects.toMatchObject(failure('DAMAGED', /stopped between two versions/))
        expect((await model.save(out)).wireBytes).toBe(0)
      } else {
        expect(digestsOf(out)).toEqual(old)
        await model.save(out)
      }
      expect(digestsOf(out)).toEqual(digestsOf(source))
      rmSync(out, { recursive: true })
    }
    expect(journals).toBe(5)
  })

  it('with a narrower filter keeps the files that it fetched before', async () => {
    const [out, files] = [scratch(), { a: '1', b: '2', c: '3' }]
    await saveInto(out, files, { open: { include: ['a'] } })
    await saveInto(out, files, { open: { include: ['b'] } })
    expect(Object.keys(digestsOf(out))).toEqual(['a', 'b'])
    await saveInto(out, { b: '4' })
    expect(Object.keys(digestsOf(out))).toEqual(['b'])
  })

  it('mends a damaged record, and refuses one from a later release', async () => {
    const out = scratch()
    await saveInto(out, { a: '1' })
    writeFileSync(join(out, '.tensorswap/state.json'), '{"form')
    expect((await saveInto(out, { a: '1' })).warnings).toContainEqual(expect.stringMatching(/state.json is damaged/))
    writeFileSync(join(out, '.tensorswap/state.json'), '{"format":2}')
    await expect(saveInto(out, { a: '1' })).rejects.toMatchObject(failure('UNSUPPORTED_FORMAT', /format 2.*upgrade/))
  })
})

describe('saving writes through no link', () => {
  it.each(['sub', '.tensorswap', '.tensorswap/parts'])('at %s', async (name) => {
    const [out, elsewhere] = [scratch(), scratch()]
    if (name.includes('/')) mkdirSync(join(out, '.tensorswap'))
    symlinkSync(elsewhere, join(out, name))
    await expect(saveInto(out, { 'sub/a': '1' })).rejects.toMatchObject(failure('BAD_PATH', /is a symbolic link/))
    expect(readdirSync(elsewhere)).toEqual([])
  })

  it("at a file's own name, which it replaces only when told to", async () => {
    const [out, elsewhere] = [scratch(), folderOf({ blob: 'theirs' })]
    symlinkSync(join(elsewhere, 'blob'), join(out, 'a'))
    await expect(saveInto(out, { a: 'ours' })).rejects.toMatchObject({ code: 'WOULD_OVERWRITE' })
    await saveInto(out, { a: 'ours' }, { save: { overwrite: true } })
    expect([readFileSync(join(out, 'a'), 'utf8'), readFileSync(join(elsewhere, 'blob'), 'utf8')]).toEqual([
      'ours',
      'theirs',
    ])
  })

  it("and does not clear a user's folder out of the way", async () => {
    const out = folderOf({ 'a/mine': '1' })
    await expect(saveInto(out, { a: '2' })).rejects.toMatchObject(
      failure('BAD_PATH', /a is a folder, and the model has a file there/),
    )
    expect(Object.keys(digestsOf(out))).toEqual(['a/mine'])
  })
})

describe('a pick of tensors', () => {
  const layer = (number) => [
    { name: `model.layers.${number}.mask`, dtype: 'BOOL', data: Buffer.of(1, 0, number % 2) },
    { name: `model.layers.${number}.weight`, dtype: 'F32', shape: [300, 1000], data: seededBytes(1_200_000, number) },
  ]
  const shard = (...tensors) => safetensorsFile(tensors.flat(), { format: 'pt' })
  const FILES = {
    'config.json': '{}',
    'model-1.safetensors': shard(
      { name: 'model.embed_tokens.weight', data: seededBytes(MIB, 'e') },
      [0, 1, 2].flatMap(layer),
    ),
    'model-2.safetensors': shard([3, 4, 5, 6, 10].flatMap(layer), {
      name: 'lm_head.weight',
      data: seededBytes(MIB, 'h'),
    }),
  }
  const tensorsIn = (path) => {
    const bytes = readFileSync(path)
    const { dataStart, tensors, metadata } = parseHeader(bytes, { fileSize: bytes.length })
    expect(metadata).toEqual({ format: 'pt' })
    return new Map(
      [...tensors].map(([name, { offset, byteLength }]) => [
        name,
        sha256(bytes.subarray(dataStart + offset, dataStart + offset + byteLength)),
      ]),
    )
  }

  it('is written as valid files with an index, at the cost of its own bytes', async () => {
    const out = scratch()
    const { wireBytes } = await saveInto(out, FILES, { save: { layers: { first: 2, last: 3 } } })
    expect(wireBytes).toBe(2 * 1_200_003)
    expect(Object.keys(digestsOf(out))).toEqual([
      'pick-model-1.safetensors',
      'pick-model-2.safetensors',
      'pick-model.safetensors.index.json',
    ])
    const { weight_map, metadata } = JSON.parse(readFileSync(join(out, 'pick-model.safetensors.index.json')))
    expect([Object.keys(weight_map).length, metadata.total_size]).toEqual([4, wireBytes])
    for (const { name, data } of [...layer(2), ...layer(3)])
      expect(tensorsIn(join(out, weight_map[name])).get(name)).toBe(sha256(data))
  })

  it('takes the files that an include names, and counts layers in computation order', async () => {
    const out = scratch()
    await saveInto(out, FILES, {
      open: { include: ['*.json'] },
      save: { layers: { first: 7, last: 7 }, tensors: ['lm_head.*'] },
    })
    expect([...tensorsIn(join(out, 'pick-model-2.safetensors')).keys()].sort()).toEqual([
      'lm_head.weight',
      'model.layers.10.mask',
      'model.layers.10.weight',
    ])
    expect(existsSync(join(out, 'config.json'))).toBe(true)
  })

  it('is repaired, widened and at last replaced by the whole model, each time from what is there', async () => {
    const out = scratch()
    const layers = (first, last) => ({ save: { layers: { first, last } } })
    await saveInto(out, FILES, layers(0, 0))
    const good = digestsOf(out)
    flipByte(join(out, 'pick-model-1.safetensors'), 20)
    expect([(await saveInto(out, FILES, layers(0, 0))).wireBytes, digestsOf(out)]).toEqual([0, good])
    expect((await saveInto(out, FILES, layers(0, 1))).wireBytes).toBe(1_200_003)
    const { source, reusedBytes } = await saveInto(out, FILES)
    expect(digestsOf(out)).toEqual(digestsOf(source))
    expect(reusedBytes).toBeGreaterThanOrEqual(2 * 1_200_003)
  })

  it.each([
    [{ layers: { first: 8, last: 9 } }, /no tensor is in layers 8-9; the model has layers 0-7/],
    [{ tensors: ['lm_head.*', 'lm_haed.*'] }, /no tensor matches 'lm_haed.\*'/],
  ])('that matches nothing is refused: %o', async (save, message) => {
    await expect(saveInto(scratch(), FILES, { save })).rejects.toMatchObject(failure('NO_MATCH', message))
  })
})
