// A user's program, which scripts/check-install.sh compiles and runs against the installed package.
import assert from 'node:assert/strict'
import { mkdirSync, writeFileSync } from 'node:fs'
import { createPeer, type Tensor, TensorSwapError } from 'tensorswap'
import { EinsumExpression } from 'tensorswap/einsum'
import { GradientStreamSession, verifyChecksum } from 'tensorswap/gradient'
import { type Header, parseHeader } from 'tensorswap/safetensors'

const json = Buffer.from('{"w":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}}')
const file = Buffer.concat([Buffer.of(json.length, 0, 0, 0, 0, 0, 0, 0), json, Buffer.of(1, 2, 3)])
const header: Header = parseHeader(file)
assert.equal(header.dataStart, file.length - 3)
mkdirSync('model', { recursive: true })
writeFileSync('model/model.safetensors', file)

const options = { home: 'home', listen: ['127.0.0.1:0'], lanePort: 0 }
const [sharer, fetcher] = [await createPeer(options), await createPeer(options)]
const model = await fetcher.open((await sharer.share('model')).ticket)
const tensor: Tensor = await model.tensor('w')
assert.deepEqual([...tensor.data], [1, 2, 3])
await Promise.all([sharer.stop(), fetcher.stop()])

assert.throws(() => EinsumExpression.parse('ij->k'), TensorSwapError)
assert.ok(new GradientStreamSession('step').encode(Float32Array.of(1, 2)).every(verifyChecksum))

// @ts-expect-error: it would compile if the types had come as `any`.
tensor.shape satisfies string
