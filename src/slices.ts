// Long computations on the main thread, such as reading the headers of half a million tensors. Each is a generator
// that yields wherever it may pause, so that the code which computes needs no clock, and can also run without pausing.
import { setImmediate as turn } from 'node:timers/promises'

/** A computation that yields after each millisecond or so of work. Nothing happens until it is run. */
export type Sliced<Result> = Generator<undefined, Result, undefined>

/** How long all computations together may run before sockets and timers get a turn. */
const SLICE_MS = 10
const ITEMS_PER_STEP = 1024

let sliceStartedAt: number | undefined

/** Whether this turn of the event loop has had its share, counted from the first call in it. */
export function isSliceOver(): boolean {
  if (sliceStartedAt !== undefined) return performance.now() - sliceStartedAt >= SLICE_MS
  sliceStartedAt = performance.now()
  setImmediate(() => {
    sliceStartedAt = undefined
  })
  return false
}

/** Runs a computation, and lets the event loop turn meanwhile. Each one takes a step at every turn, so none starves. */
export async function inSlices<Result>(work: Sliced<Result>): Promise<Result> {
  for (;;) {
    if (isSliceOver()) await turn()
    const step = work.next()
    if (step.done) return step.value
  }
}

/** Runs a computation without pausing, for a caller that cannot wait. */
export function atOnce<Result>(work: Sliced<Result>): Result {
  for (;;) {
    const step = work.next()
    if (step.done) return step.value
  }
}

/** Whether a loop over small items should yield, now that it has done `count` of them. */
export function endsStep(count: number): boolean {
  return count % ITEMS_PER_STEP === 0
}

export function* forEachSliced<Item>(items: Iterable<Item>, visit: (item: Item, index: number) => void): Sliced<void> {
  let count = 0
  for (const item of items) {
    visit(item, count)
    if (endsStep(++count)) yield
  }
}

export function* mapSliced<Item, Result>(items: Iterable<Item>, map: (item: Item) => Result): Sliced<Result[]> {
  const results: Result[] = []
  yield* forEachSliced(items, (item) => results.push(map(item)))
  return results
}

/** A stable sort, which may reorder `items` and may return another array. */
export function* sortSliced<Item>(items: Item[], compare: (a: Item, b: Item) => number): Sliced<Item[]> {
  if (items.length <= ITEMS_PER_STEP) return items.sort(compare)
  const left = yield* sortSliced(items.slice(0, items.length >> 1), compare)
  const right = yield* sortSliced(items.slice(items.length >> 1), compare)
  yield
  if (compare(left[left.length - 1], right[0]) <= 0) return left.concat(right)
  for (let [l, r] = [0, 0]; l + r < items.length; ) {
    const isLeft = r === right.length || (l < left.length && compare(left[l], right[r]) <= 0)
    const at = l + r
    items[at] = isLeft ? left[l++] : right[r++]
    if (endsStep(l + r)) yield
  }
  return items
}
