// The command line, able to lie.
import { lieAboutModels } from './lies.js'

lieAboutModels()
await import('../../dist/cli/main.js')
