import { once } from 'node:events'
import { writeFileSync } from 'node:fs'
import { createServer } from 'node:net'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { expect, it, onTestFinished } from 'vitest'
import { eventually, HTTP, seriesOf, startDaemon, total } from '../daemon/start-daemon.js'
import { CHART, parseYaml } from '../deploy/chart.js'
import { textOf } from '../docs/page.js'
import { Child } from '../support/child.js'
import { MIB } from '../support/folders.js'
import { startGroup } from '../support/groups.js'
import { seededBytes } from '../support/random.js'
import { scratch } from '../support/scratch.js'
import { ScriptedPeer } from '../support/scripted-peer.js'
import { PROMETHEUS, PROMTOOL } from '../support/tools.js'

const ALERTS = join(CHART, 'monitoring/alerts.yaml')

const check = (input) => new Child([PROMTOOL, 'check', 'metrics'], { input }).ended

it('passes promtool in mid-fetch and after rm, and names no model, path or peer', async () => {
  const daemon = await startDaemon(scratch(), HTTP)
  const source = await ScriptedPeer.start({ 'weights.bin': seededBytes(6 * MIB, 1) }, { allowance: 2 })
  await daemon.command('add', source.ticket).event('progress', ({ doneBytes }) => doneBytes === 2 * MIB)
  const fetching = await daemon.scrape()
  await daemon.result('rm', `${source.root}`)
  const removed = await daemon.scrape()

  expect([fetching, removed].map((text) => total(seriesOf(text), /^wants/))).toEqual([4, 0])
  for (const text of [fetching, removed]) {
    expect(await check(text)).toMatchObject({ status: 0, stdout: '', stderr: '' })
    for (const secret of [`${source.root}`, source.host.id, daemon.home]) expect(text).not.toContain(secret)
  }
  expect((await check(removed.replaceAll('sent_bytes_total', 'sent_bytes'))).status).not.toBe(0)
})

it('has a row in the guide for every metric, and for no other', async () => {
  const scraped = (await (await startDaemon(scratch(), HTTP)).scrape()).match(/(?<=^# TYPE tensorswap_)\w+/gm)
  const [section] = /^## Metrics$[\s\S]+?^#/m.exec(textOf('docs/guides/operating.md'))
  const listed = section.match(/^\| `[^|]+/gm).flatMap((cell) => cell.match(/\w+/g))
  expect(listed.sort()).toEqual(scraped.sort())
})

async function freeAddress() {
  const server = createServer().listen(0, '127.0.0.1')
  await once(server, 'listening')
  const { port } = server.address()
  await once(server.close(), 'close')
  return `127.0.0.1:${port}`
}

it("serves a worker's rounds as the guide lists them, and gives the port back when the worker leaves", async () => {
  const { peers, ticket, groups } = await startGroup(2, { create: { minWorkers: 1 } })
  const metrics = await freeAddress()
  const scrape = async () => (await fetch(`http://${metrics}/metrics`, { headers: { connection: 'close' } })).text()
  await groups[1].leave()
  const worker = await peers[1].joinGroup(ticket, { metrics })
  const before = seriesOf(await scrape())
  const tensors = { x: new Float32Array(1000) }
  const early = groups[0].allReduce(tensors)
  await sleep(200)
  const [{ metrics: measured }] = await Promise.all([worker.allReduce(tensors), early])
  await Promise.allSettled([worker.barrier(), groups[0].allReduce(tensors)])

  const text = await scrape()
  const series = seriesOf(text)
  expect(await check(text)).toMatchObject({ status: 0, stdout: '', stderr: '' })
  expect(Object.keys(series)).toEqual(Object.keys(before))
  expect(series).toMatchObject({
    rounds_total: 1,
    round_members: 2,
    round_rank: 1,
    round_seconds_sum: measured.durationMs / 1000,
    'round_bytes_total{direction="sent"}': measured.bytesSent,
    'round_failures_total{code="SHAPE_MISMATCH"}': 1,
    'round_slowest_total{who="self",cause="late"}': 1,
    'round_delay_seconds_total{who="self",cause="late"}': measured.slowest.delayMs / 1000,
  })
  for (const { id } of peers) expect(text).not.toContain(id)
  const [section] = /^## A worker's metrics$[\s\S]+?^#/m.exec(textOf('docs/guides/operating.md'))
  const listed = section.match(/^\| `[^|]+/gm).flatMap((cell) => cell.match(/\w+/g))
  expect(listed.sort()).toEqual(text.match(/(?<=^# TYPE tensorswap_)\w+/gm).sort())

  const { ticket: other } = await peers[0].createGroup({ minWorkers: 1 })
  await expect(peers[0].joinGroup(other, { metrics })).rejects.toMatchObject({ code: 'ADDRESS_UNAVAILABLE' })
  await expect(peers[0].joinGroup(other, { metrics: '127.0.0.1:0' })).rejects.toThrow('a port other than 0')
  await worker.leave()
  await peers[1].joinGroup(other, { metrics })
  expect(seriesOf(await scrape())).toEqual(before)
})

/** For each alert: a series, its values by the minute while all is well and while it is not, and any other series. */
const ALERT_CASES = [
  ['Down', 'up', '1x90', '0x90', { tensorswap_ready: '1 stale' }],
  ['NotReady', 'tensorswap_ready', '0x50 1x40', '0x90'],
  [
    'ModelBroken',
    'tensorswap_models{state="failed"}',
    '0x80 1x10',
    '1x90',
    { 'tensorswap_models{state="held"}': '2x90' },
  ],
  ['BlocksLost', 'tensorswap_wants{state="lost"}', '0x85 4x5', '4x90'],
  ['WrongBytes', 'tensorswap_peer_errors_total{code="BAD_BLOCK"}', '0 1x90', '0x80 1x10'],
  ['WrongBytes', 'tensorswap_mirror_refusals_total{reason="bad_hash"}', '0 1x90', '0x80 1x10'],
  [
    'MirrorFailing',
    'tensorswap_mirror_refusals_total{reason="unavailable"}',
    '0x87 1x3',
    '0+1x90',
    { 'tensorswap_mirror_refusals_total{reason="not_found"}': '0+9x90' },
  ],
  [
    'DiskCapNearlyHeld',
    'tensorswap_disk_evictable_bytes',
    '50x90',
    '5x90',
    { tensorswap_disk_used_bytes: '100x90', tensorswap_disk_cap_bytes: '100x90' },
  ],
  [
    'DiskCapNearlyHeld',
    'tensorswap_disk_cap_bytes',
    '0x90',
    '100x90',
    { tensorswap_disk_used_bytes: '100x90', tensorswap_disk_evictable_bytes: '0x90' },
  ],
  ['OverDiskCap', 'tensorswap_disk_refusals_total', '0 1x90', '0x85 1x5'],
  ['ChannelFailing', 'tensorswap_channels{state="failing"}', '0x80 1x10', '1x90'],
  [
    'WorkerSlow',
    'tensorswap_round_delay_seconds_total{who="self",cause="late"}',
    '0+5x90',
    '0+20x90',
    { 'tensorswap_round_delay_seconds_total{who="other",cause="late"}': '0+30x90' },
  ],
  ['RoundsFailing', 'tensorswap_round_failures_total{code="NO_QUORUM"}', '0x70 1x20', '0+1x90'],
]

it('has alerts that each fire for a sick daemon, and not for a well one', async () => {
  const [{ groups }] = parseYaml(textOf('deploy/chart/monitoring/alerts.yaml'))
  const names = groups.flatMap(({ rules }) => rules.map(({ alert }) => alert))
  expect(new Set(ALERT_CASES.map(([name]) => `TensorSwap${name}`))).toEqual(new Set(names))
  for (const name of names) expect(textOf('docs/guides/operating.md')).toContain(`| \`${name}\` |`)

  const on = (instance, all) =>
    Object.entries(all).map(([series, values]) => ({
      series: series.replace(/\{|$/, (brace) => `{job="fleet",instance="${instance}"${brace ? ',' : '}'}`),
      values,
    }))
  const tests = ALERT_CASES.map(([name, series, well, sick, others]) => ({
    interval: '1m',
    input_series: [
      ...on('well', { ...others, [series]: well }),
      ...on('sick', { ...others, [series]: sick }),
      ...on('another program', { up: '0x90' }),
    ],
    promql_expr_test: [
      {
        expr: 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        eval_time: '90m',
        exp_samples: [{ labels: `{alertname="TensorSwap${name}",instance="sick"}`, value: 1 }],
      },
    ],
  }))
  const path = join(scratch(), 'tests.json')
  writeFileSync(path, JSON.stringify({ rule_files: [ALERTS], tests }))
  await new Child([PROMTOOL, 'check', 'rules', '--lint-fatal', ALERTS]).succeeded()
  await new Child([PROMTOOL, 'test', 'rules', path]).succeeded()
})

/** Starts a Prometheus that scrapes `targets`, and returns a function that gives the labels of a query's series. */
async function startPrometheus(targets) {
  const dir = scratch()
  const scrape_configs = [{ job_name: 'fleet', scrape_interval: '500ms', static_configs: [{ targets }] }]
  writeFileSync(join(dir, 'config.json'), JSON.stringify({ scrape_configs }))
  const flags = ['--config.file=config.json', '--storage.tsdb.path=data', '--web.listen-address=127.0.0.1:0']
  const server = new Child([PROMETHEUS, ...flags], { cwd: dir })
  onTestFinished(() => server.kill())
  const [address] = await server.until(({ stderr }) => /127\.0\.0\.1:[1-9]\d*/.exec(stderr))
  return async (query) => {
    const answer = await (await fetch(`http://${address}/api/v1/query?${new URLSearchParams({ query })}`)).json()
    expect(answer.error, query).toBeUndefined()
    return answer.data.result.map(({ metric }) => metric)
  }
}

/** An expression's selectors. One with a choice of values, as in `state=~"a|b"`, gives one for each. */
function selectorsOf(expression) {
  const bare = expression.replace(/\b(by|on) \(.*?\)|\b\w+\(|\[.*?\]|\b(sum|max|and|or)\b/g, ' ')
  return bare.match(/\b[a-z]\w*(\{.*?\})?/gi).flatMap((selector) => {
    const choice = /(?<==~")\w+(\|\w+)+/.exec(selector)?.[0]
    return choice?.split('|').map((value) => selector.replace(choice, value)) ?? selector
  })
}

it('finds every metric, label and value of the alerts and the dashboard in a real scrape', async () => {
  const daemon = await startDaemon(scratch(), HTTP)
  const metrics = await freeAddress()
  await startGroup(1, { join: { metrics } })
  const query = await startPrometheus([daemon.http, metrics])
  await eventually(async () => expect(await query('rate(tensorswap_rounds_total[1m])')).toHaveLength(1))
  await eventually(async () => expect(await query('rate(tensorswap_sent_bytes_total[1m])')).toHaveLength(1))

  async function expectData(written, labels) {
    const expression = written
      .replace(/\$__\w+/g, '1m')
      .replace(/\$(job|training)/g, 'fleet')
      .replaceAll('$instance', daemon.http)
    await query(expression)
    for (const selector of selectorsOf(expression)) expect(await query(selector), selector).not.toEqual([])
    // With `bool`, a comparison keeps the series that fail it, so an idle daemon gives a result too.
    const [series = {}] = await query(
      `label_replace(${expression.replace(/ (==|>) /g, '$&bool ')}, "found", "1", "", "")`,
    )
    expect(Object.keys(series), written).toEqual(expect.arrayContaining(['found', ...labels]))
  }

  const [{ groups }] = parseYaml(textOf('deploy/chart/monitoring/alerts.yaml'))
  for (const { expr, annotations } of groups.flatMap(({ rules }) => rules))
    await expectData(expr, JSON.stringify(annotations).match(/(?<=\$labels\.)\w+/g))
  const { panels, templating } = JSON.parse(textOf('deploy/chart/monitoring/dashboard.json'))
  for (const { expr, legendFormat = '' } of panels.flatMap(({ targets }) => targets))
    await expectData(expr, legendFormat.match(/(?<=\{\{)\w+/g) ?? [])
  for (const variable of templating.list.filter(({ type }) => type === 'query')) {
    const [, selector, label] = /^label_values\((.+), (\w+)\)$/.exec(variable.query)
    await expectData(selector, [label])
  }

  const misspelt = [
    'tensorswap_models or tensorswap_modles',
    'tensorswap_models{state=~"stale|faild"} > 0',
    'sum by (stat) (tensorswap_models)',
  ]
  for (const expression of misspelt) await expect(expectData(expression, ['state'])).rejects.toThrow()
})
