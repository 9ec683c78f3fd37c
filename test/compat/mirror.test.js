import { expect, it } from 'vitest'
import { UncheckedFiles } from '../../dist/mirror/unchecked-files.js'
import { sha256 } from '../support/folders.js'
import { scratch } from '../support/scratch.js'
import { Samples } from './guard.js'
import { plant, treeOf } from './tree.js'

it("doubts the files of which an earlier daemon's mirror has sent unchecked bytes", async () => {
  const [folder, hash] = [scratch(), sha256('weights')]
  await (await UncheckedFiles.load(folder)).note(hash, new Promise(() => {}))
  const sample = new Samples('mirror').same('a note of unchecked bytes', treeOf(folder))
  const earlier = await UncheckedFiles.load(plant(sample))
  expect([hash, sha256('others')].map((each) => earlier.isDoubtful(each))).toEqual([true, false])
})
