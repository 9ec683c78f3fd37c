// A user's program, which scripts/check-install.sh compiles and runs against the installed package.
// It is compiled with exactOptionalPropertyTypes, and with the DOM's types beside Node's.
import assert from 'node:assert/strict'
import { mkdirSync, writeFileSync } from 'node:fs'
import { createPeer, type Dtype, type Model, type Tensor, TensorSwapError, toFloat32 } from 'tensorswap'
import { EinsumExpression, EinsumGraph } from 'tensorswap/einsum'
import { GradientStreamSession, verifyChecksum } from 'tensorswap/gradient'
import { type Header, parseHeader } from 'tensorswap/safetensors'

/** What a program has when it passes on an option of its own that was not set. */
const unset = undefined
const names = ['w'] as const

const json = Buffer.from('{"w":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]}}')
const file = Buffer.concat([Buffer.of(json.length, 0, 0, 0, 0, 0, 0, 0), json, Buffer.of(0x80, 0x3f, 0x20, 0xc0)])
const header: Header = parseHeader(file, { fileName: unset, fileSize: unset })
assert.equal(header.tensors.get('w')?.dtype satisfies Dtype | undefined, 'BF16')
mkdirSync('model', { recursive: true })
writeFileSync('model/model.safetensors', file)

const graph = new EinsumGraph()
graph.add('sum', 'i->', names)
assert.throws(() => EinsumExpression.parse('ij->k'), TensorSwapError)
const session = new GradientStreamSession('step', { chunkElements: unset, dtype: unset })
const chunks = Object.freeze(session.encode(Float32Array.of(1, 2)))
assert.ok(chunks.every(verifyChecksum))
assert.ok(new Blob([session.decode(chunks), ...chunks.map(({ arrowIpcBytes }) => arrowIpcBytes)]).size > 8)

const options = { home: 'home', listen: ['127.0.0.1:0'], lanePort: 0, zone: unset, onWarning: unset } as const
let closed: Model
{
  await using sharer = await createPeer(options)
  await using fetcher = await createPeer(options)
  await using share = await sharer.share('model', { include: ['*'] as const, exclude: unset, signal: unset })
  await using model = await fetcher.open(share.ticket, { variant: unset })
  closed = model

  const tensor: Tensor = await model.tensor('w', { slice: unset, dependsOn: [] as const, priority: unset })
  assert.deepEqual([...toFloat32(tensor)], [1, -2.5])
  for await (const { name } of model.stream({ tensors: names, order: names, layers: unset })) assert.equal(name, 'w')
  for await (const { output } of model.steps(graph, { backpressure: { highBytes: unset } })) assert.equal(output, 'sum')
  for await (const { data } of model.chunks('w')) assert.equal(new Blob([data]).size, 4)
  await crypto.subtle.digest('SHA-256', await model.file('model.safetensors', { onProgress: unset }))
  assert.equal(structuredClone(tensor.data, { transfer: [tensor.data.buffer] }).length, 4)

  await using created = await sharer.createGroup({ minWorkers: 1, etcd: unset, keyFile: unset })
  await using group = await fetcher.joinGroup(created.ticket, { timeoutMs: unset })
  const gradient = { dtype: 'F32', shape: [1] as const, data: Float32Array.of(3) } as const
  assert.equal((await group.allReduce({ gradient }, { op: unset })).contributors.length, 1)
  const { ticket } = await sharer.publish('policy', 'model', { keep: unset, metadata: unset })
  await using following = fetcher.follow(ticket, { dir: unset, signal: unset })
  assert.equal((await following.next()).done, false)

  // @ts-expect-error: it would compile if the types had come as `any`.
  tensor.shape satisfies string
  // @ts-expect-error: it would compile if a dtype were any string.
  assert.ok(tensor.dtype !== 'float32')
}
await assert.rejects(closed.tensor('w'), { code: 'CLOSED' })

interface Weights {
  w: Float32Array
  half: { dtype: 'BF16'; shape: readonly [1]; data: Uint16Array }
}
{
  await using worker = await createPeer(options)
  await using created = await worker.createGroup({ minWorkers: 1, etcd: [] as const, keyFile: unset })
  await using group = await worker.joinGroup(created.ticket, { timeoutMs: unset, signal: unset })
  let weights: Weights = { w: Float32Array.of(2), half: { dtype: 'BF16', shape: [1], data: Uint16Array.of(0) } }
  let step = 0
  const { state } = await group.syncState(() => ({ tensors: weights, metadata: { step } }), { signal: unset })
  if (state) [weights, step] = [state.tensors, state.metadata.step]
  const { tensors } = await group.allReduce(weights, { op: unset, weight: unset, into: unset, step })
  assert.equal(tensors.w[0], 2)
  const named: ReadonlyMap<string, Float32Array> = new Map([['w', weights.w]])
  assert.equal((await group.allReduce(named)).tensors.get('w')?.[0], 2)
  // @ts-expect-error: it would compile if any object were taken for tensors.
  await assert.rejects(group.allReduce({ w: [1] }), { code: 'BAD_ARGUMENT' })
}
