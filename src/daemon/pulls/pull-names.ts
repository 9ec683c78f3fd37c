// How a pull appears in `status`, and what `rm` may call it.
import type { Pull } from '../../peer/backend/catalog.js'
import { isOriginName, parseOriginName } from '../../peer/backend/inputs.js'
import type { ModelStatus } from '../messages.js'

export function statusOf({ name, folder, share, progress, fetches }: Pull, isChecking: boolean): ModelStatus {
  const root = share.current?.model.root
  const atRest = root === undefined ? 'failed' : 'held'
  const state = isChecking ? 'hashing' : fetches.isRunning ? 'fetching' : atRest
  const problem = fetches.problem ?? (state === 'failed' ? 'it goes on when a client asks for it' : undefined)
  const sessions = share.editions.reduce((sum, { model }) => sum + model.swarm.sessionCount, 0)
  return { root, name, path: folder.snapshot, state, public: false, isPulled: true, ...progress, problem, sessions }
}

export function isOf({ record, folder, share }: Pull, model: string): boolean {
  if (!isOriginName(model)) return folder.snapshot === model || share.editions.some((each) => each.model.root === model)
  const { repo, revision } = parseOriginName(model)
  const names = record.names.filter((name) => name.repo.toLowerCase() === repo.toLowerCase())
  const isCommit = revision.length >= 7 && record.commit.startsWith(revision)
  // A pinned commit is pulled under no branch, so a name with no revision means every commit.
  return names.some(({ ref }) => ref === revision || isCommit || !model.includes('@'))
}
