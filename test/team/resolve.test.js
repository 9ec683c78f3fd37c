import { mkdirSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterEach, describe, expect, it, vi } from 'vitest'
import { RepoCache } from '../../dist/origin/hub/cache/repo-cache.js'
import { hubEnvironment } from '../../dist/origin/hub/environment.js'
import { resolveRevision } from '../../dist/origin/hub/resolve.js'
import { openS3 } from '../../dist/origin/s3/origin.js'
import { resolvePrefix } from '../../dist/origin/s3/resolve.js'
import { REPO, serve, startHub, useHub } from '../origin/stand-in.js'
import { IS_LONG } from '../support/long.js'
import { WITHOUT_AWS } from '../support/s3.js'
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
    const folder = useHub(hub, variables)
    const pair = await startPair()
    const resolve = (options, member = pair.member) => {
      const environment = hubEnvironment()
      const access = { repo: REPO, revision: 'main', environment, signal: never, timeoutMs: 600_000, onWarning() {} }
      return resolveRevision(member, access, new RepoCache(access, member.settings.home), options)
    }
    return { hub, folder, resolve, ...pair }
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

  it('is waited for where the cache has some file of an older commit, but no listing', async () => {
    const { hub, folder, resolve, daemon } = await startResolving()
    const old = 'e'.repeat(40)
    for (const dir of ['refs', `snapshots/${old}`]) mkdirSync(join(folder, dir), { recursive: true })
    writeFileSync(join(folder, 'refs', 'main'), old)
    writeFileSync(join(folder, 'snapshots', old, 'config.json'), '{}')
    // The fetch begins only after the last try has failed.
    let tries = 0
    hub.intercept = (request) => {
      if (++tries === 2) setTimeout(() => fetchAt(daemon), 200)
      return request.socket.destroy()
    }
    expect(await resolve()).toMatchObject(fromFetcher)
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

describe('a prefix at S3', () => {
  const repo = 's3://bucket/Model'
  const OLD = { ...TREE, repo, files: [{ path: 'config.json', size: 2, etag: 'old' }] }
  const DATE = 'Thu, 01 Jan 2015 00:00:00 GMT'
  const OBJECT = '<Contents><Key>Model/config.json</Key><Size>2</Size><ETag>"new"</ETag></Contents>'
  const listing = (objects) => (_, response) =>
    response
      .writeHead(200, { date: DATE })
      .end(`<ListBucketResult><Name>bucket</Name><IsTruncated>false</IsTruncated>${objects}</ListBucketResult>`)
  const refusal = (status, code) => (_, response) =>
    response.writeHead(status).end(`<Error><Code>${code}</Code></Error>`)
  const FAILURES = [
    ['cuts the connection', (request) => request.socket.destroy(), 'UNREACHABLE'],
    ['is silent', () => {}, 'UNREACHABLE'],
    ['refuses this member', refusal(403, 'AccessDenied'), 'REFUSED'],
  ]

  async function startResolving(handle, timeoutMs = 20_000) {
    const keys = { AWS_ACCESS_KEY_ID: 'made-up', AWS_SECRET_ACCESS_KEY: 'made-up', AWS_REGION: 'us-east-1' }
    for (const [name, value] of Object.entries({ ...WITHOUT_AWS, ...keys, AWS_ENDPOINT_URL: await serve(handle) }))
      vi.stubEnv(name, value)
    const [pair, warnings] = [await startPair(), []]
    const options = { repo, isWanted: () => false, signal: never, timeoutMs, onWarning: (text) => warnings.push(text) }
    const resolve = async (more) => resolvePrefix(pair.member, await openS3(repo, options), { ...options, ...more })
    return { resolve, warnings, ...pair }
  }

  it("is what S3 says now, ordered by the server's clock and after the team's answer", async () => {
    const { resolve, warnings, daemon } = await startResolving(listing(OBJECT))
    const alone = await resolve()
    const answeredAt = Date.parse(DATE)
    expect(alone).toMatchObject({ source: 's3', resolution: { resolvedAt: answeredAt, order: answeredAt } })
    await listFinal(daemon, OLD)
    await fetchAt(daemon, { ...OLD, ...alone.resolution, files: alone.files })
    const { resolution, ...resolved } = await resolve()
    expect(resolved).toMatchObject({ source: 's3', entries: [], fetching: [{ root: ROOT }], files: [{ etag: 'new' }] })
    expect([resolution.commit, resolution.order, warnings]).toEqual([alone.resolution.commit, OLD.order + 1, []])
  })

  it.each(FAILURES)("is the team's, with a warning, where S3 %s", async (_, handle, code) => {
    const { resolve, warnings, daemon } = await startResolving(handle, 300)
    await listFinal(daemon, OLD)
    expect(await resolve()).toMatchObject({ source: 'team', entries: [{ root: OTHER_ROOT }], files: OLD.files })
    expect(warnings).toEqual([
      expect.stringMatching(/; taking s3:\/\/bucket\/Model as a member of the team listed it at/),
    ])
    // Only a refusal is not tried again, which takes seconds.
    if (code === 'REFUSED' || IS_LONG) await expect(resolve({ refresh: true })).rejects.toMatchObject({ code })
  })

  it.each(FAILURES)('comes from a member that begins later, where S3 %s', async (_, handle) => {
    const { resolve, daemon } = await startResolving(handle, 300)
    const resolving = resolve()
    setTimeout(() => fetchAt(daemon, OLD), 500)
    expect(await resolving).toMatchObject({ source: 'team', fetching: [{ root: ROOT }], files: OLD.files })
  })

  it('is not taken from the team once S3 says that it has gone', async () => {
    const { resolve, daemon } = await startResolving(refusal(404, 'NoSuchBucket'))
    await listFinal(daemon, OLD)
    await expect(resolve()).rejects.toMatchObject({ code: 'NOT_FOUND' })
  })
})
