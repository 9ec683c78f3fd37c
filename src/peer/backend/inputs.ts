// Reads what users type into plain data. It loads little, so that bad input and the daemon's clients are quick.
import { basename } from 'node:path'
import { multiaddr } from '@multiformats/multiaddr'
import { idOf } from '../../channel/record.js'
import { hostOf, nameOf, parseAddress, portOf } from '../../host/address.js'
import type { HubName } from '../../origin/hub/name.js'
import { isOriginName, parseOriginName } from '../../origin/name.js'
import { ownFolderName } from '../../origin/own-folder.js'
import { isS3Name } from '../../origin/s3/name.js'
import { encodeChannelTicket, parseChannelTicket, parseTicket, parseVersionTicket } from '../../session/ticket.js'
import { cleanWord } from '../../store/saved-text.js'

export { isLoopbackHost } from '../../host/address.js'
export { isOriginName, isS3Name, parseOriginName }

/** What a ticket says, without its secret. */
export interface TicketFacts {
  root: string
  /** The `host:port` of each of its peers' addresses, or undefined for a bare root. */
  addresses: string[] | undefined
}

/** Throws unless the text is a model's ticket or a root. */
export function describeTicket(text: string): TicketFacts {
  const { root, secret, peers } = parseTicket(text)
  return { root: root.toString(), addresses: secret && peers.flatMap(({ addresses }) => addresses.map(nameOf)) }
}

/** What `<channel ticket>[@<number>]` says, without its secret. */
export interface VersionFacts {
  /** The channel's id. */
  channel: string
  /** Undefined for the newest version. */
  number: number | undefined
}

/** Undefined unless the text is a channel's ticket. Throws if a bad number follows that. */
export function describeVersion(text: string): VersionFacts | undefined {
  const ticket = parseVersionTicket(text)
  return ticket && { channel: idOf(ticket), number: ticket.number }
}

/** `<channel ticket>@<number>`, whichever version the text names. */
export function versionText(text: string, number: number): string {
  return `${encodeChannelTicket(parseVersionTicket(text) ?? parseChannelTicket(text))}@${number}`
}

/** Throws unless the text is a model's ticket, a root, a channel's version, or an `hf://` or `s3://` name. */
export function parseModel(text: string): TicketFacts | VersionFacts | HubName {
  return isOriginName(text) ? parseOriginName(text) : (describeVersion(text) ?? describeTicket(text))
}

/** An `hf://` or `s3://` name without what pasting has added. A key in S3 keeps its spaces. */
export function cleanName(text: string): string {
  return isS3Name(text) ? parseOriginName(text).repo : cleanWord(text)
}

/** Whether `model` is the path of a copy in the home, the root of a whole snapshot, or the `s3://` name of which it has the default pick. */
export function isCopyOf({ path }: { path: string }, model: string): boolean {
  return path === model || basename(path) === (isS3Name(model) ? ownFolderName(model, {}) : model)
}

export function checkChannelTicket(text: string): void {
  parseChannelTicket(text)
}

export interface ListenAddress {
  host: string | undefined
  port: number
  /** `host:port`, as messages show it. */
  name: string
}

/** Reads a multiaddr or `host:port`. `option` names the setting in the error. */
export function parseListenAddress(text: string, option: string): ListenAddress {
  const address = parseAddress(text, option)
  return { host: hostOf(address), port: portOf(address), name: nameOf(address) }
}

/** One of a peer's `addrs` as `host:port`. */
export function spelledAddress(address: string): string {
  return nameOf(multiaddr(address))
}
