// A fetch that may use no credentials must not take from the user's cache what only a token could have put there.
import { TensorSwapError } from '../../errors.js'
import type { FileStore, Version } from '../fetch/version.js'
import { askRevision } from './repo.js'
import type { RepoAccess, RepoFacts } from './request.js'

/** A gated repo gives anyone its README, so the Hub is asked about the repo too, and for a byte of the largest file. */
async function checkPublic(access: RepoAccess, { tree, picked, reader }: Omit<Version, 'store'>): Promise<void> {
  const onFacts = ({ isGated }: RepoFacts): void => {
    if (isGated)
      throw new TensorSwapError('REFUSED', `${tree.repo} is gated or private, and no token may be used for it`)
  }
  await askRevision({ ...access, revision: tree.commit, onFacts })
  const largest = picked.reduce((most, file) => (file.size > most.size ? file : most))
  for await (const _byte of reader.read(largest, 0, Math.min(1, largest.size), access.signal));
}

/** The store seems empty, and cannot be opened, unless the Hub gives the files to anyone. */
export function publicOnly(access: RepoAccess, version: Version): FileStore {
  const { store } = version
  let checking: Promise<void> | undefined
  const check = (): Promise<void> => {
    checking ??= checkPublic(access, version)
    return checking
  }
  const isPublic = (): Promise<boolean> =>
    check().then(
      () => true,
      () => false,
    )
  return {
    ...store,
    hasAll: async () => (await store.hasAll()) && isPublic(),
    open: (options) => check().then(() => store.open(options)),
  }
}
