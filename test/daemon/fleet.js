import { expect } from 'vitest'
import { hubVariables } from '../origin/stand-in.js'
import { teamKey } from '../support/peers.js'
import { WITHOUT_AWS } from '../support/s3.js'
import { scratch } from '../support/scratch.js'
import { eventually, startDaemon } from './start-daemon.js'

export const OBEYS = '--team-adds'

/** Daemons of one team, each in a process of its own. A name that is started again keeps its home and its Hub cache. */
export function fleetOf(hub) {
  const key = teamKey()
  const nodes = new Map()
  const running = () => [...nodes.values()].filter(({ child }) => child.status === undefined)

  async function start(name, flags = [], variables = {}) {
    const { home = scratch(), env: earlier } = nodes.get(name) ?? {}
    const fresh = { ...hubVariables(hub?.url ?? 'http://127.0.0.1:1'), ...WITHOUT_AWS, TENSORSWAP_NODE_NAME: name }
    const env = { ...(earlier ?? fresh), ...variables }
    const peer = running().flatMap(({ addrs }) => ['--peer', addrs[0]])
    const daemon = await startDaemon(home, ['--secret-file', key, ...peer.slice(0, 2), ...flags], { env })
    const models = async () => (await daemon.result('status')).models
    const holds = (expected) =>
      eventually(async () => {
        const held = (await models()).map(({ root, state }) => `${state} ${root}`)
        expect(held.sort()).toEqual(expected.map((root) => `held ${root}`).sort())
      })
    return nodes.set(name, { ...daemon, env, models, holds }).get(name)
  }

  /** Resolves once that daemon has a session with each one that is running. */
  const met = (daemon) =>
    eventually(async () => {
      const { members } = await daemon.result('status', '--team')
      expect(members.filter(({ state, name }) => name && state === 'present')).toHaveLength(running().length)
    })
  return { key, start, met }
}

/** `{ name: state }` */
export function statesOf(members) {
  return Object.fromEntries(members.map(({ name, state }) => [name, state]))
}

/** Each member's last event, by its name. */
export function lastOf({ events }) {
  return Object.fromEntries(events.filter(({ event }) => event === 'member').map((each) => [each.name, each]))
}
