import { readFileSync, rmSync, truncateSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, it } from 'vitest'
import { parseSize, parseTime } from '../../dist/cli/units.js'
import { ERROR_CODES } from '../../dist/errors.js'
import { awkwardModel, flipByte, folderOf, MIB, tensorFile } from '../support/folders.js'
import { cli, cliGet, cliShare, openShared } from '../support/peers.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'

const named = (child, name) => child.events.filter(({ event }) => event === name)
const LAYERED = {
  'model.safetensors': tensorFile({
    'h.0.w': MIB,
    'h.1.w': 2 * MIB,
    'h.10.w': 30,
    'h.2.w': 20,
    'ln_f.weight': 8,
    'wte.weight': 9,
  }),
  'a.txt': 'a',
  'b.txt': 'b',
}

describe('ls', () => {
  it('lists tensors in computation order from the manifest alone, the same for a ticket and a path', async () => {
    const source = await ScriptedPeer.start(LAYERED)
    const remote = await cli(['ls', source.ticket, '--tensors', '--json']).succeeded()
    expect(named(remote, 'tensor').map(({ name, layer }) => `${name} ${layer}`)).toEqual([
      'wte.weight undefined',
      'h.0.w 0',
      'h.1.w 1',
      'h.2.w 2',
      'h.10.w 3',
      'ln_f.weight undefined',
    ])
    expect(source.wants).toEqual([])
    const local = await cli(['ls', folderOf(LAYERED), '--tensors', '--json']).succeeded()
    expect([named(local, 'model'), named(local, 'tensor')]).toEqual([named(remote, 'model'), named(remote, 'tensor')])
  })

  it('names the files that a share of a fetched folder would take besides', async () => {
    const [{ model }, out] = [await openShared({ a: '1' }), scratch()]
    await model.save(out)
    folderOf({ 'sub/notes.txt': 'mine', '.env.local': '' }, out)
    const listed = await cli(['ls', out, '--json']).succeeded()
    expect(named(listed, 'file').map(({ path }) => path)).toEqual(['a'])
    expect(named(listed, 'warning').at(-1).message).toMatch(/would also take sub\/notes.txt$/)
  })

  it('lists only the pick of a ticket, a path and a fetched folder, and warns of an idle glob', async () => {
    const [{ share, model }, out] = [await openShared(LAYERED), scratch()]
    await model.save(out)
    const globs = ['--include', '*.txt', '--include', '*.bin', '--exclude', 'b*', '--json']
    for (const given of [share.ticket, folderOf(LAYERED), out]) {
      const listed = await cli(['ls', given, ...globs]).succeeded()
      expect(named(listed, 'file').map(({ path }) => path)).toEqual(['a.txt'])
      expect(named(listed, 'warning').map(({ message }) => message)).toEqual(["include '*.bin' takes no file"])
    }
    expect((await cli(['ls', out, '--include', '*.bin', '--json']).ended).events.at(-1).code).toBe('NO_MATCH')
  })

  it('keeps a name with control characters from reaching the terminal', async () => {
    const { stdout } = await cli(['ls', folderOf({ 'a\x1b[2J\nb': '123' })]).succeeded()
    expect(stdout).toMatch(/^bafy\w+\n +3 B {2}a\\u001b\[2J\\u000ab\n$/)
  })
})

describe('verify', () => {
  it('passes a fetched folder offline, and then names each damaged file and tensor', async () => {
    const [{ ticket, root, child }, out] = [await cliShare(folderOf(LAYERED)), scratch()]
    await cliGet(ticket, out)
    await child.kill()
    expect((await cli(['verify', out, '--root', root]).succeeded()).stdout).toMatch(/^ok: 3 files/)
    const wrongRoot = await cli([
      'verify',
      out,
      '--root',
      'bafybeichrpnshsc4xdggrbtmbf4l5b2mhnrkvxieg73xe5s5nnbk6575wu',
    ]).ended
    expect([wrongRoot.status, wrongRoot.stderr]).toEqual([1, expect.stringContaining(`holds ${root}, not`)])

    const path = join(out, 'model.safetensors')
    flipByte(path, 10)
    flipByte(path, 3 * MIB)
    truncateSync(path, LAYERED['model.safetensors'].length - 4)
    rmSync(join(out, 'a.txt'))
    const damaged = await cli(['verify', out, '--json']).ended
    expect([damaged.status, damaged.events.at(-1).code]).toEqual([1, 'DAMAGED'])
    expect(named(damaged, 'damaged')).toMatchObject([
      { file: 'a.txt', problem: expect.stringMatching(/missing/) },
      {
        file: 'model.safetensors',
        problem: expect.stringMatching(/4 bytes too short.*damaged header/),
        tensors: ['h.1.w', 'wte.weight'],
      },
    ])
  })

  it('checks a pick, which ls shows with the layers of the whole model', async () => {
    const [{ ticket }, out] = [await cliShare(folderOf(LAYERED)), scratch()]
    await cliGet(ticket, out, ['--layers', '2-3', '--tensors', 'wte.*'])
    await cli(['verify', out]).succeeded()
    const listed = named(await cli(['ls', out, '--tensors', '--json']).succeeded(), 'tensor')
    expect(listed.map(({ name, layer }) => [name, layer])).toEqual([
      ['wte.weight', undefined],
      ['h.2.w', 2],
      ['h.10.w', 3],
    ])
    flipByte(join(out, 'pick-model.safetensors'), -1)
    expect((await cli(['verify', out]).ended).stdout).toBe(
      'pick-model.safetensors has 1 damaged block\n  tensor wte.weight\n',
    )
  })
})

describe('doctor', () => {
  it('says what is in use, and what stands in the way of a model', async () => {
    const { ticket, child } = await cliShare(folderOf(awkwardModel()))
    const { stdout } = await cli(['doctor', ticket], { env: { TENSORSWAP_NATIVE: '0' } }).succeeded()
    for (const line of [
      /warning +addon +not in use/,
      /ok +SHA-256 +node:crypto/,
      /ok +lane port +\d+/,
      /ok +manifest +6 files, 7 tensors/,
      /ok +lane +open/,
    ]) {
      expect(stdout).toMatch(line)
    }
    await child.kill()
    const gone = await cli(['doctor', ticket, '--wait', '1s']).ended
    expect([gone.status, gone.stderr]).toEqual([
      1,
      expect.stringMatching(/127.0.0.1:\d+ .*connection refused.*\[UNREACHABLE\]/),
    ])
  })
})

describe('demo', () => {
  it('moves a given model between two processes', async () => {
    const { stdout, stderr } = await cli(['demo', folderOf(awkwardModel())]).succeeded()
    expect(stdout).toMatch(/^9\.0 MiB verified and synced in .* at .*\/s\n$/)
    expect(() => process.kill(Number(/process (\d+) shares/.exec(stderr)[1]), 0)).toThrow('ESRCH')
  })
})

describe('bad input', () => {
  const ROOT = 'bafybeichrpnshsc4xdggrbtmbf4l5b2mhnrkvxieg73xe5s5nnbk6575wu'

  it.each([
    [['get', 'tswap1abcdefgh', '-o', 'out'], 'BAD_TICKET', /mistyped or cut short/],
    [['get', 'file', '-o', 'out'], 'BAD_TICKET', /write @file/],
    [['get', '@absent', '-o', 'out'], 'NOT_FOUND', /cannot read absent/],
    [['get', ROOT], 'BAD_ARGUMENT', /--output/],
    [['get', ROOT, '-o', 'out', '--timeout', 'soon'], 'BAD_ARGUMENT', /--timeout 'soon' is not a time/],
    [['get', ROOT, '-o', 'out', '--layers', '9-1'], 'BAD_ARGUMENT', /--layers '9-1'/],
    [['get', ROOT, '-o', 'file/out'], 'BAD_PATH', /file is a file, not a folder/],
    [['share', 'absent'], 'NOT_FOUND', /cannot read absent/],
    [['share', '.', '--include', '*.bin'], 'NO_MATCH', /include '\*.bin'; the files are file/],
    [['verify', '.'], 'NOT_FOUND', /not a fetched folder/],
    [['get', 'tswap1abcd', 'efgh', '-o', 'out'], 'BAD_ARGUMENT', /needs quotes/],
    [['rm', 'policy'], 'BAD_TICKET', /rm --channel/],
    [['shore'], 'BAD_ARGUMENT', /unknown command 'shore'/],
  ])('%j exits 2 with %s', async (args, code, message) => {
    const { status, events } = await cli([...args, '--json'], { cwd: folderOf({ file: '' }) }).ended
    expect([status, events]).toEqual([
      2,
      [{ event: 'error', code, message: expect.stringMatching(message), retryable: false }],
    ])
  })

  it('is not found in the usual spellings of sizes and times', () => {
    expect(['512M', '512MiB', '1.5g', '2 kB', '77'].map(parseSize)).toEqual([
      512 * MIB,
      512 * MIB,
      1536 * MIB,
      2000,
      77,
    ])
    expect(['90s', '90', '1m30s', '1.5min', '250ms', '1h'].map(parseTime)).toEqual([
      90_000, 90_000, 90_000, 90_000, 250, 3_600_000,
    ])
  })
})

it('has every error code in the docs', () => {
  const docs = readFileSync(new URL('../../docs/reference/command-line.md', import.meta.url), 'utf8')
  expect(ERROR_CODES.filter((code) => !docs.includes(`\`${code}\``))).toEqual([])
})
