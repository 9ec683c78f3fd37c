// Byte ranges of the files of one commit on the Hub.
import type { OriginReader } from '../reader.js'
import { fileUrl, type RepoFile } from './repo.js'
import { type RepoAccess, request, retrying, TransientError } from './request.js'

export class HubReader implements OriginReader {
  readonly name = 'the Hub'
  ignoresRanges = false
  readonly #access: RepoAccess
  readonly #commit: string

  constructor(access: RepoAccess, commit: string) {
    this.#access = access
    this.#commit = commit
  }

  async *read(file: RepoFile, start: number, end: number, signal: AbortSignal): AsyncGenerator<Uint8Array, void> {
    const access = { ...this.#access, signal }
    const url = fileUrl(access, this.#commit, file.path)
    for (let next = start; next < end; ) {
      const from = next
      const { status, body } = await retrying(access, () => request(access, url, file.path, from))
      if (status !== 206 && from > 0) this.ignoresRanges = true
      let at = status === 206 ? from : 0
      try {
        for await (const chunk of body) {
          const part = chunk.subarray(Math.max(0, next - at), end - at)
          at += chunk.length
          next += part.length
          if (part.length > 0) yield part
          if (next === end) return
        }
      } catch (error) {
        if (!(error instanceof TransientError) || next === from) throw error
      }
      if (next === from) throw new TransientError(`the Hub sent only part of ${file.path}`)
    }
  }

  close(): void {}
}
