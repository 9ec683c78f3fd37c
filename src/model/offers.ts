import { randomBytes } from 'node:crypto'
import type { CID } from 'multiformats/cid'
import { type ErrorCode, TensorSwapError } from '../errors.js'
import type { Contact } from '../host/address.js'
import { deriveKey, PUBLIC_SECRET, SECRET_BYTES } from '../session/secrets.js'
import { encodeTicket } from '../session/ticket.js'
import type { Home } from '../store/home/home.js'
import type { HashedSource } from '../store/source/source.js'
import { type Offer, offerFiles } from '../swarm/offer.js'
import type { Swarms } from '../swarm/swarms.js'
import type { Share, ShareOptions } from './api.js'
import { disposable } from './disposable.js'
import type { OpenModel } from './model.js'

const MAX_TICKET_PEERS = 3
/** These errors mean that no key can be stored. After any other, a stored key may exist that earlier tickets need. */
const HOME_UNUSABLE = new Set<ErrorCode>(['PERMISSION_DENIED', 'DISK_FULL', 'BAD_PATH', 'NOT_FOUND'])

/** With `isLocal`, the ticket is only for this peer to open, so no key for it is stored in the home. */
export type OfferOptions = ShareOptions & { isLocal?: boolean }

export interface OffersOptions {
  swarms: Swarms
  host: { readonly contact: Contact }
  settings: { home: Home; onWarning(message: string): void }
}

/** Decides under which secrets a model is served, and makes its ticket. */
export class Offers {
  readonly #options: OffersOptions

  constructor(options: OffersOptions) {
    this.#options = options
  }

  async share({ path, manifest, layouts }: HashedSource, options: OfferOptions): Promise<Share> {
    const { root } = manifest
    const teamSecret = this.#options.swarms.teamSecret(root)
    if (options.newSecret && (options.public || teamSecret !== undefined)) {
      const forTeam = "a team's tickets follow from its key, so a new secret needs a new key file"
      throw new TensorSwapError('BAD_ARGUMENT', options.public ? 'a public model has no secret to renew' : forTeam)
    }
    const localSecret = options.isLocal ? this.#options.swarms.localSecret(root) : undefined
    const secret = options.public
      ? PUBLIC_SECRET
      : (teamSecret ?? localSecret ?? (await this.#ownSecret(path, root, options.newSecret)))
    const secrets = options.public && teamSecret !== undefined ? [secret, teamSecret] : [secret]
    const { close } = await offerFiles(this.#options.swarms, manifest, layouts, secrets)
    return disposable({
      ticket: this.#ticket(root, secret, []),
      root: root.toString(),
      bytes: manifest.totalBytes,
      close,
    })
  }

  /** Offers a model's saved files to the team too, or with `isPublic` to anyone. The ticket names this peer first. */
  async republish(
    { swarm, manifest, savedLayouts, peers }: OpenModel,
    isPublic: boolean,
  ): Promise<Offer & { ticket: string }> {
    const teamSecret = this.#options.swarms.teamSecret(swarm.root)
    let secret = isPublic ? PUBLIC_SECRET : swarm.secret
    // A withheld model was opened from a local folder by its root alone, so it has no secret yet.
    if (swarm.isWithheld && !isPublic) secret = await this.#ownSecret(savedLayouts[0]?.file.path ?? '', swarm.root)
    const isSame = (other: Uint8Array): boolean => Buffer.from(other).equals(swarm.secret)
    const secrets = [
      ...(isPublic || !isSame(secret) ? [secret] : []),
      ...(teamSecret && !isSame(teamSecret) ? [teamSecret] : []),
    ]
    const { close } = await offerFiles(this.#options.swarms, manifest, savedLayouts, secrets)
    return { close, ticket: this.#ticket(swarm.root, secret, isSame(secret) ? peers : []) }
  }

  #ticket(root: CID, secret: Uint8Array<ArrayBuffer>, peers: Contact[]): string {
    const { contact } = this.#options.host
    const others = peers.filter(({ id }) => id !== contact.id).slice(0, MAX_TICKET_PEERS - 1)
    return encodeTicket({ root, secret, peers: [contact, ...others] })
  }

  /**
   * The secret depends on the root, so a ticket for part of a folder, or for its earlier contents, opens nothing else.
   */
  async #ownSecret(path: string, root: CID, renew = false): Promise<Uint8Array<ArrayBuffer>> {
    return deriveKey(await this.#sourceKey(path, renew), 'ticket', root.bytes)
  }

  async #sourceKey(path: string, renew: boolean): Promise<Uint8Array> {
    try {
      return await this.#options.settings.home.sourceKey(path, renew)
    } catch (error) {
      // Going on after a failed renewal would let the old secret come back at the next share.
      if (renew || !(error instanceof TensorSwapError) || !HOME_UNUSABLE.has(error.code)) throw error
      this.#options.settings.onWarning(`${error.message}; the ticket is good only until this share ends`)
      return randomBytes(SECRET_BYTES)
    }
  }
}
