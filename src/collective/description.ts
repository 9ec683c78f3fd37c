import { createHash } from 'node:crypto'
import type { ReduceCall } from './member-types.js'
import { isReduceOp } from './operations/operation.js'

export const DIGEST_BYTES = 16

/** What every member must agree on in one step. A `syncState` has no `op`. */
interface Description {
  op?: string
  wire?: string
  source?: ReduceCall['source']
  /** The caller's own number for the call. */
  step?: number
  /** A free sync sends nothing, so the call after it says that it was made. */
  followsSync?: true
  mustCompare?: true
  fingerprint?: string
  tensors: [name: string, dtype: string, shape: readonly number[], sharding?: string][]
}

export function describe(call: ReduceCall | undefined, followsSync = false, mustCompare = false): string {
  const tensors = call?.inputs.map(({ name, dtype, shape, sharding }): Description['tensors'][number] =>
    sharding === undefined ? [name, dtype, shape] : [name, dtype, shape, sharding],
  )
  // The digest is of the text, so the keys must be in one order whoever made the object.
  const source = call?.source && { id: call.source.id, rank: call.source.rank }
  const terms = { op: call?.op, wire: call?.wire, step: call?.step, followsSync: followsSync || undefined }
  return JSON.stringify({
    ...terms,
    source,
    mustCompare: mustCompare || undefined,
    fingerprint: call?.fingerprint,
    tensors: tensors ?? [],
  } satisfies Description)
}

/** The call of the API that has this `op`. */
export function callNameOf(op: string | undefined): string {
  if (op === undefined) return 'syncState'
  return isReduceOp(op) ? 'allReduce' : op
}

export function digestOf(description: string): Buffer {
  return createHash('sha256').update(description).digest().subarray(0, DIGEST_BYTES)
}

interface Side {
  peerId: string
  description: string
}

export interface Difference {
  message: string
  /** Their states differ, or may, since one of the two has skipped a call or made one more. */
  isOutOfStep: boolean
}

/** Says how two workers' calls differ. The second description is a peer's, and may be anything. */
export function difference(ours: Side, theirs: Side): Difference {
  try {
    const sides = [ours, theirs].map(({ description }): Description => JSON.parse(description))
    const differ: Differ = (what, of) => {
      const [here, there] = sides.map(of)
      return here === there ? undefined : `${what} ${here} on ${ours.peerId}, but ${there} on ${theirs.peerId}`
    }
    const ofPlace = differenceOfPlace(differ)
    const found = ofPlace ? `${ofPlace}; one of them has skipped a call` : differenceOfTerms(differ, sides)
    if (found === undefined && sides[0].fingerprint !== sides[1].fingerprint)
      return { message: driftMessage(ours, theirs), isOutOfStep: true }
    const otherwise = `${ours.peerId} and ${theirs.peerId} list their tensors in different orders`
    return { message: `the workers' calls disagree: ${found ?? otherwise}`, isOutOfStep: ofPlace !== undefined }
  } catch {
    const message = `the workers' calls disagree, and ${theirs.peerId} did not describe its own`
    return { message, isOutOfStep: false }
  }
}

function driftMessage(ours: Side, theirs: Side): string {
  return (
    `the parameters of ${ours.peerId} and ${theirs.peerId} have drifted apart, and the next sync_state makes the ` +
    "members' states equal again. Look for an optimizer step that only some workers take, a scheduler or scaler that " +
    'sync_state is not given, gradients that are unscaled before they are averaged, a forward pass that changes ' +
    'weights, or devices that round differently'
  )
}

/** Says how the two sides differ in one thing, if they do. */
type Differ = (what: string, of: (side: Description, index: number) => unknown) => string | undefined

function differenceOfPlace(differ: Differ): string | undefined {
  return (
    differ('the call is', ({ op }) => callNameOf(op)) ??
    differ('the sync is', ({ mustCompare }) => (mustCompare ? 'one that compares states' : 'a plain one')) ??
    differ('the call before it was', ({ followsSync }) => (followsSync ? 'syncState' : 'a round')) ??
    differ('step is', ({ step }) => step ?? 'not given')
  )
}

function differenceOfTerms(differ: Differ, sides: Description[]): string | undefined {
  const kinds = sides.map(
    ({ tensors }) => new Map(tensors.map(([name, dtype, shape]) => [name, `${dtype} [${shape.join(', ')}]`])),
  )
  const [here, there] = kinds
  const names = [...here.keys(), ...there.keys()]
  // A tensor that one side lacks says most, since the shapes of others may follow from it.
  const lacking = names.find((one) => here.has(one) !== there.has(one))
  // So does one that is sharded otherwise, since its shards then differ in shape.
  const shardings = sides.map(({ tensors }) => new Map(tensors.map(([name, , , how]) => [name, how ?? 'not sharded'])))
  const cutOtherwise =
    lacking === undefined ? names.find((one) => shardings[0].get(one) !== shardings[1].get(one)) : undefined
  const name = lacking ?? cutOtherwise ?? names.find((one) => here.get(one) !== there.get(one)) ?? ''
  const told = cutOtherwise === undefined ? kinds : shardings
  const areGradients = sides.every(({ fingerprint }) => fingerprint !== undefined)
  const absence = areGradients ? 'missing or frozen (requires_grad=False)' : 'missing'
  return (
    differ('op is', ({ op }) => op) ??
    differ('wire is', ({ wire }) => wire) ??
    differ('src is', ({ source }) => source?.rank) ??
    differ('src names the worker', ({ source }) => source?.id) ??
    differ(`the tensor ${JSON.stringify(name)} is`, (_, index) => told[index].get(name) ?? absence)
  )
}
