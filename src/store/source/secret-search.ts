// Which of a share's files are read for secrets, and how much of each.
import { type FileHandle, open } from 'node:fs/promises'
import { isVocabulary, isWeightsFile } from '../../safetensors/file-roles.js'
import { isIndex, isSafetensors } from '../../safetensors/index-file.js'
import { encodingOf } from '../../safetensors/text-encoding.js'
import { concurrently, FILES_AT_ONCE } from '../concurrently.js'
import { onDisk } from '../disk-error.js'
import { secretInFile, secretInText } from './private-files.js'
import type { SourceFile } from './scan.js'

/** A file of up to this size is searched whatever it is. A larger one is searched if it is text. */
const MAX_SMALL_BYTES = 256 * 1024
/** What the larger files of one share have between them, so that a data set beside a model costs it little. */
const MAX_SEARCHED_BYTES = 64 * 2 ** 20
const SNIFFED_BYTES = 1024
const PIECE_BYTES = 2 ** 20
/** More than any pattern looks at. A piece is read with this much of the next, so no secret is cut in two. */
const OVERLAP_CHARACTERS = 1024
/** Logs that have binary parts, or the zeros that a crash leaves. */
const LOG = /\.(?:log|out|err|wandb)$|\.tfevents\./

export interface Finding {
  /** The kind of secret. */
  secret?: string | undefined
  /** Only the file's start and its end were searched. */
  isPartial?: boolean
}

interface LargeText extends SourceFile {
  size: number
  encoding: string
}

type Look = Finding & { large?: LargeText }

function reading<Result>({ name, path }: SourceFile, use: (handle: FileHandle) => Promise<Result>): Promise<Result> {
  return onDisk(`read ${name}`, async () => {
    const handle = await open(path, 'r')
    return use(handle).finally(() => handle.close())
  })
}

async function readAt(handle: FileHandle, offset: number, length: number): Promise<Buffer> {
  const { buffer, bytesRead } = await handle.read(Buffer.allocUnsafe(length), 0, length, offset)
  return buffer.subarray(0, bytesRead)
}

/** Searches a small file. Of a large one it tells whether that is text which is still to be searched. */
export function lookInto(file: SourceFile): Promise<Look> {
  const { name } = file
  return reading(file, async (handle) => {
    const { size } = await handle.stat()
    if (size <= MAX_SMALL_BYTES) return { secret: secretInFile(name, await readAt(handle, 0, size)) }
    // These are all the large files that most models have, and programs write them with nothing of the user's.
    if (isWeightsFile(name) || isVocabulary(name) || isIndex(name)) return {}
    const start = await readAt(handle, 0, SNIFFED_BYTES)
    const encoding = encodingOf(start)
    const isText = encoding !== 'utf-8' || !start.includes(0) || LOG.test(name)
    return isText ? { large: { ...file, size, encoding } } : {}
  })
}

async function searchRange(handle: FileHandle, file: LargeText, start: number, end: number): Promise<Finding> {
  // Secrets are ASCII, so UTF-8 need not be decoded, which would take longer than the search.
  const decode = (bytes: Buffer): string =>
    file.encoding === 'utf-8' ? bytes.toString('latin1') : new TextDecoder(file.encoding).decode(bytes)
  const overlapBytes = OVERLAP_CHARACTERS * (file.encoding === 'utf-8' ? 1 : 2)
  for (let at = start; at < end; at += PIECE_BYTES) {
    const length = Math.min(PIECE_BYTES, end - at) + overlapBytes
    const text = decode(await readAt(handle, at, length))
    const secret = secretInText(text, at + length >= file.size ? text.length : text.length - OVERLAP_CHARACTERS)
    if (secret !== undefined) return { secret }
  }
  return {}
}

function searchLarge(file: LargeText, allowedBytes: number): Promise<Finding> {
  return reading(file, async (handle) => {
    if (file.size <= allowedBytes) return searchRange(handle, file, 0, file.size)
    // A log has its settings at the start, and its failure at the end. UTF-16 must be read from an even offset.
    const [head, tail] = [allowedBytes / 2, file.size - allowedBytes / 2].map((at) => 2 * Math.floor(at / 2))
    const secret =
      (await searchRange(handle, file, 0, head)).secret ?? (await searchRange(handle, file, tail, file.size)).secret
    return { secret, isPartial: true }
  })
}

/** One for each file. The large files that `isMeant` names are not read, since they are shared whatever they hold. */
export async function findSecrets(files: SourceFile[], isMeant: (file: SourceFile) => boolean): Promise<Finding[]> {
  const looks: Look[] = await concurrently(files, FILES_AT_ONCE, async (file) =>
    isSafetensors(file.name) ? {} : lookInto(file),
  )
  const findings: Finding[] = [...looks]
  const texts = looks.flatMap(({ large }, index) => (large && !isMeant(files[index]) ? [{ large, index }] : []))
  // Each has an equal share, and what the smaller ones leave goes to the larger.
  texts.sort((a, b) => a.large.size - b.large.size)
  let leftBytes = MAX_SEARCHED_BYTES
  for (const [done, { large, index }] of texts.entries()) {
    const allowedBytes = Math.min(large.size, Math.floor(leftBytes / (texts.length - done)))
    leftBytes -= allowedBytes
    findings[index] = await searchLarge(large, allowedBytes)
  }
  return findings
}
