// What a save may replace or remove in a folder that it shares with the user and with other models.
import {
  chmodSync,
  cpSync,
  existsSync,
  linkSync,
  lstatSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  symlinkSync,
} from 'node:fs'
import { rename } from 'node:fs/promises'
import { join } from 'node:path'
import { beforeEach, describe, expect, it, vi } from 'vitest'
import { findDamage, findShadows, readFetched } from '../../../dist/store/fetched/verify.js'
import { folderOf, tensorFile } from '../../support/folders.js'
import { startLocalPeer } from '../../support/peers.js'
import { scratch } from '../../support/scratch.js'

vi.mock('node:fs/promises', async (original) => {
  const real = await original()
  return { ...real, rename: vi.fn(real.rename) }
})

const refusal = (message) => ({ code: 'WOULD_OVERWRITE', message: expect.stringMatching(message) })
const SINGLE = { 'config.json': '{}', 'model.safetensors': tensorFile({ a: 8, b: 8 }) }
const sharded = (size) => ({
  'config.json': '{}',
  'model.safetensors.index.json': JSON.stringify({
    weight_map: { a: 'model-1.safetensors', b: 'model-2.safetensors' },
  }),
  'model-1.safetensors': tensorFile({ a: size }),
  'model-2.safetensors': tensorFile({ b: size }),
})

let peer
let warnings
beforeEach(async () => {
  warnings = []
  peer = await startLocalPeer({ onWarning: (message) => warnings.push(message) })
})

/** `meanwhile` runs once the folder has been looked at, and before any block comes. */
async function save(out, files, { include, meanwhile, ...options } = {}) {
  const model = await peer.open((await peer.share(folderOf(files))).ticket, { include })
  const onProgress = vi.fn().mockImplementationOnce(() => meanwhile?.())
  return model.save(out, { ...options, onProgress }).finally(() => model.close())
}

function textsIn(dir) {
  const paths = readdirSync(dir, { recursive: true }).filter((path) => !path.startsWith('.tensorswap'))
  const files = paths.filter((path) => statSync(join(dir, path)).isFile())
  return Object.fromEntries(files.map((path) => [path, readFileSync(join(dir, path), 'latin1')]))
}

const namesIn = (dir) => Object.keys(textsIn(dir)).sort()

/** What is at the places that the warnings name. */
const movedAside = () =>
  warnings.flatMap((line) => /moved to (.*)/.exec(line)?.[1] ?? []).map((path) => readFileSync(path, 'latin1'))

/** Saves, and loses power as soon as the journal is written. */
async function saveUntilJournal(out, files) {
  const real = rename.getMockImplementation()
  rename.mockImplementation((from, to) =>
    from.includes('/parts/') ? Promise.reject(new Error('cut')) : real(from, to),
  )
  await expect(save(out, files).finally(() => rename.mockImplementation(real))).rejects.toThrow('cut')
}

describe("the user's files", () => {
  it('are all named in a refusal that leaves no trace, and are replaced with overwrite, keeping their modes', async () => {
    const own = { a: 'own', 'sub/b': 'a longer one', same: 'same', other: 'own' }
    const [out, files] = [folderOf(own), { a: 'new', 'sub/b': 'new', same: 'same' }]
    await expect(save(out, files)).rejects.toMatchObject(refusal(/replace a, sub\/b, which .*--overwrite/))
    expect([textsIn(out), existsSync(join(out, '.tensorswap'))]).toEqual([own, false])
    chmodSync(join(out, 'a'), 0o4500)
    await save(out, files, { overwrite: true })
    expect([textsIn(out), statSync(join(out, 'a')).mode & 0o7777]).toEqual([{ ...files, other: 'own' }, 0o500])
    expect(warnings).toEqual([])
  })

  it('give way without overwrite only as a link to the same bytes', async () => {
    const [out, blobs] = [scratch(), folderOf({ blob: 'same' })]
    symlinkSync(join(blobs, 'blob'), join(out, 'a'))
    symlinkSync('b', join(out, 'b'))
    await expect(save(out, { a: 'same', b: 'new' })).rejects.toMatchObject(refusal(/replace b, which/))
    await save(out, { a: 'same' })
    expect([lstatSync(join(out, 'a')).isFile(), textsIn(blobs)]).toEqual([true, { blob: 'same' }])
  })

  it.each([
    ['older weights', { 'model.safetensors': 'own' }],
    ['an adapter', { 'adapter_config.json': '{}', 'adapter_model.safetensors': 'own' }],
  ])('that a loader would take, as %s, are refused, reported by verify, and removed with overwrite', async (_, own) => {
    const [out, names] = [folderOf({ ...own, 'pytorch_model.bin': 'harmless' }), Object.keys(own)]
    await expect(save(out, sharded(8))).rejects.toMatchObject(refusal(`a loader would take ${names.join(', ')} in`))
    await save(out, sharded(8), { overwrite: true })
    expect(namesIn(out)).toEqual([...Object.keys(sharded(8)), 'pytorch_model.bin'].sort())
    expect(warnings).toEqual([expect.stringContaining(names.join(', '))])
    const shadows = async () => findShadows(out, await readFetched(out), { hasher: peer.pool })
    expect(await shadows()).toEqual([])
    folderOf(own, out)
    expect((await shadows()).map(({ file }) => file)).toEqual(names)
  })

  it('that appear during the fetch are refused, and the parts are kept', async () => {
    const out = scratch()
    const meanwhile = () => folderOf({ 'config.json': 'own', 'model.safetensors': 'own' }, out)
    await expect(save(out, sharded(8), { meanwhile })).rejects.toMatchObject(refusal(/config.json.*model.safetensors/))
    expect(textsIn(out)).toEqual({ 'config.json': 'own', 'model.safetensors': 'own' })
    expect(readdirSync(join(out, '.tensorswap/parts'))).toHaveLength(4)
  })

  it('that appear or change during a fetch with overwrite are moved aside', async () => {
    const out = folderOf({ 'config.json': 'given up' })
    const meanwhile = () => folderOf({ 'config.json': 'written later', 'model.safetensors': 'saved later' }, out)
    await save(out, sharded(8), { meanwhile, overwrite: true })
    expect(textsIn(out)).toEqual(textsIn(folderOf(sharded(8))))
    expect(movedAside().sort()).toEqual(['saved later', 'written later'])
  })

  it('that appear after a crash in mid-switch are moved aside, also in a copy of the folder', async () => {
    const [first, out] = [scratch(), scratch()]
    await save(first, { a: 'old', b: 'old' })
    const files = { a: 'new', b: 'new', c: 'new' }
    await saveUntilJournal(first, files)
    cpSync(first, out, { recursive: true })
    folderOf({ b: 'edited', c: 'own' }, out)
    await save(out, files)
    expect([textsIn(out), movedAside().sort()]).toEqual([files, ['edited', 'own']])
  })
})

describe('a file of ours that was edited', () => {
  it('is moved aside by a repair or an upgrade, each time to a new place, and its mode stays', async () => {
    const out = scratch()
    await save(out, { 'sub/a': 'one', b: 'one' })
    folderOf({ 'sub/a': 'first edit' }, out)
    chmodSync(join(out, 'sub/a'), 0o600)
    await save(out, { 'sub/a': 'one', b: 'one' })
    await save(
      out,
      { 'sub/a': 'two', b: 'two' },
      { overwrite: true, meanwhile: () => folderOf({ 'sub/a': 'ONE' }, out) },
    )
    expect([textsIn(out), movedAside()]).toEqual([{ 'sub/a': 'two', b: 'two' }, ['first edit', 'ONE']])
    expect(statSync(join(out, 'sub/a')).mode & 0o777).toBe(0o600)
  })

  it('during the fetch stays, where it would have been removed or was found whole', async () => {
    const out = scratch()
    await save(out, { a: 'same', gone: 'old' })
    await save(out, { a: 'same', b: 'new' }, { meanwhile: () => folderOf({ gone: 'own' }, out) })
    const meanwhile = () => folderOf({ a: 'edit' }, out)
    await expect(save(out, { a: 'same', b: 'newer' }, { meanwhile })).rejects.toMatchObject({ code: 'SOURCE_CHANGED' })
    expect(textsIn(out)).toEqual({ a: 'edit', b: 'new', gone: 'own' })
  })

  it('and hides the new shards is refused, and only moved aside with overwrite', async () => {
    const out = scratch()
    await save(out, SINGLE)
    folderOf({ 'model.safetensors': 'tuned' }, out)
    await expect(save(out, sharded(8))).rejects.toMatchObject(refusal(/would take model.safetensors/))
    await save(out, sharded(8), { overwrite: true })
    expect([namesIn(out), movedAside()]).toEqual([Object.keys(sharded(8)).sort(), ['tuned']])
  })

  it('is not one that was only linked to another', async () => {
    const out = scratch()
    await save(out, { a: 'old', b: 'old' })
    rmSync(join(out, 'b'))
    linkSync(join(out, 'a'), join(out, 'b'))
    await save(out, { a: 'new', b: 'new' })
    expect([textsIn(out), warnings]).toEqual([{ a: 'new', b: 'new' }, []])
  })
})

describe('a file that was adopted', () => {
  const OWN = { a: 'own', b: 'own', c: 'own' }

  it('is moved aside or kept by an upgrade, however many fetches have found it whole', async () => {
    const out = folderOf(OWN)
    await save(out, { ...OWN, written: 'one' })
    await save(out, { ...OWN, written: 'one' }, { include: ['a'] })
    await save(out, { ...OWN, written: 'two' })
    await save(out, { a: 'new', b: 'own' })
    expect([textsIn(out), movedAside()]).toEqual([{ ...OWN, a: 'new' }, ['own']])
    expect(warnings).toContain('c is not in this version, but is kept: TensorSwap did not write it')
    await save(out, { a: 'newer' })
    expect([textsIn(out), movedAside()]).toEqual([{ ...OWN, a: 'newer' }, ['own']])
  })

  it('may be one that the user had brought up to date by hand', async () => {
    const out = scratch()
    await save(out, { a: 'one' })
    await save(folderOf({ a: 'two' }, out), { a: 'two' })
    await save(out, { a: 'three' })
    expect(movedAside()).toEqual(['two'])
  })

  it('outlasts a crash in mid-switch', async () => {
    const out = folderOf(OWN)
    await save(out, OWN)
    await saveUntilJournal(out, { a: 'new' })
    await save(out, { a: 'new' })
    expect([textsIn(out), movedAside()]).toEqual([{ ...OWN, a: 'new' }, ['own']])
  })

  it('is refused where it would hide the new weights, and is deleted only with overwrite', async () => {
    const [out, next] = [folderOf(SINGLE), { ...sharded(8), 'config.json': '{ }' }]
    await save(out, SINGLE)
    await expect(save(out, next)).rejects.toMatchObject(refusal(/would take model.safetensors/))
    await save(out, next, { overwrite: true })
    expect([textsIn(out), movedAside()]).toEqual([textsIn(folderOf(next)), []])
  })
})

describe('a model in the folder', () => {
  const papers = (text) => ({ 'README.md': text, 'LICENSE.txt': text, '.gitattributes': text, 'img/logo.png': text })
  const BASE = { ...SINGLE, ...papers('base'), 'tokenizer.json': 'base' }
  const ADAPTER = { 'adapter_config.json': '{}', 'adapter_model.safetensors': tensorFile({ lora: 8 }) }

  it.each([
    ['another with the same boilerplate', { ...papers('other'), 'whisper.gguf': 'other' }],
    ['an adapter', { ...ADAPTER, 'tokenizer.json': 'other', 'training_args.bin': '1', 'embeddings.pt': '1' }],
    ['a model with no weights', { 'config.json': '{ }', 'tokenizer.json': 'other' }],
  ])('loses nothing to %s', async (_, other) => {
    const out = scratch()
    await save(out, BASE)
    const before = textsIn(out)
    await save(out, other)
    expect(textsIn(out)).toEqual({ ...before, ...textsIn(folderOf(other)) })
    expect(movedAside().sort()).toEqual(
      Object.keys(other)
        .flatMap((path) => before[path] ?? [])
        .sort(),
    )
  })

  it("keeps a file that its adapter had too, when the adapter's leftovers are removed", async () => {
    const out = scratch()
    await save(out, BASE)
    await save(out, { ...ADAPTER, 'tokenizer.json': 'base', 'notes.txt': 'one' })
    await save(out, ADAPTER)
    expect(namesIn(out)).toEqual(Object.keys({ ...BASE, ...ADAPTER }).sort())
    expect(warnings).toEqual([expect.stringMatching(/^removed .*: notes.txt$/)])
  })

  it('keeps its weights until those of its next version come', async () => {
    const [out, next] = [scratch(), { ...sharded(8), 'config.json': '{ }' }]
    await save(out, SINGLE)
    await save(out, next, { include: ['config.json'] })
    expect(namesIn(out)).toEqual(Object.keys(SINGLE))
    await save(out, next)
    expect([namesIn(out), movedAside()]).toEqual([Object.keys(next).sort(), []])
  })
})

it.each([
  ['whole files', {}],
  ['a pick', { tensors: ['a'] }],
])('keeps the parts of %s through a fetch of other files of the model', async (_, options) => {
  const [out, files] = [scratch(), { ...SINGLE, 'a.txt': 'new' }]
  const meanwhile = () => folderOf({ 'a.txt': 'own' }, out)
  const include = options.tensors && ['a.txt']
  await expect(save(out, files, { ...options, include, meanwhile })).rejects.toMatchObject(refusal(/a.txt/))
  rmSync(join(out, 'a.txt'))
  await save(out, files, { include: ['config.json', 'a.txt'] })
  expect(readdirSync(join(out, '.tensorswap/parts'))).toHaveLength(1)
  await save(out, files)
  expect(existsSync(join(out, '.tensorswap/parts'))).toBe(false)
})

describe('other models in the folder', () => {
  it('stay if they share no path, can still be verified, and are upgraded by their own next versions', async () => {
    const out = scratch()
    const { root } = await save(out, { 'llama.gguf': 'one', 'llama.txt': 'one' })
    await save(out, { 'whisper.gguf': 'one' })
    const llama = await readFetched(out, root)
    expect([String(llama.manifest.root), await findDamage(out, llama, { hasher: peer.pool })]).toEqual([root, []])
    await save(out, { 'llama.gguf': 'two' })
    expect(textsIn(out)).toEqual({ 'llama.gguf': 'two', 'whisper.gguf': 'one' })
    expect(warnings).toEqual([expect.stringMatching(/^removed .*: llama.txt$/)])
    expect(readdirSync(join(out, '.tensorswap')).filter((name) => name.endsWith('.car'))).toHaveLength(2)
  })

  it('are not related by files that neither fetch picked', async () => {
    const out = scratch()
    await save(out, { README: 'one', a: 'one' }, { include: ['a'] })
    await save(out, { README: 'two', b: 'two' }, { include: ['b'] })
    expect(namesIn(out)).toEqual(['a', 'b'])
  })

  it('keep the files that an upgrade did not pick, as ours, but no shard that would load with the new ones', async () => {
    const out = scratch()
    await save(out, { ...sharded(8), notes: 'one' })
    await save(out, { ...sharded(16), notes: 'two' }, { include: ['*.json', 'model-1*'] })
    expect(namesIn(out)).toEqual(['config.json', 'model-1.safetensors', 'model.safetensors.index.json', 'notes'])
    await save(out, { ...sharded(16), notes: 'two' })
    expect([textsIn(out).notes, movedAside()]).toEqual(['two', []])
  })

  it('keep a pick when only small files are fetched after it', async () => {
    const out = scratch()
    await save(out, SINGLE, { tensors: ['a'] })
    await save(out, SINGLE, { include: ['config.json'] })
    expect(namesIn(out)).toEqual(['config.json', 'pick-model.safetensors', 'pick-model.safetensors.index.json'])
    expect((await readFetched(out)).files).toHaveLength(3)
  })
})

it('keeps names apart that differ in case or Unicode form, on a disk that does', async () => {
  const [out, files] = [scratch(), { a: '1', A: '2', '\u00e9': '3', 'e\u0301': '4', 'b:c.': '5' }]
  await save(out, files)
  expect([textsIn(out), readdirSync(join(out, '.tensorswap')).length]).toEqual([files, 2])
})
