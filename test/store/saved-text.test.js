import { join } from 'node:path'
import { afterEach, describe, expect, it, vi } from 'vitest'
import { peerOptionsOf } from '../../dist/cli/peer-flags.js'
import { checkIsModel, modelText } from '../../dist/cli/tickets.js'
import { hubEnvironment } from '../../dist/origin/hub/environment.js'
import { parseIndex } from '../../dist/safetensors/index-file.js'
import * as tickets from '../../dist/session/ticket.js'
import { readKeyFile } from '../../dist/store/home/key-file.js'
import { CONTACT, MANIFEST, SECRET } from '../fuzz/targets/samples.js'
import { folderOf } from '../support/folders.js'

const wide = (text) => Buffer.from(`\ufeff${text.replaceAll('\n', '\r\n')}\r\n`, 'utf16le')
const SAVED = {
  'CRLF and a byte-order mark': (text) => `\ufeff${text.replaceAll('\n', '\r\n')}\r\n`,
  'UTF-16': wide,
  'big-endian UTF-16': (text) => wide(text).swap16(),
  'blank lines': (text) => `\n  ${text} \n${' '.repeat(200)}\n`,
}
const TYPED = {
  quotes: (word) => ` "${word}"\n`,
  'curly quotes': (word) => `„${word}“`,
  'angle brackets': (word) => `<${word}>`,
  'a line wrap': (word) => word.replace(/.{30}/g, '$&\r\n  '),
  'soft hyphens and direction marks': (word) => `\u202a${word.replace(/.{30}/g, '$&\u00ad')}\u202c`,
}
const COMMON = { secret: SECRET, peers: [CONTACT] }
const TICKETS = [
  [tickets.encodeTicket({ ...COMMON, root: MANIFEST.root }), tickets.parseTicket],
  [tickets.encodeGroupTicket({ ...COMMON, minWorkers: 2, etcd: [] }), tickets.parseGroupTicket],
  [tickets.encodeChannelTicket({ ...COMMON, publicKey: SECRET }), tickets.parseChannelTicket],
]

const fileOf = (contents) => join(folderOf({ saved: contents }), 'saved')

describe.each(Object.entries({ ...SAVED, ...TYPED }))('with %s', (_, alter) => {
  it('a ticket of any kind is read from a file', async () => {
    for (const [ticket, parse] of TICKETS) {
      const text = await modelText(`@${fileOf(alter(ticket))}`, new AbortController().signal)
      checkIsModel(text)
      expect(parse(text)).toEqual(parse(ticket))
    }
  })

  it('a key is read', async () => {
    expect(await readKeyFile(fileOf(alter(`tskey1${'0f'.repeat(32)}`)))).toEqual(Buffer.alloc(32, 15))
  })
})

describe.each(Object.entries(SAVED))('saved with %s', (_, alter) => {
  it('an index is read', () => {
    const bytes = Buffer.from(alter(JSON.stringify({ weight_map: { é: 'a.safetensors' } }, null, 2)))
    expect([...parseIndex(bytes, 'model.safetensors.index.json')]).toEqual([['é', 'a.safetensors']])
  })

  it("the Hub's token is read", async () => {
    expect(await hubEnvironment({ HF_TOKEN_PATH: fileOf(alter('"hf_abc"')) }).token()).toBe('hf_abc')
  })
})

afterEach(() => vi.unstubAllEnvs())

it.each(['%\r', '"%"', " '%' \r\n"])('variables are read from an env file that has %j', async (form) => {
  const set = { HOME: '/a b', MDNS: '1', LANE_PORT: '7', COMPRESS: 'off', PEER: 'a:1, b:2', ZONE: '' }
  for (const [name, value] of Object.entries(set)) vi.stubEnv(`TENSORSWAP_${name}`, form.replace('%', value))
  const expected = { home: '/a b', mdns: true, lanePort: 7, compress: 'off', peers: ['a:1', 'b:2'], zone: undefined }
  expect(peerOptionsOf({})).toMatchObject(expected)
  const hub = hubEnvironment({ HF_TOKEN: form.replace('%', 'hf_abc'), HF_HUB_OFFLINE: form.replace('%', '1') })
  expect([await hub.token(), hub.isOffline]).toEqual(['hf_abc', true])
})
