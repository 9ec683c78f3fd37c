import { once } from 'node:events'
import { createServer } from 'node:net'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { expect, it, onTestFinished } from 'vitest'
import { folderOf } from '../support/folders.js'
import { cli, cliGet, startPeer } from '../support/peers.js'
import { safetensorsFile } from '../support/safetensors.js'
import { scratch } from '../support/scratch.js'

/** Runs a command against a socket that never answers, and interrupts it once it has asked. */
async function interrupted(args) {
  const path = join(scratch(), 'sock')
  const server = createServer().listen(path)
  onTestFinished(() => void server.close())
  const child = cli([...args, '--socket', path])
  const [socket] = await once(server, 'connection')
  let call
  for await (const line of createInterface({ input: socket })) {
    call = JSON.parse(line)
    if (call.args !== undefined) break
  }
  socket.resume()
  child.kill('SIGINT')
  await child.ended
  return { request: call.args, stderr: child.stderr }
}

it('warns of an include that takes nothing, though another does', async () => {
  const peer = await startPeer()
  const { ticket } = await peer.share(folderOf({ 'a.json': '{}', 'b.txt': 'b' }), { include: ['*.json', '*.text'] })
  expect(peer.warnings).toEqual(["include '*.text' takes no file"])
  const { stderr } = await cliGet(ticket, scratch(), ['--include', 'a*', '--include', 'c*'])
  expect(stderr.match(/include '.*' takes no file/g)).toEqual(["include 'c*' takes no file"])
})

it('warns a sharer of an exclude that holds nothing back', async () => {
  const [peer, source] = [
    await startPeer(),
    folderOf({ a: '1', 'b.pt': '2', 'logs/c': '3', 'keys/d': '4', '.git/e': '5' }),
  ]
  await peer.share(source, { exclude: ['*.pt', 'logs/', '.git/', '*.pth', 'keys'] })
  expect(peer.warnings).toEqual([
    "exclude 'keys' may not do what is meant; for the folder, write 'keys/'",
    "exclude '*.pth' leaves out no file",
  ])
})

it.each([
  [['get', 'hf://org/name', '-o', 'x', '--include', 'a', 'b'], '--include takes one glob, so repeat it'],
  [['add', 'org/name'], 'write a Hub repo as hf://org/name'],
  [['ls', 's3a://bucket/model'], 'write a model in S3 as s3://bucket/prefix'],
])('says how to write %j', async (args, advice) => {
  expect((await cli(args).ended).stderr).toContain(advice)
})

it('warns of an idle include in open', async () => {
  const [sharer, peer] = [await startPeer(), await startPeer()]
  const { ticket } = await sharer.share(folderOf({ 'a.json': '{}', 'b.txt': 'b' }))
  await peer.open(ticket, { include: ['*.json', '*.txt'], exclude: ['b*'] })
  expect(peer.warnings).toEqual(["include '*.txt' takes no file"])
})

it('names an unknown option that stands in for a required one', async () => {
  const { status, stderr } = await cli(['get', 'hf://org/name', '--local-dir=x', '--include', '-y']).ended
  expect([status, stderr]).toEqual([
    2,
    expect.stringContaining("unknown option '--local-dir', and required option '-o"),
  ])
  expect((await cli(['keygen']).ended).stderr).toMatch(/^error: required option '-o/)
})

it('does not tell a publisher to download its own checkpoint again', async () => {
  const cut = safetensorsFile([{ name: 'w', data: Buffer.alloc(8) }]).subarray(0, -1)
  const publishing = (await startPeer()).publish('run', folderOf({ 'model.safetensors': cut }))
  await expect(publishing).rejects.toThrow(/shorter than its header says; publish it once it is wholly written$/)
})

it('does not say that an interrupted status carries on', async () => {
  expect((await interrupted(['status'])).stderr).toMatch(/interrupted by SIGINT[^;]*$/)
})

it('takes metadata with spaces, quotes or a CR around it', async () => {
  const { request } = await interrupted(['publish', 'run', '.', '--metadata', 'step = 7\r', '--metadata', `'a="b"'`])
  expect(request.metadata).toEqual({ step: '7', a: '"b"' })
})

it('says where the peers of add are named', async () => {
  const child = cli(['add', '.', '--peer', '127.0.0.1:1'])
  await child.ended
  expect(child.stderr).toMatch(/give --peer to tensorswap daemon/)
})

it.each([
  [['get', 'hf://org/name', '-o', 's3://bucket/x'], /-o must be a path on this machine.*does not upload/],
  [['add', 'hf://org/name', '-o', 'hf://org/copy'], /-o must be a path on this machine/],
  [['ls', 's3://bucket/x', '--endpoint-url', 'http://localhost'], /set AWS_ENDPOINT_URL instead/],
  [['verify', 's3://bucket/x'], /takes the folder that get has filled/],
])('explains what is wrong with %j', async (words, message) => {
  expect(await cli(words).ended).toMatchObject({ status: 2, stderr: expect.stringMatching(message) })
})

const PULLING = ['daemon', '--hub', '127.0.0.1:7450', '--hub-pull']

it.each([
  [PULLING, { HF_ENDPOINT: 'http://localhost:7450/' }, /HF_ENDPOINT names this daemon's own mirror/],
  [['daemon', '--max-disk', '500'], { TENSORSWAP_MAXDISK: '5G' }, /write TENSORSWAP_MAX_DISK.*with a unit/s],
  [['ls', 'https://huggingface.co/org/name'], {}, /write a Hub repo as hf:\/\/org\/name/],
])('refuses %j with %j, and says why', async (words, env, message) => {
  expect(await cli(words, { env }).ended).toMatchObject({ status: 2, stderr: expect.stringMatching(message) })
})
