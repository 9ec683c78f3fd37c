import { describe, expect, it } from 'vitest'
import { encodeGroupTicket, parseGroupTicket } from '../../dist/session/ticket.js'
import { folderOf, sha256 } from '../support/folders.js'
import { seededFloats, startGroup } from '../support/groups.js'
import { cli, startPeer, teamKey } from '../support/peers.js'
import { seededBytes } from '../support/random.js'

const LENGTHS = { none: 0, one: 1, odd: 65_537, large: 400_003 }
const inputsOf = (rank) =>
  Object.fromEntries(Object.entries(LENGTHS).map(([name, length]) => [name, seededFloats(length, `${name} ${rank}`)]))
const digestOf = (tensors) => sha256(Buffer.concat(Object.values(tensors).map(({ buffer }) => Buffer.from(buffer))))
const failures = (calls) =>
  Promise.all(
    calls.map((call) =>
      call.then(
        () => undefined,
        (error) => error,
      ),
    ),
  )

it.each([1, 2, 3, 5, 8])('gives %i workers the same bits, within rounding of float64, in every mode', async (count) => {
  const { peers, groups } = await startGroup(count)
  const inputs = groups.map((_, rank) => inputsOf(rank))
  const before = inputs.map(digestOf)
  for (const [round, [wire, tolerance]] of Object.entries({ exact: 1e-6, bf16: 2 ** -7, int8: 0.02 }).entries()) {
    const results = await Promise.all(
      groups.map((group, rank) => group.allReduce(inputs[rank], { op: 'mean', weight: rank + 1, wire })),
    )
    expect(new Set(results.map(({ tensors, contributors }) => `${digestOf(tensors)} ${contributors}`)).size).toBe(1)
    expect([results[0].round, results[0].contributors.toSorted()]).toEqual([
      round + 1,
      peers.map(({ id }) => id).toSorted(),
    ])
    for (const [name, values] of Object.entries(results[0].tensors)) {
      const meanAt = (at) =>
        inputs.reduce((sum, input, rank) => sum + (rank + 1) * input[name][at], 0) / ((count * (count + 1)) / 2)
      const worst = values.reduce((most, value, at) => Math.max(most, Math.abs(value - meanAt(at))), 0)
      expect([values.length, worst <= tolerance]).toEqual([LENGTHS[name], true])
    }
  }
  expect(inputs.map(digestOf)).toEqual(before)
})

it.each([
  ['lanes', () => ({})],
  ['the libp2p stream', () => ({ lanes: false })],
  ['lanes that one side dials', (rank) => (rank === 1 ? { listen: [] } : {})],
])('runs many rounds at once over %s, and returns the forms that it was given', async (_, peer) => {
  const { groups } = await startGroup(3, { peer })
  const bf16 = (value) => Uint16Array.of(new Uint32Array(Float32Array.of(value).buffer)[0] >>> 16)
  const tensorsOf = (round) =>
    new Map([
      ['view', new Float32Array(200_010).fill(round).subarray(5, -5)],
      ['__proto__', { dtype: 'BF16', shape: [1, 1], data: bf16(round) }],
    ])
  const rounds = [0, 1, 2, 3, 4, 5, 6]
  const [results] = await Promise.all(
    groups.map((group) => Promise.all(rounds.map((round) => group.allReduce(tensorsOf(round))))),
  )
  for (const [round, { tensors }] of results.entries()) {
    expect([tensors.get('view').length, tensors.get('view').every((value) => value === 3 * round)]).toEqual([
      200_000,
      true,
    ])
    expect(tensors.get('__proto__')).toEqual({ dtype: 'BF16', shape: [1, 1], data: bf16(3 * round) })
  }
})

it.each([
  ['each weight', [4096, 4096]],
  ['one weight', [8, 4096]],
  ['the other weight', [4096, 8]],
])('keeps int8 within its rounding when %s has been far larger', async (_, before) => {
  const { groups } = await startGroup(2)
  const w = seededFloats(300_000, 'w')
  const round = (weights) =>
    Promise.all(
      groups.map((group, rank) => group.allReduce({ w }, { op: 'mean', wire: 'int8', weight: weights[rank] })),
    )
  await round(before)
  const [{ tensors }] = await round([8, 8])
  expect(tensors.w.reduce((most, value, at) => Math.max(most, Math.abs(value - w[at])), 0)).toBeLessThan(0.02)
})

it('puts results into arrays that it is given', async () => {
  const { groups } = await startGroup(2)
  const both = new Float32Array(2 * 50_002).fill(1)
  const at = (start) => ({
    large: both.subarray(start, start + 50_000),
    small: both.subarray(start + 50_000, start + 50_002),
  })
  const [into, inputs] = [at(0), at(50_002)]
  await expect(groups[0].allReduce(inputs, { into: at(1) })).rejects.toThrow('must share no memory')
  await expect(groups[0].allReduce(inputs, { into: { large: into.large } })).rejects.toThrow("needs a tensor 'small'")
  const refused = await failures([groups[1].allReduce(inputs), groups[1].allReduce(inputs)])
  expect(refused.map(({ code }) => code)).toEqual(['BAD_ARGUMENT', 'SHAPE_MISMATCH'])
  const [{ tensors }] = await Promise.all([groups[0].allReduce(inputs, { into }), groups[1].allReduce(inputs)])
  expect([tensors === into, both.every((value, index) => value === (index < 50_002 ? 2 : 1))]).toEqual([true, true])
})

it('tells all of a shape that differs, and goes on', async () => {
  const { peers, groups } = await startGroup(3)
  const errors = await failures(
    groups.map((group, rank) => group.allReduce({ w: new Float32Array(rank === 2 ? 409_600 : 409_598) })),
  )
  for (const { code, message } of errors) {
    expect(code).toBe('SHAPE_MISMATCH')
    for (const part of [/\bw\b/, /409,?600/, /409,?598/, peers[2].id]) expect(message).toMatch(part)
  }
  const [{ tensors }] = await Promise.all(groups.map((group) => group.allReduce({ w: Float32Array.of(2) })))
  expect(tensors.w).toEqual(Float32Array.of(6))
})

it('gives a late joiner the state, and counts it from the next round', async () => {
  const { ticket, groups } = await startGroup(2)
  const state = {
    tensors: {
      w: seededFloats(900_001, 'w'),
      steps: BigInt64Array.of(7n),
      raw: { dtype: 'F8_E4M3', shape: [3], data: Uint8Array.of(1, 2, 3) },
    },
    metadata: { step: 7, best: [Number.POSITIVE_INFINITY, Number.NaN] },
  }
  let supplied = 0
  const supply = () => ++supplied && state
  const step = async (group) => [await group.syncState(supply), await group.allReduce({ w: Float32Array.of(1) })]
  for (let count = 0; count < 3; count++) await Promise.all(groups.map(step))
  // Only the first sync compares the founders' states.
  expect(supplied).toBe(2)
  const joiner = await (await startPeer()).joinGroup(ticket)
  await expect(joiner.allReduce({ w: Float32Array.of(1) })).rejects.toThrow(/syncState/)
  const untilThree = async (group) => {
    while ((await step(group))[1].contributors.length < 3);
  }
  const [[synced, first]] = await Promise.all([step(joiner), ...groups.map(untilThree)])
  expect([digestOf({ w: synced.state.tensors.w }), first.tensors.w[0], supplied]).toEqual([
    digestOf({ w: state.tensors.w }),
    3,
    4,
  ])
  expect({ ...synced.state, tensors: { ...synced.state.tensors, w: 0 } }).toEqual({
    ...state,
    tensors: { ...state.tensors, w: 0 },
  })
})

describe('the end of a membership', () => {
  it('by leaving is no failure, and the same peer may join again', async () => {
    const { peers, ticket, groups } = await startGroup(3, { create: { onFailure: 'throw', minWorkers: 2 } })
    await expect(peers[2].joinGroup(ticket)).rejects.toThrow('in that group already')
    await groups[2].leave()
    await expect(groups[2].allReduce({})).rejects.toMatchObject({ code: 'CLOSED' })
    const [{ contributors }] = await Promise.all(
      groups.slice(0, 2).map((group) => group.allReduce({ w: Float32Array.of(1) })),
    )
    expect(contributors).toHaveLength(2)
    await peers[2].joinGroup(ticket)
  })

  it('by an abort leaves the others short of a quorum, which they are told', async () => {
    const { groups } = await startGroup(2, { join: { waitMs: 3000 } })
    const controller = new AbortController()
    const call = groups[1].allReduce({ w: Float32Array.of(1) }, { signal: controller.signal })
    controller.abort()
    await expect(call).rejects.toMatchObject({ code: 'ABORTED' })
    await expect(groups[0].allReduce({ w: Float32Array.of(1) })).rejects.toMatchObject({ code: 'NO_QUORUM' })
  })

  it('by the closing of the group reaches every worker', async () => {
    const { groups, close } = await startGroup(2)
    await close()
    const errors = await failures(groups.map((group) => group.allReduce({ w: Float32Array.of(1) })))
    expect(errors.map(({ code }) => code)).toEqual(['COORDINATOR_LOST', 'COORDINATOR_LOST'])
  })
})

it('names the worker that a joiner cannot reach, and no trouble that has passed', async () => {
  const [host, gone] = [await startPeer(), await startPeer()]
  const [elder, joiner] = [await startPeer({ listen: [] }), await startPeer({ listen: [] })]
  const [real, dead] = await Promise.all([host, gone].map((peer) => peer.createGroup({ minWorkers: 1 })))
  await gone.stop()
  await (await elder.joinGroup(real.ticket)).allReduce({ w: Float32Array.of(1) })
  // This loads the joiner's thread, so that the wait below need not cover that.
  await joiner.joinGroup((await host.createGroup({ minWorkers: 1 })).ticket)
  const peers = [dead, real].flatMap(({ ticket }) => parseGroupTicket(ticket).peers)
  const ticket = encodeGroupTicket({ ...parseGroupTicket(real.ticket), peers })
  await expect(joiner.joinGroup(ticket, { waitMs: 3000 })).rejects.toMatchObject({
    code: 'UNREACHABLE',
    message: `no link was made in 3000 ms with the worker ${elder.id}`,
  })
})

it('refuses bad input by name, and loses no round over it', async () => {
  const { peers, ticket, groups } = await startGroup(1)
  const w = Float32Array.of(1)
  const cases = [
    [[w], /need names/],
    [[{ w: [1] }], /'w' must be a typed array/],
    [[{ w: new Int16Array(1) }], /'w' is I16/],
    [[{ w: { dtype: 'BF16', shape: [3], data: seededBytes(4, 1) } }], /needs 6 bytes as BF16 \[3\], and has 4/],
    [[{ w: { dtype: 'I32', shape: [1], data: w } }], /'w' is I32, but its data has the class Float32Array/],
    [
      [{ w: { dtype: 'F32', shape: [1], data: Int32Array.of(1) } }],
      /'w' is F32, but its data has the class Int32Array/,
    ],
    [[{ w }, { op: 'product' }], /op must be one of sum, mean/],
    [[{ w }, { weight: -1 }], /weight must be/],
    [[{ w }, { step: 0.5 }], /step must be an integer/],
    [[{ w }, { wyre: 'int8' }], /no option 'wyre'/],
  ]
  for (const [args, message] of cases) await expect(groups[0].allReduce(...args)).rejects.toThrow(message)
  expect((await groups[0].allReduce({ w })).round).toBe(1)
  await expect(peers[0].open(ticket)).rejects.toThrow('is for a training group, and not for a model')
  await expect(peers[0].joinGroup((await peers[0].share(folderOf({ a: 'a' }))).ticket)).rejects.toThrow(
    'is for a model',
  )
})

it('the group command coordinates, gives the same group for one key, and admits by ticket alone', async () => {
  const [keyFile, peer] = [teamKey(), await startPeer()]
  const start = async (key) => {
    const child = cli(['group', '--min-workers', '1', '--key-file', key, '--json'])
    return { child, ...(await child.event('group')) }
  }
  const [first, second, other] = await Promise.all([keyFile, keyFile, teamKey()].map(start))
  const at = ({ ticket }) =>
    encodeGroupTicket({ ...parseGroupTicket(first.ticket), peers: parseGroupTicket(ticket).peers })
  await expect(peer.joinGroup(at(other))).rejects.toMatchObject({ code: 'REFUSED' })
  const group = await peer.joinGroup(at(second))
  expect((await group.allReduce({ w: Float32Array.of(4) })).tensors.w[0]).toBe(4)
  expect((await second.child.kill('SIGTERM')).status).toBe(0)
})
