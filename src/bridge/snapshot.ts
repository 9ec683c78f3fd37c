// Python's `snapshot`: gets a model's files into a folder whose path the caller may keep.
import { basename } from 'node:path'
import { checkFlag, checkFolder, checkStrings } from '../arguments.js'
import { throwIfAborted } from '../errors.js'
import type { FileFilter, Progress } from '../index.js'
import type { Backend, SavableModel } from '../peer/backend/backend.js'
import { checkSaveDestination, pathsToShare, storedManifest } from '../peer/backend/disk.js'
import { describeTicket, describeVersion, isOriginName, parseOriginName, versionText } from '../peer/backend/inputs.js'
import { isWeightsOrState } from '../safetensors/file-roles.js'
import { removeIfEmpty } from '../store/empty-folder.js'
import { escapeGlob, pathFilter } from '../store/glob.js'
import { noFileMatches } from '../store/glob-warnings.js'
import { SnapshotFolder, takingTurns } from '../store/snapshot-folder.js'
import type { BridgeHost, CallHandlers } from './client.js'
import { lookingUp, type ModelArgument, type NamedModel, nameAtCommit, readModelArgument } from './model-argument.js'
import { progressTo } from './progress.js'

interface SnapshotRequest extends FileFilter {
  model: ModelArgument
  weights?: boolean
  dir?: string
  refresh?: boolean
}

/** One call. */
class Snapshot {
  readonly #host: BridgeHost
  readonly #peer: Backend
  readonly #filter: Required<FileFilter>
  readonly #hasWeights: boolean
  readonly #dir: string | undefined
  readonly #refresh: boolean | undefined
  readonly #call: { signal: AbortSignal; onProgress(progress: Progress): void }

  constructor(request: SnapshotRequest, host: BridgeHost, signal: AbortSignal, report: (progress: unknown) => void) {
    const { include = [], exclude = [], weights = true, dir, refresh } = request
    checkFlag('weights', weights)
    checkFlag('refresh', refresh)
    if (dir !== undefined) checkFolder('dir', dir)
    this.#host = host
    this.#peer = host.peer
    this.#filter = { include: checkStrings('include', include), exclude: checkStrings('exclude', exclude) }
    this.#hasWeights = weights
    this.#dir = dir
    this.#refresh = refresh
    this.#call = { signal, onProgress: progressTo(report) }
  }

  /** Tells this choice of files from any other. It is empty for the whole model. */
  get #pick(): string {
    const globs = [this.#filter.include, this.#filter.exclude].map((each) => [...new Set(each)].sort())
    return this.#hasWeights && globs.flat().length === 0 ? '' : JSON.stringify([this.#hasWeights, ...globs])
  }

  async ofText(named: NamedModel): Promise<string> {
    const { text } = named
    if (isOriginName(text)) return this.#inTurn(parseOriginName(text).repo, () => this.#ofOrigin(named))
    if (describeVersion(text) === undefined) return this.#ofTicket(text, text)
    const version = await this.#peer.channels.resolve(text, this.#call.signal)
    return this.#ofTicket(version.ticket, versionText(text, version.number)).finally(version.release)
  }

  ofPath(path: string): Promise<string> {
    return this.#inTurn(path, async () => {
      const { home, onWarning } = this.#peer.settings
      const listed = await pathsToShare(path, { ...this.#filter, home, followLinks: true, onWarning })
      const include = this.#picked(listed).map(escapeGlob)
      const source = await this.#peer.read(path, { ...this.#call, include, followLinks: true })
      const model = await this.#peer.openSource(source, { signal: this.#call.signal })
      // Two folders may have the same small files and other weights.
      const folder = this.#folder(basename(path), [path, model.root, this.#pick])
      return this.#save(model, folder, path).finally(() => model.close())
    })
  }

  /** `fixed` names the same model for good. */
  async #ofTicket(ticket: string, fixed: string): Promise<string> {
    const { root, addresses } = describeTicket(ticket)
    const folder = this.#folder(root, this.#pick === '' ? [] : [this.#pick])
    return this.#inTurn(root, async () => {
      // A root alone may not find the model again, so it does not replace a ticket.
      const name = (addresses === undefined && (await folder.modelOf(root))) || fixed
      if (await folder.has(root, this.#pick, this.#hasWeights ? undefined : name)) return folder.path
      const held = await this.#heldByDaemon(root)
      if (held !== undefined) return held
      const { signal } = this.#call
      // With a manifest from an earlier call, a folder that is whole needs no peer.
      const known = await storedManifest(folder.path, root).catch(() => undefined)
      const whole = await this.#peer.openFiles(ticket, { ...this.#filter, signal }, known)
      try {
        if (this.#hasWeights) return await this.#save(whole, folder, name)
        const include = this.#picked([...whole.files.keys()]).map(escapeGlob)
        const model = await this.#peer.openFiles(ticket, { include, signal }, known)
        return await this.#save(model, folder, name).finally(() => model.close())
      } finally {
        await whole.close()
      }
    })
  }

  async #ofOrigin(named: NamedModel): Promise<string> {
    const { text } = named
    const options = { ...this.#filter, ...this.#call, refresh: this.#refresh, withoutWeights: !this.#hasWeights }
    if (this.#hasWeights && this.#dir === undefined) {
      const download = (own: object): Promise<string> => this.#peer.repos.download(text, { ...options, ...own })
      const { found: path, commit } = await lookingUp(named, download)
      if (commit !== undefined) await this.#host.held?.keepSnapshot(nameAtCommit(text, commit), path)
      return path
    }
    const saveTo = this.#dir === undefined ? undefined : { dir: this.#dir }
    const open = (own: object): Promise<SavableModel> => this.#peer.openFiles(text, { ...options, ...own, saveTo })
    const { found: model, commit } = await lookingUp(named, open)
    // With the Hub away and no listing in the cache, nothing says which commit the named files are of.
    const fixed = commit === undefined ? text : nameAtCommit(text, commit)
    const folder = this.#folder(parseOriginName(text).repo.replace('://', '-'), [fixed, this.#pick])
    return this.#save(model, folder, fixed).finally(() => model.close())
  }

  /** Hashes are cached by the files' stamps, so only the first call reads the copy. */
  async #heldByDaemon(root: string): Promise<string | undefined> {
    if (this.#dir !== undefined || this.#pick !== '') return undefined
    for (const path of this.#host.held?.foldersOf(root) ?? []) {
      if (await this.#peer.hasExactly(path, root, this.#call)) return path
      throwIfAborted(this.#call.signal)
    }
    return undefined
  }

  async #save(model: SavableModel, folder: SnapshotFolder, fixed: string): Promise<string> {
    const name = this.#hasWeights ? undefined : fixed
    if (await folder.has(model.root, this.#pick, name)) return folder.path
    await checkSaveDestination(folder.path)
    const isOwn = this.#dir === undefined
    try {
      // Whatever is in the way in a folder of our own is moved aside. In the caller's folder it is an error.
      await model.save(folder.path, { ...this.#call, overwrite: isOwn })
    } catch (error) {
      // `status` would list the folder of a download that was refused.
      if (isOwn) await removeIfEmpty(folder.path).catch(() => {})
      throw error
    }
    await folder.record(model.root, this.#pick, name, [...model.files.keys()])
    return folder.path
  }

  #picked(paths: string[]): string[] {
    const passes = pathFilter(this.#filter)
    const picked = paths.filter((path) => passes(path) && (this.#hasWeights || !isWeightsOrState(path)))
    if (picked.length === 0) throw noFileMatches({ ...this.#filter, withoutWeights: !this.#hasWeights }, paths)
    return picked
  }

  #folder(label: string, identity: string[]): SnapshotFolder {
    const { home } = this.#peer.settings
    return this.#dir === undefined ? SnapshotFolder.inHome(home, label, identity) : new SnapshotFolder(this.#dir)
  }

  /** Ranks that ask together would each hash the finished folder if they waited for its own lock, and warn of the wait. */
  #inTurn(model: string, work: () => Promise<string>): Promise<string> {
    const { home, timeoutMs } = this.#peer.settings
    const key = this.#dir === undefined ? model + this.#pick : this.#dir
    return takingTurns(home, key, { signal: this.#call.signal, timeoutMs }, work)
  }
}

export const calls: CallHandlers = {
  async get(request: SnapshotRequest, client, signal, report) {
    const snapshot = new Snapshot(request, client.host, signal, report)
    const model = readModelArgument(request.model)
    return { path: await ('path' in model ? snapshot.ofPath(model.path) : snapshot.ofText(model)) }
  },
}
