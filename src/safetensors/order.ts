import { atOnce, endsStep, forEachSliced, mapSliced, type Sliced, sortSliced } from '../slices.js'
import { componentRank, innerRank, outerRank, roleOf } from './module-names.js'

export interface TensorPosition {
  name: string
  /** Counts the numbered layers from 0, across all stacks. */
  layer: number | undefined
  /** The layer, or else the module, that holds the tensor. */
  group: string
}

const LAYER_LIST = '[^.]*(?:layer|block|stage)s?|h|blk|resnets|attentions|features|net|model|encoder|decoder'
/** The first numbered layer in a name: `h.0`, `conv_layers.3`, `layer_2`, or a bare `0` at the start. */
const LAYER = new RegExp(
  String.raw`(?:^\d+|(?:^|\.)(?:(?:${LAYER_LIST})\.\d+|(?:layer|block|stage)s?[_-]?\d+))(?=\.|$)`,
  'i',
)
/** What follows a stage, as in `stages.0.layers.1`. T5's `block.0.layer.1` is part of a layer, and does not match. */
const NESTED = /\.(?:layers|blocks|resnets|attentions|motion_modules|downsamplers|upsamplers)\.\d+(?=\.|$)/y
/** The same where the list has no name, as in `layer1.0` and `blocks.2.0`. */
const NESTED_BARE = /(?<=(?:^|\.)(?:(?:layer|stage)\d+|(?:blocks|stages|features)\.\d+))\.\d+(?=\.|$)/y
/** A diffusers block runs these lists in turns: `resnets.0`, `attentions.0`, `resnets.1`. */
const ALTERNATING = ['resnets', 'attentions', 'motion_modules']
const ALTERNATING_STEP = new RegExp(String.raw`(?:${ALTERNATING.join('|')})\.\d+(?=\.|$)`, 'y')

/**
 * Orders tensors as a forward pass would use them, from their names alone: the result does not depend on the order
 * given. The tensors of a group are always next to each other.
 */
export function* computationOrder(names: string[]): Sliced<TensorPosition[]> {
  const groups = new Map<string, { isLayer: boolean; members: string[] }>()
  const holdsLayers = memoised(isTrunk)
  yield* forEachSliced(names, (name) => {
    const layer = layerOf(name, holdsLayers)
    const group = layer ?? moduleOf(name)
    const known = groups.get(group)
    if (known) known.members.push(name)
    else groups.set(group, { isLayer: layer !== undefined, members: [name] })
  })

  const innerKey = memoised((step) => sortKey(innerRank(step), step))
  const placed: TensorPosition[] = []
  let layers = 0
  for (const group of yield* sortPaths([...groups.keys()], 0, outerKey)) {
    const { isLayer, members } = groups.get(group) as { isLayer: boolean; members: string[] }
    const layer = isLayer ? layers++ : undefined
    for (const name of yield* sortPaths(members, group.length + 1, innerKey))
      if (endsStep(placed.push({ name, layer, group }))) yield
  }
  return placed
}

/** Orders folders, each '' or ending in a slash: the top one first, then as a diffusers pipeline runs them. */
export function pipelineOrder(folders: string[]): string[] {
  const keyOf = (folder: string) => folder.split('/').map((part) => (part ? sortKey(componentRank(part), part) : ''))
  return atOnce(sortedBy(folders, (folder) => keyOf(folder).join('\0')))
}

function layerOf(name: string, holdsLayers: (path: string) => boolean): string | undefined {
  const match = LAYER.exec(name)
  if (!match || !holdsLayers(name.slice(0, match.index))) return undefined
  const end = match.index + match[0].length
  return name.slice(0, matchEnd(NESTED, name, end) ?? matchEnd(NESTED_BARE, name, end) ?? end)
}

/** The innermost module that we know decides, so `head.layers.0` is no layer and `head.encoder.layers.0` is one. */
function isTrunk(path: string): boolean {
  const known = path.split('.').findLast((module) => roleOf(module) !== 'unknown')
  return known === undefined || roleOf(known) === 'trunk'
}

function moduleOf(name: string): string {
  const dot = name.lastIndexOf('.')
  return dot < 0 ? name : name.slice(0, dot)
}

/**
 * Sorts dotted paths that agree up to character `start`, a step at a time, so that a path is read only as far as it
 * takes to tell it from the others. A path comes before those that continue it.
 */
function* sortPaths(paths: string[], start: number, keyOf: (step: string) => string): Sliced<string[]> {
  if (paths.length === 1) return paths
  const sorted: string[] = []
  // Not recursion: a name may have more steps than the call stack has frames.
  const pending = [{ paths, start }]
  let visits = 0
  for (let next = pending.pop(); next; next = pending.pop()) {
    if (next.paths.length === 1) {
      sorted.push(next.paths[0])
      continue
    }
    const branches = new Map<string, string[]>()
    for (const path of next.paths) {
      if (endsStep(++visits)) yield
      if (path.length < next.start) {
        sorted.push(path)
        continue
      }
      const step = stepAt(path, next.start)
      const branch = branches.get(step)
      if (branch) branch.push(path)
      else branches.set(step, [path])
    }
    for (const step of (yield* sortedBy([...branches.keys()], keyOf)).reverse()) {
      pending.push({ paths: branches.get(step) as string[], start: next.start + step.length + 1 })
    }
  }
  return sorted
}

function stepAt(path: string, start: number): string {
  const dot = path.indexOf('.', start)
  if (dot < 0) return path.slice(start)
  const step = path.slice(start, dot)
  return ALTERNATING.includes(step) ? path.slice(start, matchEnd(ALTERNATING_STEP, path, start) ?? dot) : step
}

function outerKey(step: string): string {
  const dot = step.indexOf('.')
  if (dot < 0) return sortKey(outerRank(step), step)
  return sortKey(0, `${step.slice(dot + 1)}.${ALTERNATING.indexOf(step.slice(0, dot))}`)
}

/** Orders by rank and then by text, with each run of digits led by its length so that 2 comes before 10. */
function sortKey(rank: number, text: string): string {
  const key = [String.fromCharCode(rank + 1)]
  const digits = /0*(\d+)/g
  let end = 0
  for (let run = digits.exec(text); run; run = digits.exec(text)) {
    key.push(text.slice(end, run.index), '0', String.fromCharCode(run[1].length), run[1])
    end = digits.lastIndex
  }
  key.push(text.slice(end))
  return key.join('')
}

function* sortedBy(texts: string[], keyOf: (text: string) => string): Sliced<string[]> {
  if (texts.length < 2) return texts
  const keyed = yield* mapSliced(texts, (text) => ({ text, key: keyOf(text) }))
  const sorted = yield* sortSliced(keyed, (a, b) => compare(a.key, b.key) || compare(a.text, b.text))
  return sorted.map(({ text }) => text)
}

function compare(a: string, b: string): number {
  return a < b ? -1 : Number(a !== b)
}

function matchEnd(sticky: RegExp, text: string, start: number): number | undefined {
  sticky.lastIndex = start
  return sticky.test(text) ? sticky.lastIndex : undefined
}

function memoised<T>(compute: (text: string) => T): (text: string) => T {
  const results = new Map<string, T>()
  return (text) => {
    let result = results.get(text)
    if (result === undefined) {
      result = compute(text)
      results.set(text, result)
    }
    return result
  }
}
