// The bundled command, in which each of AWS's sources of credentials is a piece that is loaded when it is needed.
import { createHash } from 'node:crypto'
import { readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, it } from 'vitest'
import { grantRole, startStandInS3 } from '../origin/s3-stand-in.js'
import { folderOf } from '../support/folders.js'
import { cli, cliGet } from '../support/peers.js'
import { scratch } from '../support/scratch.js'

const LATER = new Date(Date.now() + 3_600_000)
const KEYS = { AccessKeyId: 'granted', SecretAccessKey: 'made-up' }
const profileOf = (text, files) => {
  const home = folderOf({ config: `[default]\n${text}`, ...files })
  return { HOME: home, AWS_CONFIG_FILE: join(home, 'config') }
}
const SOURCES = {
  'a process': () => profileOf(`credential_process = echo '${JSON.stringify({ Version: 1, ...KEYS })}'`),
  'a web identity': () => ({
    AWS_WEB_IDENTITY_TOKEN_FILE: join(folderOf({ token: 'granted' }), 'token'),
    AWS_ROLE_ARN: 'arn:aws:iam::123456789012:role/made-up',
  }),
  'a container': (url) => ({ AWS_CONTAINER_CREDENTIALS_FULL_URI: `${url}/container` }),
  SSO: () => {
    const cache = `.aws/sso/cache/${createHash('sha1').update('s').digest('hex')}.json`
    const session = '[sso-session s]\nsso_start_url = https://portal.invalid\nsso_region = us-east-1'
    return profileOf(`sso_session = s\nsso_account_id = 123456789012\nsso_role_name = r\n${session}`, {
      [cache]: JSON.stringify({ accessToken: 'made-up', expiresAt: LATER }),
    })
  },
}

function grant({ url, form }, response) {
  if (form.WebIdentityToken) return grantRole(response, form.WebIdentityToken)
  if (url === '/container') return response.end(JSON.stringify({ ...KEYS, Token: 'session', Expiration: LATER }))
  const roleCredentials = { accessKeyId: 'granted', secretAccessKey: 'made-up', sessionToken: 's', expiration: +LATER }
  return url.startsWith('/federation/') && response.end(JSON.stringify({ roleCredentials }))
}

it.each(Object.keys(SOURCES))('takes credentials from %s, and prints nothing of the library', async (source) => {
  const s3 = await startStandInS3({ 'm/a.txt': 'a' })
  s3.intercept = grant
  const env = { AWS_ACCESS_KEY_ID: undefined, AWS_SECRET_ACCESS_KEY: undefined, ...SOURCES[source](s3.url) }
  const out = scratch()
  const { stderr } = await cliGet('s3://b/m', out, [], { env })
  expect(stderr).not.toMatch(/aws|smithy/i)
  expect(readFileSync(join(out, 'a.txt'), 'utf8')).toBe('a')
  expect(s3.requests.at(-1).keyId).toBe('granted')
})

it.each([
  ['BAD_CHECKSUM', { 'm/a.txt': { bytes: Buffer.from('a'), etag: '0'.repeat(32) } }],
  ['BAD_PATH', { 'm/a.txt': 'a', 'm/../escaped': 'x' }],
])('names no file after %s', async (code, objects) => {
  await startStandInS3(objects)
  const parent = scratch()
  const child = await cli(['get', 's3://b/m', '-o', join(parent, 'out'), '--json']).ended
  expect(child.events.at(-1)).toMatchObject({ event: 'error', code })
  expect(readdirSync(parent, { recursive: true }).filter((path) => !/^out(\/\.tensorswap|$)/.test(path))).toEqual([])
})
