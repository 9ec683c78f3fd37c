import { generateKeyPairSync } from 'node:crypto'
import { appendFileSync, symlinkSync, truncateSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { Home } from '../../../dist/store/home/home.js'
import { scanSource } from '../../../dist/store/source/scan.js'
import { folderOf } from '../../support/folders.js'
import { startPeer } from '../../support/peers.js'
import { seededBytes } from '../../support/random.js'

const TOKEN = `hf_${'aB'.repeat(17)}`

async function scanned(dir, options) {
  const warnings = []
  const { files } = await scanSource(dir, { onWarning: (text) => warnings.push(text), ...options })
  return { names: files.map(({ name }) => name).sort(), said: warnings.join('\n') }
}

it('leaves out private files, and names each', async () => {
  const { ticket } = await (await startPeer()).share(folderOf({ a: '1' }))
  const pem = generateKeyPairSync('ed25519').privateKey.export({ type: 'pkcs8', format: 'pem' })
  const secrets = {
    '.env': '',
    'sub/.env.local': '',
    'prod.env': 'PASSWORD=x\n',
    '.envrc': 'export PASSWORD=x\n',
    '.netrc': '',
    '.netrc.bak': '',
    '.env~': '',
    '.env_prod': '',
    '#.env#': '',
    'prod.env.old': 'PASSWORD=x\n',
    'escaped.json': JSON.stringify([`ticket:\n${ticket}`]),
    'key.ipynb': JSON.stringify(pem.split(/(?<=\n)/), null, 1),
    '.bash_history': '',
    ticket: `${ticket}\n`,
    'from-powershell.txt': Buffer.from(`\ufeff${ticket}\r\n`, 'utf16le'),
    'share.log': `${'hashing\n'.repeat(9000)}{"event":"sharing","ticket":"${ticket}"}\n`,
    'run.sh': `KEY=tskey1${seededBytes(32, 1).toString('hex')}\n`,
    'hf/token': TOKEN,
    'deploy.pem': pem,
    'account.json': JSON.stringify({ private_key: pem }),
    credentials: `[default]\naws_secret_access_key = ${'aB'.repeat(20)}\n`,
  }
  const dir = folderOf({ ...secrets, '.ssh/config': '', 'w.bin': '1' })
  symlinkSync('.ssh/config', join(dir, 'alias'))
  const { names, said } = await scanned(dir)
  expect(names).toEqual(['w.bin'])
  for (const name of [...Object.keys(secrets), '.ssh/', 'alias']) expect(said).toContain(` ${name}`)
})

it.each(['\\n', '\\t', '\\u0020', '\x1b[1;32m', '\\u001b[0m', '\x1b[K', '%3D', 'token_'])(
  'finds a token after %j',
  async (before) => {
    const files = { hub: `a${before}${TOKEN}`, git: `a${before}ghp_${'aB'.repeat(18)}`, 'w.bin': '1' }
    expect((await scanned(folderOf(files))).names).toEqual(['w.bin'])
  },
)

it('searches large text, but no weights or vocabularies', async () => {
  const across = `${'\n'.repeat(2 ** 20 - 9)}${TOKEN}\n`
  const kept = { 'tokenizer.json': across, 'w.bin': across, 'clean.log': 'step\n'.repeat(2 ** 18) }
  const secrets = {
    'train.log': `\0${across}${'step\n'.repeat(999)}`,
    'run.ipynb': JSON.stringify([across]),
    'powershell.txt': Buffer.from(`\ufeff${across}`, 'utf16le'),
  }
  expect(await scanned(folderOf({ ...kept, ...secrets }))).toEqual({
    names: Object.keys(kept).sort(),
    said: 'left out as private (it holds a Hugging Face token): powershell.txt, run.ipynb, train.log',
  })
})

it('searches both ends of text that is too large, and says that it did no more', async () => {
  const dir = folderOf({ 'clean.log': '', 'failed.log': '' })
  for (const name of ['clean.log', 'failed.log']) truncateSync(join(dir, name), 2 ** 30)
  appendFileSync(join(dir, 'failed.log'), TOKEN)
  const said = expect.stringMatching(/failed.log\nshared, but too large to be searched .*: clean.log$/)
  expect(await scanned(dir)).toEqual({ names: ['clean.log'], said })
})

it('refuses a secret in code that a config has the loader import, and leaves out other code', async () => {
  const files = {
    'config.json': JSON.stringify({ auto_map: { AutoModel: 'modeling_x.X' } }),
    'modeling_x.py': 'from .layers import Block\n',
    'layers.py': 'from . import (\n  ops,\n)\n',
    'ops.py': '',
    'model_index.json': JSON.stringify({ unet: ['my_unet', 'MyUNet'] }),
    'unet/my_unet.py': '',
  }
  for (const name of Object.keys(files).filter((each) => each.endsWith('.py')))
    await expect(scanned(folderOf({ ...files, [name]: `# ${TOKEN}` }))).rejects.toThrow(`${name} holds a Hugging Face`)
  expect((await scanned(folderOf({ ...files, 'train.py': TOKEN }))).names).toEqual(Object.keys(files).sort())
})

it('keeps files that only look private, and says nothing', async () => {
  const { ticket } = await (await startPeer()).share(folderOf({ a: '1' }), { public: true })
  const files = {
    '.env.example': 'HF_TOKEN=\n',
    '.env_sample': 'A=b\n',
    'train.py': `rl${TOKEN} = 1`,
    '.gitattributes': '*.bin filter=lfs\n',
    'README.md': `Set HF_TOKEN=hf_${'x'.repeat(34)}, and get tswap1… or the public ${ticket}`,
    'cartpole.env': seededBytes(100, 1),
    'identity.json': '{"name":"a model"}',
    'tokenizer.json': '{"vocab":{"hf_":1,"token":2,"-----BEGIN PRIVATE KEY-----":3}}',
  }
  expect(await scanned(folderOf(files))).toEqual({ names: Object.keys(files).sort(), said: '' })
})

it("leaves out its own home under any name, and another peer's", async () => {
  const dir = folderOf({ 'w.bin': '1', 'own/follows/model.bin': '2', 'other/channels/model.bin': '3' })
  await new Home(join(dir, 'other')).identitySeed()
  symlinkSync('own', join(dir, 'link'))
  const home = new Home(join(dir, 'link'))
  expect(await scanned(dir, { home })).toEqual({
    names: ['w.bin'],
    said: "left out as private (TensorSwap's home): link/, other/, own/",
  })
  expect((await scanned(join(dir, 'own/follows'), { home })).names).toEqual(['model.bin'])
})

it('takes only the other files of a folder that is also the home', async () => {
  const dir = folderOf({ 'w.bin': '1', 'hashes/a': '2' })
  const home = new Home(dir)
  await home.sourceKey('any', false)
  expect(await scanned(dir, { home })).toEqual({ names: ['w.bin'], said: expect.stringMatching(/hashes, secrets$/) })
})

it('gives away a private file only if its path is spelled out', async () => {
  const dir = folderOf({ '.config/a': '', '.config/b': '', notes: TOKEN, 'w.bin': '1' })
  expect((await scanned(dir, { include: ['*', 'note?'] })).names).toEqual(['w.bin'])
  expect((await scanned(dir, { include: ['*', 'notes', '.config/a'] })).names).toEqual(['.config/a', 'notes', 'w.bin'])
  expect((await scanned(join(dir, 'notes'))).names).toEqual(['notes'])
})

it('refuses a secret in a file that the model needs, as leaving it out would change the model', async () => {
  const dir = folderOf({ 'tokenizer_config.json': JSON.stringify({ token: TOKEN }), 'w.bin': '1' })
  await expect(scanned(dir)).rejects.toThrow(/tokenizer_config.json holds a Hugging Face token.*--include/)
})
