// Where the bucket is and who asks, from the variables and files that the `aws` command reads.
import type { S3Client, S3ClientConfig } from '@aws-sdk/client-s3'
import { messageOf, TensorSwapError } from '../../errors.js'
import { Network } from '../network/network.js'
import type * as sdk from './sdk.js'
import { ConnectionError, Transport } from './transport.js'

export type Sdk = typeof sdk
type Profile = Record<string, string | undefined>
type Credentials = S3Client['config']['credentials']

/** It answers for every bucket, if only to name the right region. */
const DEFAULT_REGION = 'us-east-1'
export const REGION = /^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$/i
const NODE_NOTICE_SWITCH = 'AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED'
/** Without a logger, the library warns on the console. */
const SILENT = { debug() {}, info() {}, warn() {}, error() {} }
const UNSIGNED = {
  credentials: { accessKeyId: '', secretAccessKey: '' },
  signer: { sign: async <Request>(request: Request) => request },
}

export interface Settings {
  sdk: Sdk
  network: Network
  region: string
  /** Undefined for AWS itself. */
  endpoint: URL | undefined
  isAnonymous: boolean
  clientFor(region: string): S3Client
}

/** The first client prints a notice about future versions of Node, which users of ours can do nothing with. */
function quietClient({ S3Client }: Sdk, config: S3ClientConfig): S3Client {
  const before = process.env[NODE_NOTICE_SWITCH]
  process.env[NODE_NOTICE_SWITCH] = 'true'
  try {
    return new S3Client(config)
  } finally {
    if (before === undefined) delete process.env[NODE_NOTICE_SWITCH]
    else process.env[NODE_NOTICE_SWITCH] = before
  }
}

/** A profile that is missing might have named the server, so going on without it could read a stranger's bucket. */
async function readProfile({ parseKnownFiles }: Sdk, name: string): Promise<Profile> {
  // The library keeps what it has read for ever, and a daemon outlives its keys.
  const profiles = await parseKnownFiles({ ignoreCache: true })
  if (Object.hasOwn(profiles, name)) return profiles[name]
  if (name === 'default') return {}
  const advice = '`aws configure list-profiles` shows those that there are'
  throw new TensorSwapError('BAD_ARGUMENT', `AWS_PROFILE names the profile '${name}', which does not exist; ${advice}`)
}

async function endpointOf(client: S3Client): Promise<URL | undefined> {
  const text = await client.config.serviceConfiguredEndpoint?.().catch((error) => {
    throw new TensorSwapError('BAD_ARGUMENT', `AWS's config file cannot be used: ${messageOf(error)}`)
  })
  if (!text) return undefined
  const url = URL.canParse(text) ? new URL(text) : undefined
  if (url && /^https?:$/.test(url.protocol) && url.username + url.password + url.search + url.hash === '') return url
  const source = ['AWS_ENDPOINT_URL_S3', 'AWS_ENDPOINT_URL'].find((name) => process.env[name])
  const form = 'an address such as https://s3.example.com:9000, with no login or query'
  throw new TensorSwapError('BAD_ARGUMENT', `${source ?? "the profile's endpoint_url"} must be ${form}`)
}

/**
 * Says which source of credentials was set up and gave none. The library passes over such a source in silence. A
 * `credential_process` may have a secret in its command or its output, so neither is repeated.
 */
function brokenSource(name: string, profile: Profile): string | undefined {
  const { env } = process
  if (env.AWS_ACCESS_KEY_ID || env.AWS_SECRET_ACCESS_KEY)
    return 'only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set; set both'
  if (profile.credential_process) return `the credential_process of the profile '${name}' failed; run it to see why`
  if (Object.keys(profile).some((key) => /^(role_arn|sso_|aws_(secret_)?access_key)/.test(key)))
    return `the profile '${name}' gives none; check it with \`aws sts get-caller-identity\``
  if (env.AWS_WEB_IDENTITY_TOKEN_FILE) return 'AWS_WEB_IDENTITY_TOKEN_FILE is set without AWS_ROLE_ARN; set both'
  if (env.AWS_CONTAINER_CREDENTIALS_FULL_URI || env.AWS_CONTAINER_CREDENTIALS_RELATIVE_URI)
    return "the container's credential service gives none; check the role of the task or pod"
  return undefined
}

const isEndOfChain = (error: unknown): boolean => /from any providers/.test(messageOf(error))

function credentialError(error: unknown, name: string, profile: Profile): TensorSwapError {
  if (error instanceof TensorSwapError) return error
  const { $metadata, name: code = '' } = error as { $metadata?: { httpStatusCode?: number }; name?: string }
  const status = $metadata?.httpStatusCode ?? 0
  if (status >= 500 || status === 429 || /Throttl|IDPCommunication/.test(code))
    return new ConnectionError(`the service that gives AWS credentials: ${code}`)
  let problem = (isEndOfChain(error) && brokenSource(name, profile)) || messageOf(error)
  if (profile.sso_session || profile.sso_start_url)
    problem = `${problem.replace(/\.? To refresh this.*|\.$/s, '')}; run \`aws sso login --profile ${name}\``
  else if (status > 0) problem = `STS answers ${code} (${problem}); check the role, and whom it trusts`
  return new TensorSwapError('REFUSED', `cannot get AWS credentials: ${problem}`)
}

/** Loads the library, and finds the credentials. With none set up anywhere, requests go unsigned. */
export async function loadSettings(signal: AbortSignal, timeoutMs: number, isUnsigned = false): Promise<Settings> {
  const sdk = await import('./sdk.js')
  const { env } = process
  const name = env.AWS_PROFILE || 'default'
  const profile = await readProfile(sdk, name)
  const region = env.AWS_REGION || env.AWS_DEFAULT_REGION || profile.region || DEFAULT_REGION
  if (!REGION.test(region))
    throw new TensorSwapError(
      'BAD_ARGUMENT',
      `${JSON.stringify(region)} is no region; set AWS_REGION to one such as us-east-1`,
    )
  const network = new Network({ ...env, AWS_CA_BUNDLE: env.AWS_CA_BUNDLE || profile.ca_bundle }, 'AWS_CA_BUNDLE')
  const clientConfig = { requestHandler: new Transport(network, signal, timeoutMs) as never, logger: SILENT }
  const common = {
    ...clientConfig,
    defaultsMode: 'standard',
    // Our own loop retries, since it also has to resume a body.
    maxAttempts: 1,
    responseChecksumValidation: 'WHEN_REQUIRED',
  } as const
  const parent = quietClient(sdk, { ...common, region })
  const endpoint = await endpointOf(parent)
  const hasKeys = Boolean(env.AWS_ACCESS_KEY_ID && env.AWS_SECRET_ACCESS_KEY)
  // Keys in variables come before AWS_PROFILE, as they do for `aws` and boto3. This library alone has it the other way.
  const chain = parent.config.credentialDefaultProvider({
    ...(hasKeys && { profile: '' }),
    clientConfig,
    parentClientConfig: parent.config,
    logger: SILENT,
    ignoreCache: true,
  })
  const explain = (error: unknown): never => {
    throw credentialError(error, name, hasKeys ? {} : profile)
  }
  const isAnonymous =
    isUnsigned ||
    (await chain().then(
      () => false,
      (error) => (isEndOfChain(error) && brokenSource(name, profile) === undefined) || explain(error),
    ))
  // The chain keeps its credentials and renews them in time, so the client must not keep them too.
  const credentials: Credentials = Object.assign(() => chain().catch(explain), { memoized: true })
  // Few servers other than AWS's have a host name for each bucket.
  const style = profile['s3.addressing_style']
  const forcePathStyle = style === 'path' || (endpoint !== undefined && style !== 'virtual')
  const clientFor = (region: string): S3Client =>
    quietClient(sdk, { ...common, region, forcePathStyle, ...(isAnonymous ? UNSIGNED : { credentials }) })
  return { sdk, network, region, endpoint, isAnonymous, clientFor }
}
