// What a member tells the team that it holds, and what an `rm --team` makes of all the members' lists.
import type { Backend } from '../../peer/backend/backend.js'
import { isOriginName, isS3Name, parseOriginName } from '../../peer/backend/inputs.js'
import type { MemberModel } from '../../peer/backend/members.js'
import type { Pin, TeamRecord } from '../../peer/backend/records.js'
import type { Daemon } from '../daemon.js'
import { type AddOrder, checkModel, isOrderOf, type RmOrder, readAdd } from './order.js'

const MAX_NAMES_IN_RM = 32

/** Unlike `status`, it asks nobody, since every member makes this list at the same moment. */
export function modelsOf({ repos }: Backend, daemon: Daemon): MemberModel[] {
  const orders = new Map(daemon.jobs.all.map(({ record }) => [`${record.root} ${record.path}`, record.team?.order]))
  const { listed } = repos
  const nameOf = daemon.names.namer()
  return daemon.status().models.map((model) => {
    const { root, path, state, isPulled = false, doneBytes, totalBytes, problem } = model
    const repo = model.name && parseOriginName(model.name).repo.toLowerCase()
    const entry = listed.findLast((each) => each.root === root && (!repo || each.repo.toLowerCase() === repo))
    const name = model.name ?? (entry && nameOf(entry))
    const commit = entry && !isS3Name(entry.repo) ? entry.commit : undefined
    const order = orders.get(`${root} ${path}`)
    return { root, name, commit, state, isPulled, order, doneBytes, totalBytes, problem }
  })
}

/** An order that no member would carry out needs no ending. */
function readable(record: TeamRecord): (AddOrder & { key: string })[] {
  try {
    return [{ ...readAdd(record), key: record.key }]
  } catch {
    return []
  }
}

/** The name by which a model's pulls are found. Their roots differ from its own, since they have other files. */
function pulledAs(name: string | undefined, commit: string | undefined): string[] {
  if (name === undefined || commit === undefined || isS3Name(name)) return []
  return [`hf://${parseOriginName(name).repo}@${commit}`]
}

function isWellFormed({ name, commit }: MemberModel): boolean {
  try {
    return (name === undefined || isOriginName(checkModel(name))) && pulledAs(name, commit).every(checkModel)
  } catch {
    return false
  }
}

/** How many of the members' models are of the pin's commit. */
export function holdersOf({ repo, commit }: Pin, held: MemberModel[]): number {
  const ofCommit = held.filter((model) => model.commit === commit && isWellFormed(model))
  return ofCommit.filter(({ name }) => name === undefined || parseOriginName(name).repo.toLowerCase() === repo).length
}

/**
 * `asked` is one name, or some roots. An order for a name does not say its root, and one for a root need not say its name,
 * so what the members hold links the two. All the picks of a commit are one model, and end together.
 */
export function removalOf(asked: string[], held: MemberModel[], adds: TeamRecord[]): RmOrder {
  asked.forEach(checkModel)
  const known = held.filter(isWellFormed)
  const ofRoots = known.filter(({ root = '' }) => asked.includes(root))
  const ofName = known.filter(({ name }) => name !== undefined && isOrderOf({ model: name }, asked[0]))
  const added = ofRoots.filter(({ isPulled }) => !isPulled)
  const ended = adds.flatMap(readable).filter((order) => {
    const { key, model, resolved } = order
    if (asked.some((each) => isOrderOf(order, each)) || ofName.some(({ root }) => root === model)) return true
    return added.some((each) => each.order === key || (resolved !== undefined && each.commit === resolved.commit))
  })
  const aliases = [
    ...ended.flatMap(({ model, resolved }) => (resolved ? pulledAs(model, resolved.commit) : model)),
    ...[...ofRoots, ...ofName].flatMap(({ name, commit }) => pulledAs(name, commit)),
  ]
  return { models: [...new Set([...asked, ...aliases])].slice(0, MAX_NAMES_IN_RM), orders: ended.map(({ key }) => key) }
}
