import { afterEach, describe, expect, it, vi } from 'vitest'
import { RepoCache } from '../../dist/origin/hub/cache/repo-cache.js'
import { hubEnvironment } from '../../dist/origin/hub/environment.js'
import { resolveRevision } from '../../dist/origin/hub/resolve.js'
import { REPO, startHub, useHub } from '../origin/stand-in.js'
import { IS_LONG } from '../support/long.js'
import { fetchAt, listFinal, never, OTHER_ROOT, ROOT, startCatalogs, TREE } from './fetchers.js'

afterEach(() => vi.unstubAllEnvs())

/** A daemon, and a member that names it. */
async function startPair() {
  const { daemons, start } = await startCatalogs({ daemons: 1 })
  return { daemon: daemons[0], member: await start(daemons), start }
}

describe('a name on the Hub', () => {
  async function startResolving(variables) {
    const hub = await startHub({ 'config.json': '{}' })
    useHub(hub, variables)
    const pair = await startPair()
    const resolve = (options, member = pair.member) => {
      const environment = hubEnvironment()
      const access = { repo: REPO, revision: 'main', environment, signal: never, timeoutMs: 600_000, onWarning() {} }
      return resolveRevision(member, access, new RepoCache(access, member.settings.home), options)
    }
    return { hub, resolve, ...pair }
  }
  const fromFetcher = { source: 'team', resolution: { commit: TREE.commit }, entries: [], files: TREE.files }

  it('takes the commit and the listing of a member that is fetching, with no request', async () => {
    const { hub, resolve, daemon, start } = await startResolving()
    await listFinal(daemon, { ...TREE, commit: 'd'.repeat(40), order: TREE.order - 1 })
    await fetchAt(await start([daemon]))
    expect(await resolve()).toMatchObject({ ...fromFetcher, fetching: [{ root: ROOT }] })
    expect(hub.requests).toEqual([])
  })

  it("is asked of the Hub under refresh, and still comes with the team's files", async () => {
    const { hub, resolve, daemon } = await startResolving()
    const order = Date.now() + 60_000
    await fetchAt(daemon, { ...TREE, order })
    await listFinal(daemon, { ...TREE, commit: hub.commit, refs: [] })
    const resolved = await resolve({ refresh: true })
    expect(resolved).toMatchObject({ source: 'hub', entries: [{ root: OTHER_ROOT }], fetching: [], files: TREE.files })
    expect(resolved.resolution).toMatchObject({ commit: hub.commit, order: order + 1 })

    hub.intercept = (_, response) => response.writeHead(403).end()
    await expect(resolve({ refresh: true })).rejects.toMatchObject({ code: 'REFUSED' })
    vi.stubEnv('HF_HUB_OFFLINE', '1')
    await expect(resolve({ refresh: true })).rejects.toThrow(/cannot be refreshed, since HF_HUB_OFFLINE is set/)
  })

  it.each([
    ['is silent', () => true],
    ['cuts the connection', (request) => request.socket.destroy()],
    ['refuses this member', (_, response) => response.writeHead(403, { 'x-error-code': 'GatedRepo' }).end()],
  ])('comes from a member that begins later, where the Hub %s', async (_, intercept) => {
    const { hub, resolve, daemon } = await startResolving()
    const asked = Promise.withResolvers()
    hub.intercept = (...request) => asked.resolve() ?? intercept(...request)
    const resolving = resolve()
    await asked.promise
    await fetchAt(daemon)
    expect(await resolving).toMatchObject(fromFetcher)
  })

  it('comes from a member that lists it later, under HF_HUB_OFFLINE', async () => {
    const { hub, resolve, daemon, member } = await startResolving({ HF_HUB_OFFLINE: '1' })
    const lookUp = vi.spyOn(member.catalog, 'lookUp')
    const resolving = resolve()
    await lookUp.mock.results[0].value
    await listFinal(daemon, TREE)
    expect(await resolving).toMatchObject({ source: 'team', entries: [{ root: OTHER_ROOT }], files: TREE.files })
    expect(hub.requests).toEqual([])
  })

  it('is not waited for where the Hub has no such repo, or there is nobody to ask', async () => {
    const { hub, resolve, daemon, start } = await startResolving()
    const alone = await start([])
    // A resolving that waited for the team would take this fetch, which begins within the time of that wait.
    const timer = setTimeout(() => Promise.all([fetchAt(daemon), fetchAt(alone)]), 4000)
    hub.intercept = (_, response) => response.writeHead(404, { 'x-error-code': 'RepoNotFound' }).end()
    await expect(resolve()).rejects.toMatchObject({ code: 'NOT_FOUND' })
    hub.intercept = (_, response) => response.writeHead(403).end()
    await expect(resolve({}, alone)).rejects.toMatchObject({ code: 'REFUSED' })
    clearTimeout(timer)
  })

  it.runIf(IS_LONG)("fails with the Hub's error if no member lists it in time", async () => {
    const { hub, resolve } = await startResolving()
    hub.intercept = (request) => request.socket.destroy()
    await expect(resolve()).rejects.toMatchObject({ code: 'UNREACHABLE' })
  })
})
