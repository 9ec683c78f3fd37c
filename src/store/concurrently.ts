/** Runs `action` on every item, `limit` at a time. After a failure it starts no more, and waits for those running. */
export async function concurrently<Item, Result>(
  items: readonly Item[],
  limit: number,
  action: (item: Item, index: number) => Promise<Result>,
): Promise<Result[]> {
  const results = new Array<Result>(items.length)
  const errors: unknown[] = []
  let next = 0
  const run = async (): Promise<void> => {
    while (next < items.length && errors.length === 0) {
      const index = next++
      try {
        results[index] = await action(items[index], index)
      } catch (error) {
        errors.push(error)
      }
    }
  }
  await Promise.all(Array.from({ length: limit }, run))
  if (errors.length > 0) throw errors[0]
  return results
}

/** How many files are opened, checked or synced at once. */
export const FILES_AT_ONCE = 16
