import { execFileSync } from 'node:child_process'
import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, it } from 'vitest'
import { folderOf } from '../support/folders.js'
import { grantRole, list, open, readAll, refuse, setEnv, startStandInS3, xml } from './s3-stand-in.js'

const NO_KEYS = { AWS_ACCESS_KEY_ID: undefined, AWS_SECRET_ACCESS_KEY: undefined }
const failure = (code, text) => ({ code, message: expect.stringContaining(text) })
const start = (tls) => startStandInS3({ 'm/a': 'a' }, tls)
const keysOf = (id) => `aws_access_key_id = ${id}\naws_secret_access_key = made-up\n`

function useProfile(text) {
  const home = folderOf({ config: `[profile p]\n${text}` })
  setEnv({ ...NO_KEYS, HOME: home, AWS_PROFILE: 'p', AWS_CONFIG_FILE: join(home, 'config') })
  return join(home, 'config')
}

describe('credentials', () => {
  it('come from a profile, with its region and server, unless variables have keys', async () => {
    const s3 = await start()
    useProfile(`${keysOf('of-profile')}region = eu-west-3\nendpoint_url = ${s3.url.replace('127.0.0.1', 'localhost')}`)
    setEnv({ AWS_ENDPOINT_URL: undefined })
    await list('s3://b/m')
    expect(s3.requests.at(-1)).toMatchObject({ keyId: 'of-profile', region: 'eu-west-3', url: '/b/m/a' })
    setEnv({ AWS_ACCESS_KEY_ID: 'of-variables', AWS_SECRET_ACCESS_KEY: 'made-up', AWS_DEFAULT_REGION: 'auto' })
    await list('s3://b/m')
    expect(s3.requests.at(-1)).toMatchObject({ keyId: 'of-variables', region: 'auto' })
  })

  it('come from a credential_process', async () => {
    const s3 = await start()
    useProfile(`credential_process = echo '{"Version":1,"AccessKeyId":"of-process","SecretAccessKey":"made-up"}'`)
    await list('s3://b/m')
    expect(s3.requests[0].keyId).toBe('of-process')
  })

  it('are read again once the server calls them expired', async () => {
    const s3 = await start()
    const config = useProfile(keysOf('old'))
    const origin = await open('s3://b/m')
    const { files } = await origin.list(() => true)
    s3.intercept = ({ keyId }, response) => keyId === 'old' && refuse(response, 400, 'ExpiredToken')
    await expect(readAll(origin, files[0])).rejects.toMatchObject(failure('REFUSED', 'has expired'))
    writeFileSync(config, `[profile p]\n${keysOf('new')}`)
    expect(String(await readAll(origin, files[0]))).toBe('a')
  })

  it('come from a web identity, and are renewed with the token that is in its file by then', async () => {
    const s3 = await start()
    const token = join(folderOf({ token: 'first' }), 'token')
    setEnv({ ...NO_KEYS, AWS_WEB_IDENTITY_TOKEN_FILE: token, AWS_ROLE_ARN: 'arn:aws:iam::123456789012:role/made-up' })
    s3.intercept = ({ form: { WebIdentityToken: given } }, response) => {
      if (given === undefined) return false
      if (given === 'untrusted')
        return response
          .writeHead(403)
          .end(xml({ ErrorResponse: { Error: { Code: 'AccessDenied', Message: 'Not authorized' } } }))
      return grantRole(response, given, given === 'first' ? 20_000 : undefined)
    }
    const origin = await open('s3://b/m')
    const { files } = await origin.list(() => true)
    expect(s3.requests.at(-1)).toMatchObject({ keyId: 'first', headers: { 'x-amz-security-token': 'session' } })
    writeFileSync(token, 'second')
    s3.requests = []
    for (let reads = 0; reads < 2; reads++) await readAll(origin, files[0])
    expect(s3.requests.map(({ keyId }) => keyId)).toEqual([undefined, 'second', 'second'])
    writeFileSync(token, 'untrusted')
    await expect(list('s3://b/m')).rejects.toMatchObject(failure('REFUSED', 'STS answers AccessDenied'))
  })

  it('are not needed for a public bucket, and are asked for by another', async () => {
    const s3 = await start()
    setEnv(NO_KEYS)
    await list('s3://b/m')
    expect(s3.requests[0].headers.authorization).toBeUndefined()
    s3.intercept = (_, response) => refuse(response, 403, 'AccessDenied')
    await expect(list('s3://b/m')).rejects.toMatchObject(failure('REFUSED', 'no AWS credentials were found'))
  })

  const SSO = 'sso_account_id = 123456789012\nsso_role_name = r\n'
  const PORTAL = 'sso_start_url = https://portal.invalid\nsso_region = us-east-1\n'
  it.each([
    ['credential_process = echo hunter2 >&2; false', "the credential_process of the profile 'p' failed"],
    [`${SSO}${PORTAL}`, 'run `aws sso login --profile p`'],
    [`${SSO}sso_session = s\n[sso-session s]\n${PORTAL}`, 'run `aws sso login --profile p`'],
    ['role_arn = arn:aws:iam::123456789012:role/r\nsource_profile = missing', "the profile 'p' gives none"],
    ['aws_access_key_id = alone', "the profile 'p' gives none"],
  ])('that are set up as %j and fail are an error', async (profile, text) => {
    const s3 = await start()
    useProfile(profile)
    const error = await list('s3://b/m').catch((error) => error)
    expect(error).toMatchObject(failure('REFUSED', text))
    expect(error.message).not.toContain('hunter2')
    expect(s3.requests).toEqual([])
  })
})

it.each([
  [{ AWS_PROFILE: 'typo' }, 'BAD_ARGUMENT', "the profile 'typo'"],
  [{ AWS_SECRET_ACCESS_KEY: undefined }, 'REFUSED', 'set both'],
  [{ AWS_REGION: 'US East' }, 'BAD_ARGUMENT', 'AWS_REGION'],
  [{ AWS_ENDPOINT_URL: 'localhost:9000' }, 'BAD_ARGUMENT', 'AWS_ENDPOINT_URL must be'],
  [{ AWS_ENDPOINT_URL_S3: 'http://a:b@127.0.0.1' }, 'BAD_ARGUMENT', 'AWS_ENDPOINT_URL_S3 must be'],
])('sends nothing with the variables %j', async (variables, code, text) => {
  const s3 = await start()
  setEnv(variables)
  await expect(list('s3://b/m')).rejects.toMatchObject(failure(code, text))
  expect(s3.requests).toEqual([])
})

it.each([
  [301, 'PermanentRedirect', { 'x-amz-bucket-region': 'ap-south-1' }, {}],
  [400, 'AuthorizationHeaderMalformed', {}, { Region: 'ap-south-1' }],
])("learns the bucket's region from one answer of %i", async (...answer) => {
  const s3 = await start()
  s3.intercept = ({ region }, response) => region !== 'ap-south-1' && refuse(response, ...answer)
  await list('s3://b/m')
  expect(s3.requests.map(({ region }) => region)).toEqual(['us-east-1', 'ap-south-1', 'ap-south-1'])
})

it("signs by the server's clock if this one is wrong", async () => {
  const s3 = await start()
  const date = new Date('2001-02-03').toUTCString()
  s3.intercept = ({ headers }, response) =>
    !headers['x-amz-date'].startsWith('2001') && refuse(response, 403, 'RequestTimeTooSkewed', { date })
  expect((await list('s3://b/m', () => false)).files).toHaveLength(1)
})

it("goes through a proxy, and puts the bucket in the host's name if the profile says so", async () => {
  const proxy = await start()
  proxy.intercept = (_, response) => refuse(response, 404, 'NoSuchBucket')
  useProfile(`${keysOf('id')}s3 =\n  addressing_style = virtual`)
  setEnv({ HTTP_PROXY: proxy.url, AWS_ENDPOINT_URL: 'http://s3.invalid' })
  await expect(list('s3://models/m')).rejects.toMatchObject({ code: 'NOT_FOUND' })
  expect(proxy.requests[0].url).toMatch(/^http:\/\/models\.s3\.invalid\/\?/)
})

it("trusts the authority in AWS_CA_BUNDLE or the profile's ca_bundle", async () => {
  const folder = folderOf({})
  const subject = ['-subj', '/CN=s3', '-addext', 'subjectAltName=IP:127.0.0.1']
  const request = 'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert'.split(' ')
  execFileSync('openssl', [...request, ...subject], { cwd: folder, stdio: 'ignore' })
  await start({ key: readFileSync(join(folder, 'key')), cert: readFileSync(join(folder, 'cert')) })
  await expect(list('s3://b/m')).rejects.toMatchObject(failure('UNREACHABLE', 'is not trusted'))
  setEnv({ AWS_CA_BUNDLE: join(folder, 'cert') })
  await list('s3://b/m')
  setEnv({ AWS_CA_BUNDLE: undefined })
  useProfile(`${keysOf('id')}ca_bundle = ${join(folder, 'cert')}`)
  await list('s3://b/m')
})
