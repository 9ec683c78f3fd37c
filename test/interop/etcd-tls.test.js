import { copyFileSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { readHeader } from '../../dist/group/etcd/answers.js'
import { EtcdClient } from '../../dist/group/etcd/client.js'
import { checkEtcd, etcdCoordinator } from '../../dist/group/etcd/coordinator.js'
import { checkCredentials } from '../../dist/group/etcd/tls.js'
import { parseGroupTicket } from '../../dist/session/ticket.js'
import { seated } from '../collective/coordinator-suite.js'
import { certificateAuthority, etcdFlagsOf } from '../support/certificates.js'
import { startEtcd, startEtcdCluster } from '../support/etcd.js'
import { IS_LONG } from '../support/long.js'
import { cli, startPeer } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

const textOf = (path) => readFileSync(path, 'utf8')

function saved(contents) {
  const path = join(scratch(), 'saved')
  writeFileSync(path, contents)
  return path
}

async function check(url, files) {
  await checkCredentials([url], files)
  await checkEtcd([url], 10_000, files)
}

const failureOf = (url, files) => check(url, files).then(() => 'it worked', String)

test('the command makes a group whose workers each bring their own certificate', async () => {
  const authority = certificateAuthority()
  const servers = await startEtcdCluster(IS_LONG ? 3 : 1, etcdFlagsOf(authority))
  const { cert, key } = authority.issue()
  const hosts = servers.map(({ url }) => new URL(url).host).join()
  const env = { TENSORSWAP_ETCD_CA: authority.ca }
  const command = cli(['group', '--etcd', hosts, '--etcd-cert', cert, '--etcd-key', key], { env })
  const ticket = (await command.succeeded()).stdout.trim()
  const terms = { secret: expect.anything(), minWorkers: 2, onFailure: 'continue', peers: [] }
  expect(parseGroupTicket(ticket)).toEqual({ ...terms, etcd: servers.map(({ url }) => url) })

  const bare = await startPeer({ etcdCa: authority.ca })
  await expect(bare.joinGroup(ticket)).rejects.toThrow('wants a client certificate; give --etcd-cert and --etcd-key')
  const worker = async ({ cert, key }) =>
    (await startPeer({ etcdCa: authority.ca, etcdCert: cert, etcdKey: key })).joinGroup(ticket)
  const groups = await Promise.all([worker(authority.issue()), worker(authority.issue())])
  const sums = () =>
    Promise.all(groups.map(async (group) => (await group.allReduce({ x: Float32Array.of(2) })).tensors.x[0]))
  expect(await sums()).toEqual([4, 4])
  if (!IS_LONG) return
  await servers[0].child.kill()
  expect(await sums()).toEqual([4, 4])
})

test('takes PEM files as people save them, and names the cause and the option of each mistake', async () => {
  const [authority, other] = [certificateAuthority(), certificateAuthority()]
  const { url } = await startEtcd(etcdFlagsOf(authority))
  const good = { ca: authority.ca, ...authority.issue() }
  const each = (change) =>
    Object.fromEntries(Object.entries(good).map(([name, path]) => [name, saved(change(textOf(path)))]))
  const middle = certificateAuthority(authority)
  const below = middle.issue()
  const converted = (line) => saved(authority.openssl(line))
  const forms = {
    windows: each((text) => `\ufeff${text.replaceAll('\n', '\r\n')}`),
    powershell: each((text) => Buffer.from(`\ufeff${text}`, 'utf16le')),
    indented: each((text) => `Bag Attributes\n-----\n${text.replace(/^/gm, '    ')}\nRegards`),
    oneLine: each((text) => JSON.stringify(text)),
    bundle: { ...good, ca: saved(textOf(other.ca).trim() + textOf(good.ca)) },
    together: { ca: good.ca, cert: saved(textOf(good.key) + textOf(good.cert)) },
    chainBackwards: { ca: good.ca, cert: saved(textOf(middle.ca) + textOf(below.cert)), key: below.key },
    olderKey: { ...good, key: converted(`ec -in ${good.key}`) },
  }
  for (const [name, files] of Object.entries(forms)) expect(await failureOf(url, files), name).toBe('it worked')

  const mistakes = [
    [{ cert: undefined, key: undefined }, /wants a client certificate; give --etcd-cert and --etcd-key/],
    [{ ca: undefined }, /authority that is unknown; give --etcd-ca/],
    [{ ca: other.ca }, /authority that is not in --etcd-ca/],
    [other.issue(), /refused the certificate of --etcd-cert; it must be signed by an authority in etcd's/],
    [authority.issue({ days: -1 }), /--etcd-cert, which expired on/],
    [authority.issue({ uses: 'serverAuth' }), /--etcd-cert, whose extended key usage lacks clientAuth/],
    [{ key: below.key }, /--etcd-cert does not match --etcd-key/],
    [{ key: converted(`pkey -in ${good.key} -aes128 -passout pass:word`) }, /--etcd-key has an encrypted key/],
    [{ key: converted(`ec -in ${good.key} -aes128 -passout pass:word`) }, /--etcd-key has an encrypted key/],
    [{ key: undefined }, /--etcd-cert needs its private key; give --etcd-key/],
    [{ cert: undefined }, /--etcd-key needs its certificate; give --etcd-cert/],
    [{ cert: good.key, key: good.cert }, /--etcd-cert holds no certificate, but a PRIVATE KEY/],
    [{ key: good.cert }, /--etcd-key holds no private key/],
    [{ ca: `${good.ca}.gone` }, /cannot read the file of --etcd-ca: no such file/],
    [{ ca: scratch() }, /--etcd-ca must name a file/],
    [{ ca: saved('') }, /--etcd-ca is not PEM/],
    [{ cert: saved(textOf(good.cert).slice(0, 200)) }, /--etcd-cert has a CERTIFICATE block that is damaged/],
    [{ cert: converted(`x509 -in ${good.cert} -outform der`) }, /--etcd-cert is DER/],
    [{ key: converted(`pkey -in ${good.key} -outform der`) }, /--etcd-key is DER/],
    [{ key: textOf(good.key) }, /--etcd-key takes the path of a file/],
  ]
  for (const [change, words] of mistakes) {
    const message = await failureOf(url, { ...good, ...change })
    expect(message).toMatch(words)
    expect(message).not.toMatch(/tensorswap-test-|BEGIN PRIVATE/)
  }
  expect(await failureOf(url.replace('127.0.0.1', 'localhost'), good)).toMatch(/another host name .*localhost.*--etcd /)
  const plain = url.replace('https:', 'http:')
  expect(await failureOf(plain, good)).toMatch(/is http:\/\/, which has no use for --etcd-ca, --etcd-cert, --etcd-key/)
  expect(await failureOf(plain, {})).toMatch(/write https:\/\/ in its URL/)
})

test("under etcd's authentication, says that a common name is no login, and takes one from the URL", async () => {
  const authority = certificateAuthority()
  const { url } = await startEtcd(etcdFlagsOf(authority))
  const [named, nameless] = ['/CN=root', '/O=team'].map((subject) => ({
    ca: authority.ca,
    ...authority.issue({ subject }),
  }))
  const client = new EtcdClient([url], 10_000, nameless)
  onTestFinished(() => client.close())
  await client.call('auth/user/add', { name: 'root', password: 'secret' }, readHeader)
  await client.call('auth/user/grant', { user: 'root', role: 'root' }, readHeader)
  await client.call('auth/enable', {}, () => {})
  expect(await failureOf(url, named)).toMatch(/cannot take a certificate's common name as the user; give --etcd-cert/)
  expect(await failureOf(url, nameless)).toMatch(/put a user and a password in the URL/)
  await check(url.replace('//', '//root:secret@'), nameless)
})

test('a seat follows a change of authority on disk, though the files change after etcd and one at a time', async () => {
  const [before, after] = [certificateAuthority(), certificateAuthority()]
  const flags = etcdFlagsOf(before)
  const server = await startEtcd(flags)
  const credentials = { ca: saved(textOf(before.ca)), ...before.issue() }
  const options = { urls: [server.url], prefix: 'group/', timeoutMs: 20_000, credentials }
  const seat = await seated((seat, events) => etcdCoordinator({ ...options, seat }, events), 'a')
  const next = { ca: after.ca, ...after.issue() }

  copyFileSync(next.cert, credentials.cert)
  await server.restart()
  await seat.write('with the last good pair')

  for (const [name, path] of Object.entries(etcdFlagsOf(after)))
    if (name.endsWith('file')) copyFileSync(path, flags[name])
  await server.restart()
  const written = seat.write('with the new pair')
  copyFileSync(next.ca, credentials.ca)
  await server.child.until(({ stderr }) => /rejected connection|TLS handshake error/.test(stderr))
  copyFileSync(next.key, credentials.key)
  await written
})

test.runIf(IS_LONG).each([
  ['an expired certificate', { days: -1 }, /its certificate, or the authority in --etcd-ca, has expired/],
  ['a certificate that its own gateway cannot use', { uses: 'serverAuth' }, /give its --cert-file the use clientAuth/],
  ['no TLS', undefined, /does not serve TLS on this port/],
])('tells of an etcd with %s', async (_, terms, words) => {
  const authority = certificateAuthority()
  const { url } = await startEtcd(terms && etcdFlagsOf(authority, authority.issue(terms)))
  expect(await failureOf(url.replace('http:', 'https:'), { ca: authority.ca, ...authority.issue() })).toMatch(words)
})
