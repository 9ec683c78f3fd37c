import { createHash } from 'node:crypto'
import type { ReduceCall } from './member-types.js'

export const DIGEST_BYTES = 16

/** What every member must agree on in one step. A `syncState` has no `op`. */
interface Description {
  op?: string
  wire?: string
  tensors: [name: string, dtype: string, shape: readonly number[]][]
}

export function describe(call: ReduceCall | undefined): string {
  const tensors = call?.inputs.map(({ name, dtype, shape }): Description['tensors'][number] => [name, dtype, shape])
  return JSON.stringify({ op: call?.op, wire: call?.wire, tensors: tensors ?? [] } satisfies Description)
}

export function digestOf(description: string): Buffer {
  return createHash('sha256').update(description).digest().subarray(0, DIGEST_BYTES)
}

interface Side {
  peerId: string
  description: string
}

/** Says how two workers' calls differ. The second description is a peer's, and may be anything. */
export function difference(ours: Side, theirs: Side): string {
  try {
    const found = compare(ours.peerId, JSON.parse(ours.description), theirs.peerId, JSON.parse(theirs.description))
    return `the workers' calls disagree: ${found}`
  } catch {
    return `the workers' calls disagree, and ${theirs.peerId} did not describe its own`
  }
}

function compare(us: string, ours: Description, them: string, theirs: Description): string {
  const callOf = ({ op }: Description) => (op === undefined ? 'syncState' : 'allReduce')
  const differ = (what: string, here: unknown, there: unknown) => `${what} ${here} on ${us}, but ${there} on ${them}`
  if (callOf(ours) !== callOf(theirs)) return differ('the call is', callOf(ours), callOf(theirs))
  if (ours.op !== theirs.op) return differ('op is', ours.op, theirs.op)
  if (ours.wire !== theirs.wire) return differ('wire is', ours.wire, theirs.wire)
  const [here, there] = [ours, theirs].map(
    ({ tensors }) => new Map(tensors.map(([name, dtype, shape]) => [name, `${dtype} [${shape.join(', ')}]`])),
  )
  const name = [...here.keys(), ...there.keys()].find((one) => here.get(one) !== there.get(one))
  if (name === undefined) return `${us} and ${them} list their tensors in different orders`
  return differ(`the tensor ${JSON.stringify(name)} is`, here.get(name) ?? 'missing', there.get(name) ?? 'missing')
}
