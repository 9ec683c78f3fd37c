// What each of a model's loops yields, in order. Nothing is fetched here.

import { badArgument, checkInteger, checkStrings } from '../arguments.js'
import { blockAt, type ManifestFile } from '../dag/manifest.js'
import type { EinsumGraph } from '../einsum/index.js'
import type { Chunk, Layer, Step, StreamOptions, Tensor } from './api.js'
import { Assembly, checkFitsInArray, contiguous } from './assembly.js'
import type { Listing, OrderedTensor } from './listing.js'
import type { LoopItem, LoopPlan } from './loop.js'

export function assemblyOf(listing: Listing, entry: OrderedTensor): Assembly {
  return new Assembly(entry.name, listing.fileOf(entry), contiguous(entry.offset, entry.byteLength))
}

function tensorOf({ name, dtype, shape }: OrderedTensor, { data }: Assembly): Tensor {
  return { name, dtype, shape: [...shape], data }
}

/** A tensor that no array can hold is refused here, before the loop has fetched anything. */
function planOf<Value>(entries: OrderedTensor[], items: Iterator<LoopItem<Value>>): LoopPlan<Value> {
  for (const { name, byteLength } of entries) checkFitsInArray(name, byteLength)
  return { totalBytes: entries.reduce((sum, { byteLength }) => sum + byteLength, 0), items }
}

/** With the caller's own `order`, the tensors are numbered again, so that the scheduler fetches them in that order. */
function ordered(listing: Listing, options: StreamOptions): OrderedTensor[] {
  const picked = listing.pick(options)
  if (options.order === undefined) return picked
  const first = checkStrings('order', options.order).map((name) => listing.tensor(name))
  return [...new Set([...first, ...picked])].map((entry, order) => ({ ...entry, order }))
}

export function planStream(listing: Listing, options: StreamOptions): LoopPlan<Tensor> {
  const entries = ordered(listing, options)
  function* items(): Generator<LoopItem<Tensor>> {
    for (const entry of entries) {
      const assembly = assemblyOf(listing, entry)
      yield { assemblies: [assembly], order: entry.order, finish: () => tensorOf(entry, assembly) }
    }
  }
  return planOf(entries, items())
}

export function planLayers(listing: Listing, options: StreamOptions): LoopPlan<Layer> {
  const entries = ordered(listing, options)
  const groups = new Map<string, OrderedTensor[]>(entries.map(({ group }) => [group, []]))
  for (const entry of entries) groups.get(entry.group)?.push(entry)
  function* items(): Generator<LoopItem<Layer>> {
    for (const [name, group] of groups) {
      const assemblies = group.map((entry) => assemblyOf(listing, entry))
      const finish = (): Layer => ({
        name,
        tensors: new Map(group.map((entry, index) => [entry.name, tensorOf(entry, assemblies[index])])),
      })
      yield { assemblies, order: group[0].order, finish }
    }
  }
  return planOf(entries, items())
}

function planBlocks(name: string, file: ManifestFile, start: number, end: number, order: number): LoopPlan<Chunk> {
  function* items(): Generator<LoopItem<Chunk>> {
    for (let at = start; at < end; ) {
      const next = Math.min(file.offsets[blockAt(file, at) + 1], end)
      const assembly = new Assembly(name, file, contiguous(at, next - at))
      const offset = at - start
      yield { assemblies: [assembly], order, finish: () => ({ offset, data: assembly.data }) }
      at = next
    }
  }
  return { totalBytes: end - start, items: items() }
}

export function planChunks(listing: Listing, nameOrCid: string): LoopPlan<Chunk> {
  const entry = listing.tensor(nameOrCid)
  return planBlocks(entry.name, listing.fileOf(entry), entry.offset, entry.offset + entry.byteLength, entry.order)
}

export function planRange(listing: Listing, path: string, start: number, end: number): LoopPlan<Chunk> {
  const file = listing.file(path)
  checkInteger(`the start of a range of ${path}`, start, 0, file.size)
  checkInteger(`the end of a range of ${path}`, end, start, file.size)
  return planBlocks(file.path, file, start, end, 0)
}

/** A weight that several steps use is fetched for the first, and held until the last. */
export function planSteps(listing: Listing, graph: EinsumGraph): LoopPlan<Step> {
  if (typeof graph?.topologicalOrder !== 'function') throw badArgument('the graph', 'an EinsumGraph', graph)
  const steps = graph.topologicalOrder()
  const weights = new Map<string, OrderedTensor>()
  for (const name of graph.fetchOrder()) {
    const entry = listing.find(name)
    if (entry !== undefined) weights.set(name, entry)
  }
  graph.checkShapes((name) => weights.get(name)?.shape)
  const lastUse = new Map(steps.flatMap(({ inputs }, index) => inputs.map((name) => [name, index])))
  const unasked = new Map(weights)
  const held = new Map<string, Tensor>()

  function* items(): Generator<LoopItem<Step>> {
    for (const [index, { output, expression, inputs }] of steps.entries()) {
      const order = weights.size - unasked.size
      const fresh = inputs.filter((name) => unasked.delete(name)).map((name) => weights.get(name) as OrderedTensor)
      const assemblies = fresh.map((entry) => assemblyOf(listing, entry))
      const finish = (): Step => {
        for (const [at, entry] of fresh.entries()) held.set(entry.name, tensorOf(entry, assemblies[at]))
        const tensors = new Map(inputs.filter((name) => held.has(name)).map((name) => [name, held.get(name) as Tensor]))
        for (const name of inputs) if (lastUse.get(name) === index) held.delete(name)
        return { output, expression, inputs: [...inputs], tensors }
      }
      yield { assemblies, order, finish }
    }
  }
  return planOf([...weights.values()], items())
}
