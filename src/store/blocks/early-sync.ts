import { open } from 'node:fs/promises'

/** About a third of a second at full speed, so that the syncs themselves cost little. */
const SYNC_EVERY_BYTES = 192 * 1024 * 1024

/**
 * Syncs a file now and then while it is written. Write-back only reaches the disk's own cache, and under a hypervisor
 * that holds gigabytes, which would all be left for the final sync.
 */
export class EarlySync {
  #unsyncedBytes = 0
  #running: Promise<void> | undefined
  #failure: unknown

  wrote(path: string, bytes: number): void {
    this.#unsyncedBytes += bytes
    if (this.#unsyncedBytes < SYNC_EVERY_BYTES || this.#running !== undefined) return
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
