// Follows the README and the six guides as a reader does, with the code blocks that the pages have now.
import { readFileSync } from 'node:fs'
import { fileURLToPath } from 'node:url'
import { expect, it } from 'vitest'
import { parseHeader } from '../../dist/safetensors/index.js'
import { REPO } from '../origin/stand-in.js'
import { certificateAuthority, etcdFlagsOf } from '../support/certificates.js'
import { startEtcd } from '../support/etcd.js'
import { digestsOf, folderOf } from '../support/folders.js'
import { setUp, signalAll } from './machine.js'
import { textOf } from './page.js'
import { startSglang } from './sglang.js'
import { LAYERS, tinyModel } from './tiny-model.js'

const expectModelIn = (dir) => expect(digestsOf(dir)).toEqual(digestsOf(folderOf(tinyModel())))

/** Waits for workers to end, and expects all to have printed the same sum of their weights. */
async function expectEqualWeights(workers) {
  await Promise.all(workers.map((worker) => worker.succeeded()))
  const sums = workers.map(({ stdout }) => Number(/^sum of the weights: (.+)$/m.exec(stdout)[1]))
  expect(sums[0]).not.toBeNaN()
  expect(new Set(sums).size).toBe(1)
}

it('shares a model', async () => {
  const { page, machines } = await setUp('docs/guides/share-a-model.md', 2)
  const [first, second] = machines
  await first.startServing(page.next('tensorswap share'))
  first.copyTo('smollm2.ticket', second)
  await second.run(page.next('tensorswap get'))
  expectModelIn(second.path('smollm2'))

  const listed = await second.run(page.next('--layers 15-29'))
  expect(listed.stdout).toContain('model.layers.0.mlp.up_proj.weight')
  const { tensors } = parseHeader(readFileSync(second.path('stage1/pick-model.safetensors')))
  const layers = new Set([...tensors.keys()].map((name) => Number(name.split('.')[2])))
  expect(layers).toEqual(new Set(Array.from({ length: 15 }, (_, index) => 15 + index)))

  second.save(page.next('# generate.py'))
  const generated = await second.run(page.next('python generate.py'))
  expect(generated.stdout).toMatch(/^Gravity is( \w+){8}$/m)

  second.save(page.next('// layers.mjs'))
  const streamed = await second.run(page.next('node layers.mjs'))
  const numbered = Array.from({ length: LAYERS }, (_, layer) => `model.layers.${layer}: 9 tensors\n`)
  expect(streamed.stdout).toBe(`model.embed_tokens: 1 tensors\n${numbered.join('')}model.norm: 1 tensors\n`)

  await second.run(page.next('tensorswap doctor'))
  page.expectNoneLeft()
})

it('starts a cold fleet, and reads a model early', async () => {
  const { page, machines } = await setUp('docs/guides/cold-fleet.md', 4)
  const [first, reader, ...fleet] = machines
  page.replace('gpu-1:7447', (await first.startDaemon(page.next('tensorswap keygen'))).address)
  first.copyTo('team.key', ...fleet)
  const get = page.next('tensorswap get')
  await Promise.all(fleet.map((machine) => machine.run(get)))
  for (const machine of fleet) expectModelIn(machine.path('smollm2'))

  const listed = await reader.run(page.next('--early'))
  expect(listed.stdout).toContain('model.layers.29.mlp.up_proj.weight')
  const { tensors } = parseHeader(readFileSync(reader.path('stage0/pick-model.safetensors')))
  expect(new Set([...tensors.keys()].map((name) => name.split('.')[2])).size).toBe(8)
  reader.save(page.next('# first_layers.py'))
  const { stdout } = await reader.run(page.next('python first_layers.py'))
  expect(stdout).toMatch(/^model.embed_tokens.weight .*\nmodel.layers.0\./)
  page.expectNoneLeft()
})

it('runs a fleet: a pull, a rollout, a rollback, a compile cache and a clean-up', async () => {
  const { page, hub, machines } = await setUp('docs/guides/fleet.md', 2)
  const [first, second] = machines
  // The page says which of the blocks for Kubernetes are run, and test/interop/kubernetes.test.js runs them.
  const pass = (...excerpts) => excerpts.map((excerpt) => page.next(excerpt))
  pass('docker build', '# fleet.yaml', 'helm upgrade', 'kubectl -n tensorswap exec')

  page.replace('--hub 127.0.0.1:7450', '--hub 127.0.0.1:0')
  const daemons = [await first.startDaemon(page.next('tensorswap keygen'))]
  first.copyTo('team.key', second)
  page.replace('gpu-1:7447', daemons[0].address)
  daemons.push(await second.startDaemon(page.next('--peer')))
  const download = page.next('hf download')
  await Promise.all(machines.map((machine, at) => machine.run(download.replace('127.0.0.1:7450', daemons[at].hub))))
  const model = digestsOf(folderOf(hub.files))
  for (const machine of machines) expect(digestsOf(machine.path('smollm2'))).toMatchObject(model)
  expect(hub.counts.payloadBytes).toBeLessThan(1.1 * hub.files['model.safetensors'].length)
  pass('# vllm.yaml', 'kubectl apply', 'sglang', 'clusterstoragecontainer')

  const commitAt = async (daemon) => (await (await fetch(`http://${daemon.hub}/api/models/${REPO}`)).json()).sha
  const commits = () => Promise.all(daemons.map(commitAt))
  const modelsOf = async (machine) => (await machine.run('tensorswap status --json')).events[0].models
  const rollOut = page.next('tensorswap add')
  await first.run(rollOut)
  const [good, bad] = [hub.commit, hub.addCommit({ ...hub.files, 'config.json': '{}' })]
  await first.run(rollOut)
  for (const machine of machines) expect(JSON.stringify(await modelsOf(machine))).toContain(bad)
  expect(await commits()).toEqual([bad, bad])
  page.replace('<commit>', good)
  await second.run(page.next('tensorswap pin'))
  expect(await commits()).toEqual([good, good])
  await first.run(page.next('tensorswap unpin'))
  expect(await commits()).toEqual([bad, bad])

  await first.run(`mkdir steps
    for step in 1 2; do echo $step >steps/step.txt; tensorswap publish policy steps --ticket-file policy.ticket; done`)
  first.copyTo('policy.ticket', second)
  await second.run('tensorswap follow @policy.ticket -o policy --once')
  await second.start(page.next('--number 1')).until(({ stdout }) => stdout !== '')
  expect(readFileSync(second.path('policy/current/step.txt'), 'utf8')).toBe('1\n')

  pass('tar -C')
  const cache = folderOf({ '3f9a/rank_0_0/graph.py': 'compiled', '3f9a/rank_0_0/kernel.so': 'machine code' })
  page.replace('/srv/tensorswap/torch_compile_cache', cache)
  page.replace('~/', second.path('/'))
  await first.run(page.next('--as'))
  await second.run(`HF_ENDPOINT=http://${daemons[1].hub} ${page.next('hf download')}`)
  expect(digestsOf(second.path('.cache/vllm/torch_compile_cache'))).toMatchObject(digestsOf(cache))

  await second.run(page.next('tensorswap rm'))
  for (const machine of machines) expect(JSON.stringify(await modelsOf(machine))).not.toContain(REPO)
  pass('helm uninstall')
  page.expectNoneLeft()
})

it('feeds a rollout server, from Python and from a folder', async () => {
  const { page, machines } = await setUp('docs/guides/feed-rollout-servers.md', 2)
  const [trainer, server] = machines
  const download = page.next('tensorswap get')
  await Promise.all(machines.map((machine) => machine.run(download)))
  trainer.save(page.next('# trainer.py'))
  const training = trainer.start(page.next('python trainer.py'))
  await training.until(({ stdout }) => stdout.includes('published version 1'))
  trainer.copyTo('policy.ticket', server)
  // python/tests/vllm runs the Python of these blocks with real engines, and starts servers with the same settings.
  for (const excerpt of ['--additional-config', 'vllm.follow', '--weight-transfer-config', 'trainer_init', 'llm.init_'])
    page.next(excerpt)
  server.save(page.next('# server.py'))
  const serving = server.start(page.next('python server.py'))
  const isSmall = ([, wireBytes, bytes]) => wireBytes > 0 && wireBytes < bytes / 10
  await serving.until(({ stdout }) => [...stdout.matchAll(/^step \d+: fetched (\d+) of (\d+) bytes$/gm)].some(isSmall))
  await Promise.all([training, serving].map((child) => signalAll(child, 'SIGTERM')))

  await trainer.startDaemon(page.next('tensorswap daemon'))
  const publish = page.next('tensorswap publish')
  await trainer.run(publish)
  trainer.copyTo('checkpoints.ticket', server)
  const sglang = await startSglang()
  page.replace('127.0.0.1:30000', sglang.address)
  page.replace('-o policy', `-o 'a "policy" \\ é'`)
  server.save(page.next('# reload.py'))
  const following = server.start(page.next('tensorswap follow'))
  await following.until(({ stderr }) => stderr.includes('SGLang has version 1'))
  expectModelIn(sglang.loaded.model_path)
  trainer.save('step 2', 'smollm2/progress.txt')
  await trainer.run(publish)
  await following.until(({ stderr }) => stderr.includes('SGLang has version 2'))
  expect(sglang.loaded.weight_version).toBe('2')
  expect(digestsOf(sglang.loaded.model_path)).toMatchObject(digestsOf(trainer.path('smollm2')))
  await trainer.run(`rm smollm2/config.json; ${publish}`)
  await following.until(({ stderr }) => /SGLang refused version 3: .*no config/.test(stderr))
  page.expectNoneLeft()
})

it('trains across machines, through the loss of a worker, and then on two DDP sites', async () => {
  const { page, machines } = await setUp('docs/guides/train-across-machines.md', 4)
  const [head, ...workers] = machines
  await head.startServing(page.next('--min-workers 2'))
  head.copyTo('run.ticket', ...workers)
  const [program, command] = [page.next('# worker.py'), page.next('python worker.py')]
  for (const machine of workers) machine.save(program)
  const [survivor, killed] = workers.slice(0, 2).map((machine) => machine.start(command))
  await killed.until(({ stdout }) => stdout.includes('step 5:'))
  await signalAll(killed, 'SIGKILL')
  const joiner = workers[2].start(command)
  await expectEqualWeights([survivor, joiner])
  expect(joiner.stdout).toMatch(/^took the group's state at step [1-9]/)
  const lossAt = (step) => Number(new RegExp(`^step ${step}: loss (.+), 2 workers$`, 'm').exec(survivor.stdout)[1])
  expect(lossAt(500)).toBeLessThan(lossAt(1) / 4)

  const sites = workers.slice(0, 2)
  await head.startServing(page.next('--min-workers 4'))
  head.copyTo('sites.ticket', ...sites)
  const [rank, torchrun] = [page.next('# ddp_worker.py'), page.next('torchrun')]
  for (const site of sites) site.save(rank)
  await expectEqualWeights(sites.map((site) => site.start(torchrun)))

  const authority = certificateAuthority()
  const { cert, key } = authority.issue()
  for (const [name, path] of Object.entries({ 'ca.pem': authority.ca, 'client.pem': cert, 'client.key': key }))
    head.save(readFileSync(path), name)
  const { url } = await startEtcd(etcdFlagsOf(authority))
  for (const number of [1, 2, 3]) page.replace(`https://etcd-${number}:2379`, url)
  await head.run(page.next('TENSORSWAP_ETCD_CA'))
  page.expectNoneLeft()
})

it('trains across two sites with DiLoCo, and runs the language model', async () => {
  const { page, machines } = await setUp('docs/guides/train-across-sites.md', 3)
  const [head, ...sites] = machines
  // Each further rank imports torch again.
  if (!process.env.LONG_TESTS) page.replace('--nproc-per-node 2', '--nproc-per-node 1')
  await head.startServing(page.next('run.ticket'))
  head.copyTo('run.ticket', ...sites)
  const [program, torchrun] = [page.next('# train.py'), page.next('torchrun')]
  for (const site of sites) site.save(program)
  await expectEqualWeights(sites.map((site) => site.start(torchrun)))

  await head.startServing(page.next('text.ticket'))
  head.copyTo('text.ticket', ...sites)
  page.replace('examples/diloco.py', `'${fileURLToPath(new URL('../../examples/diloco.py', import.meta.url))}'`)
  page.replace('--steps 2000', '--steps 60 --report-every 55 --width 16')
  const example = page.next('--checkpoints')
  const outputs = await Promise.all(sites.map(async (site) => (await site.run(example)).stdout))
  const ends = outputs.map((output) => /^step 60: validation loss ([\d.]+),[\s\S]*^digest (\w+)$/m.exec(output))
  expect(ends[0][2]).toBe(ends[1][2])
  // Guessing among the 256 bytes gives 5.5.
  expect(Number(ends[0][1])).toBeLessThan(4.5)
  await sites[0].run('test -s checkpoints/step-55-rank-0.pt')

  page.replace('steps = 2000', 'steps = 60')
  const trainer = `import torch, transformers
config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config)
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(20, (64, 4))]
${page.next('# trainer.py')}
print(f"\\nsum of the weights: {sum(p.sum().item() for p in model.parameters())}")`
  if (process.env.LONG_TESTS) {
    for (const site of sites) site.save(trainer)
    // The Trainer prints Python dicts, which would be taken for lines of JSON.
    await expectEqualWeights(sites.map((site) => site.start('python trainer.py | grep ^sum')))
  }
  page.expectNoneLeft()
})

/** The README's Python is fragments, which use names such as `model` and `ticket`. Each runs inside a program here. */
const readmePrograms = ({ load, publish, follow, train, diloco }) => {
  const training = `
import torch
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (2, 1, 8))]
${train}
torch.nn.init.normal_(model.model.norm.weight)
${diloco}
print(f"sum of the weights: {total()}")`
  const start = `${load}\ntotal = lambda: sum(p.sum().item() for p in model.parameters())`
  return {
    trainer: `${start}
model.model.norm.weight.detach().add_(1)
${publish}
open("policy.ticket", "w").write(publisher.ticket)
print(f"published {total()}", flush=True)
${training}`,
    server: `${start}
ticket = "@policy.ticket"
${follow}    break
print(f"applied {total()}", flush=True)
${training}`,
  }
}

it('does the three jobs of the README', async () => {
  const { page, machines } = await setUp('README.md', 2)
  const [first, second] = machines

  // These blocks cannot run inside the tests that they start. .ci/run tests, and check-install.sh runs both demos.
  const install = page.next('npm ci && npm test').replace(/ *#.*/g, '')
  expect(install).toBe('npm ci && npm test\nnpm run demo\nnpm link\n')
  expect(page.next('pip install').replace(/ *#.*/g, '')).toBe('pip install ./python\ntensorswap demo\n')
  expect(JSON.parse(textOf('package.json')).scripts).toHaveProperty('demo')

  page.replace('gpu-1:7447', (await first.startDaemon(page.next('tensorswap keygen'))).address)
  first.copyTo('team.key', second)
  await second.run(page.next('tensorswap get hf://'))
  await second.startServing(page.next('tensorswap share'))
  second.copyTo('smollm2.ticket', first)
  await first.run(page.next('tensorswap get'))
  expectModelIn(first.path('smollm2'))

  const [load, publish, follow] = ['from_pretrained', 'ts.Publisher', 'ts.follow'].map((each) => page.next(each))
  await first.startServing(page.next('tensorswap group'))
  first.copyTo('run.ticket', second)
  const [train, diloco] = ['all_reduce_grads', 'ts.DiLoCo'].map((each) => page.next(each))
  const programs = readmePrograms({ load, publish, follow, train, diloco })
  first.save(programs.trainer, 'trainer.py')
  second.save(programs.server, 'server.py')
  // The trainer waits in `join` while the server imports transformers.
  const trainer = first.start('TENSORSWAP_WAIT=4m python trainer.py')
  const [, published] = await trainer.until(({ stdout }) => /^published (.+)$/m.exec(stdout))
  first.copyTo('policy.ticket', second)
  const server = second.start('python server.py')
  await expectEqualWeights([trainer, server])
  expect(server.stdout).toContain(`applied ${published}\n`)
  page.expectNoneLeft()
})
