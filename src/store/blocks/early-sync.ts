import { open } from 'node:fs/promises'

/** About a third of a second at full speed, so that the syncs themselves cost little. */
const SYNC_EVERY_BYTES = 192 * 1024 * 1024
/** Below this, a sync of its own saves the final one less than it costs. */
const LEAST_SYNC_BYTES = 16 * 1024 * 1024

/**
 * Syncs a file now and then while it is written. Write-back only reaches the disk's own cache, and under a hypervisor
 * that holds gigabytes, which would all be left for the final sync.
 */
export class EarlySync {
  #unsyncedBytes = 0
  #running: Promise<void> | undefined
  #failure: unknown

  /** Where `leftBytes` says how much is still to come, the syncs get closer near the end, and leave the final one little. */
  wrote(path: string, bytes: number, leftBytes = SYNC_EVERY_BYTES): void {
    this.#unsyncedBytes += bytes
    const dueBytes = Math.min(SYNC_EVERY_BYTES, Math.max(LEAST_SYNC_BYTES, leftBytes))
    if (this.#unsyncedBytes < dueBytes || leftBytes === 0 || this.#running !== undefined) return
    this.#unsyncedBytes = 0
    this.#running = open(path, 'r+')
      .then(
        (file) => file.datasync().finally(() => file.close()),
        // A file that cannot be opened now is left to the final sync, which does the work or reports why it cannot.
        () => {},
      )
      .catch((error) => {
        this.#failure ??= error
      })
      .finally(() => {
        this.#running = undefined
      })
  }

  /** Throws if an early sync failed. Linux reports a failed write-back only once, so the final sync would not see it. */
  async finish(): Promise<void> {
    await this.#running
    if (this.#failure !== undefined) throw this.#failure
  }
}
