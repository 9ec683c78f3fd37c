import { readFile, stat } from 'node:fs/promises'
import { posix } from 'node:path'
import { decodeText } from '../../safetensors/decode-text.js'
import { isReadByLoaders, isVocabulary } from '../../safetensors/file-roles.js'
import { MAX_CONFIG_BYTES } from '../../safetensors/weight-config.js'
import { PIPELINE_CONFIG } from '../../safetensors/weight-names.js'
import { onDisk } from '../disk-error.js'
import type { SourceFile } from './source-file.js'

/** `"modeling_x.Model"`, as `auto_map` and `custom_pipelines` name a class. The repo's own name may come first. */
const CLASS_NAME = /(?:"|--)([\w/-]+)\.\w+"/g
/** `"unet": ["my_unet", "MyUNet"]`, as a pipeline names its own class or that of a subfolder. */
const COMPONENT = /"(\w+)"\s*:\s*\[\s*"([\w-]+)"/g
/** `from .layers import Block`, `import .layers` and `from . import layers, ops`. */
const RELATIVE_IMPORT = /^[ \t]*(?:from|import)[ \t]+(\.+)([\w.]*)(?:[ \t]+import[ \t]+(\([^)]*|.*))?/gm

/** Paths from the file's folder, without `.py`. Some of them may not exist. */
function modulesNamedIn(name: string, text: string): string[] {
  if (name.endsWith('.py')) {
    return [...text.matchAll(RELATIVE_IMPORT)].flatMap(([, dots, dotted, imported = '']) => {
      const module = posix.join('../'.repeat(dots.length - 1), dotted.replaceAll('.', '/'))
      return [module, ...['__init__', ...(imported.match(/\w+/g) ?? [])].map((each) => posix.join(module, each))]
    })
  }
  if (posix.basename(name) !== PIPELINE_CONFIG) return [...text.matchAll(CLASS_NAME)].map(([, module]) => module)
  return [...text.matchAll(COMPONENT)].flatMap(([, folder, module]) => [module, `${folder}/${module}`])
}

/** The names of the Python files that a model's configs have a loader import, directly or through each other. */
export async function codeForLoaders(files: SourceFile[]): Promise<Set<string>> {
  const byName = new Map(files.map((file) => [file.name, file]))
  const toRead = new Set(files.filter(({ name }) => isReadByLoaders(name) && !isVocabulary(name)))
  // A set's loop also visits what is added meanwhile.
  for (const { name, path } of toRead) {
    const text = await onDisk(`read ${name}`, async () =>
      (await stat(path)).size > MAX_CONFIG_BYTES ? '' : decodeText(await readFile(path)),
    )
    for (const module of modulesNamedIn(name, text)) {
      const file = byName.get(posix.join(posix.dirname(name), `${module}.py`))
      if (file !== undefined) toRead.add(file)
    }
  }
  return new Set([...toRead].map(({ name }) => name).filter((name) => name.endsWith('.py')))
}
