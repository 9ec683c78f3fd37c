// A client's rounds. Its tensors lie in shared memory, at the spans that each call names.
import { badArgument, checkInteger, oneOf } from '../arguments.js'
import type { AllReduceOptions, GroupTensor } from '../index.js'
import type { GroupWorker, RoundRequest } from '../peer/backend/backend.js'
import type { Client } from './client.js'
import type { SharedArrays, Span } from './shared-arrays.js'

export interface RoundArguments extends Pick<AllReduceOptions<never>, 'op' | 'weight' | 'wire' | 'step'> {
  kind?: RoundRequest['kind']
  tensors: { name: string; dtype: string; shape: number[]; sharding?: string }[]
  inputs: Span[]
  /** A span for each tensor. A gather has them for as many ranks as the client knows of. */
  results: Span[]
  source?: RoundRequest['source']
  scope?: string | false
  generation?: number
  fingerprint?: string
  residual?: string
}

/** What a gather has brought from ranks that the client had made no room for. */
export class Surplus {
  constructor(public arrays: Uint8Array[]) {}

  close(): void {
    this.arrays = []
  }
}

function requestOf(
  args: RoundArguments,
  inputs: Uint8Array[],
  outputs: Uint8Array[],
  signal: AbortSignal,
): RoundRequest {
  const { tensors: kinds, op, weight, wire, step, source, residual } = args
  const kind = oneOf('kind', args.kind ?? 'allReduce', ['allReduce', 'broadcast', 'allGather', 'barrier'])
  const sets = kind === 'allGather' && inputs.length > 0 ? Math.floor(outputs.length / inputs.length) : 1
  if (!Array.isArray(kinds) || kinds.length !== inputs.length || sets * kinds.length !== outputs.length)
    throw badArgument('tensors', 'an array with an input and a result for each', kinds)
  const named = (arrays: Uint8Array[], set = 0): Map<string, GroupTensor> =>
    new Map(kinds.map(({ name, dtype, shape }, at) => [name, { dtype, shape, data: arrays[set * kinds.length + at] }]))
  const sharded = kinds.filter(({ sharding }) => typeof sharding === 'string')
  const shardings = new Map(sharded.map(({ name, sharding }) => [name, sharding]))
  const request = { kind, tensors: named(inputs), shardings, options: { step, signal } }
  if (kind === 'barrier') return request
  if (kind === 'allGather')
    return { ...request, intoEach: Array.from({ length: sets }, (_, set) => named(outputs, set)) }
  const options = { step, signal, into: named(outputs) }
  if (kind === 'broadcast')
    return { ...request, options, source: { id: String(source?.id), rank: checkInteger('src', source?.rank, 0) } }
  const scope = args.scope === false ? false : String(args.scope ?? '')
  const generation = checkInteger('generation', args.generation ?? 0, 0)
  const fingerprint = args.fingerprint === undefined ? undefined : String(args.fingerprint)
  return { ...request, options: { ...options, op, weight, wire }, scope, generation, fingerprint, residual }
}

export async function runRound(
  group: GroupWorker,
  staging: SharedArrays,
  args: RoundArguments,
  client: Client,
  signal: AbortSignal,
): Promise<unknown> {
  let spans: Span[] = []
  let outputs: Uint8Array[] = []
  const { results, contributors, round, totalRounds, metrics } = await group.round(() => {
    const inputs = staging.spansOf(args.inputs).map((span) => staging.read(span))
    spans = staging.spansOf(args.results)
    outputs = spans.map((span) => staging.outputArray(span))
    return requestOf(args, inputs, outputs, signal)
  })
  const arrays = results.flatMap(
    (named) => [...(named as Map<string, GroupTensor>).values()] as { data: ArrayBufferView }[],
  )
  try {
    for (const [at, output] of outputs.slice(0, arrays.length).entries()) await staging.write(output, spans[at])
  } catch (error) {
    // The others have this round's result, so a worker that lacks it must not go on with them.
    await group.leave()
    throw error
  }
  const surplus = arrays.slice(outputs.length).map(({ data }) => data as Uint8Array)
  const handle = surplus.length > 0 ? client.keep(new Surplus(surplus)) : undefined
  return { contributors, round, totalRounds, metrics, handle }
}
