// An embedded coordinator sends each record to every seat. With many seats the record is long and a round changes a few
// characters of it, so only the part that changed is sent.

/** A text, as an earlier one with its middle replaced. The counts are in UTF-16 code units. */
export interface Splice {
  keptAtStart: number
  keptAtEnd: number
  middle: string
}

/** The largest count up to `most` that passes the test, given that all smaller ones do. */
function longest(most: number, isShared: (count: number) => boolean): number {
  let [low, high] = [0, most]
  while (low < high) {
    const count = Math.ceil((low + high) / 2)
    if (isShared(count)) low = count
    else high = count - 1
  }
  return low
}

export function spliceOf(before: string, after: string): Splice {
  const most = Math.min(before.length, after.length)
  // The middle travels as UTF-8, so it must not begin or end inside a surrogate pair.
  const isInPair = (at: number) => (after.codePointAt(at - 1) ?? 0) > 0xffff
  let keptAtStart = longest(most, (count) => before.slice(0, count) === after.slice(0, count))
  if (isInPair(keptAtStart)) keptAtStart--
  let keptAtEnd = longest(most - keptAtStart, (count) => before.slice(-count) === after.slice(-count))
  if (isInPair(after.length - keptAtEnd)) keptAtEnd--
  return { keptAtStart, keptAtEnd, middle: after.slice(keptAtStart, after.length - keptAtEnd) }
}

export function spliced(before: string, { keptAtStart, keptAtEnd, middle }: Splice): string {
  return before.slice(0, keptAtStart) + middle + before.slice(before.length - keptAtEnd)
}
